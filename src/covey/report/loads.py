"""How many of each node's cores and GPUs are in use now."""

from collections import defaultdict

from covey.report.timeline import TimedAttempts, Timeline, holdings

_WINDOW = 2.0


class Loads:
    """Quick tasks are journalled only when they have ended, so they count by their share of the last seconds."""

    def __init__(self, chronicle: Timeline) -> None:
        self._chronicle = chronicle
        self._recent: list[TimedAttempts] = []
        self._seen = 0

    def read(self) -> dict[str, tuple[float, float]]:
        chronicle = self._chronicle
        since = chronicle.now - _WINDOW
        self._recent = [each for each in (*self._recent, *chronicle.finished[self._seen :]) if each.ends[-1] > since]
        self._seen = len(chronicle.finished)
        sums: dict[str, list[float]] = defaultdict(lambda: [0.0] * 4)  # cores and GPUs: now, and in the window
        for stretch in (*self._recent, *chronicle.running()) if chronicle.live else ():
            if not stretch.running and stretch.ends[-1] - stretch.start > _WINDOW:
                continue  # A slow task would have been seen to begin, had another followed it.
            share = (stretch.ends[-1] - max(since, stretch.start)) / _WINDOW
            for node, cores, gpus in holdings(stretch, chronicle.needs(stretch.first)):
                parts = cores * stretch.running, gpus * stretch.running, cores * share, gpus * share
                sums[node] = [total + part for total, part in zip(sums[node], parts, strict=True)]
        return {node: (max(each[0], each[2]), max(each[1], each[3])) for node, each in sums.items()}
