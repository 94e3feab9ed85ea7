"""Estimates how many of each node's cores and GPUs are in use now, for the live view and for `covey why`."""

from collections import defaultdict

from covey.report.timeline import TimedAttempts, Timeline, resources_held

_WINDOW_SECONDS = 2.0

CoresAndGpus = tuple[float, float]


class NodeUsage:
    """Follows the use of each node on a timeline that is being refreshed.

    Quick tasks are journalled only when they have ended, so they count by their share of the last few seconds.
    """

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._recent: list[TimedAttempts] = []  # These finished within the window.
        self._finished_seen = 0

    def read(self) -> dict[str, CoresAndGpus]:
        """Return for each busy node what its running tasks hold, or its mean use in the window if that is more."""
        timeline = self._timeline
        window_start = timeline.now - _WINDOW_SECONDS
        self._update_recent(window_start)
        if not timeline.live:
            return {}
        held_now: dict[str, _Sum] = defaultdict(_Sum)
        window_mean: dict[str, _Sum] = defaultdict(_Sum)
        for attempts in (*self._recent, *timeline.running()):
            if not attempts.running and attempts.ends[-1] - attempts.start > _WINDOW_SECONDS:
                continue  # If another slow task had followed this one, its start would be in the journal.
            share = (attempts.ends[-1] - max(window_start, attempts.start)) / _WINDOW_SECONDS
            for node, cores, gpus in resources_held(attempts, timeline.needs(attempts.first)):
                window_mean[node].add(cores * share, gpus * share)
                if attempts.running:
                    held_now[node].add(cores, gpus)
        return {
            node: (max(held_now[node].cores, mean.cores), max(held_now[node].gpus, mean.gpus))
            for node, mean in window_mean.items()
        }

    def _update_recent(self, window_start: float) -> None:
        finished = self._timeline.finished
        candidates = (*self._recent, *finished[self._finished_seen :])
        self._recent = [attempts for attempts in candidates if attempts.ends[-1] > window_start]
        self._finished_seen = len(finished)


class _Sum:
    """A running total of cores and GPUs."""

    def __init__(self) -> None:
        self.cores = 0.0
        self.gpus = 0.0

    def add(self, cores: float, gpus: float) -> None:
        self.cores += cores
        self.gpus += gpus
