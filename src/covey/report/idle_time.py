"""Works out why a run's cores were idle, and which tasks kept it going at its end."""

from bisect import bisect_left
from itertools import accumulate
from math import inf

from covey.report.time_bins import BinnedSeries, sum_by_bin
from covey.report.timeline import TimedAttempts
from covey.report.utilisation import TaskRange, Utilisation


class IdleTime:
    """The core seconds in which nothing ran, divided by what the run was doing then.

    `core_seconds` has these keys:
    - "ready": some task could have started, had it fitted or reached the node.
    - "blocked": every task that waited had dependencies.
    - "tail": nothing waited, and some tasks ran.
    - "empty": the run had no task.

    `find_critical_path` must have been called first, since it finds when tasks became ready.
    """

    def __init__(self, utilisation: Utilisation) -> None:
        self.core_seconds = dict.fromkeys(("ready", "blocked", "tail", "empty"), 0.0)
        ready, blocked = _waiting_by_bin(utilisation)
        busy = sum_by_bin(utilisation.busy_cores.values())
        tail_by_bin = []
        for cores, busy_cores, ready_share, blocked_share in zip(utilisation.cores, busy, ready, blocked, strict=True):
            idle = max(0.0, cores - busy_cores) * utilisation.axis.bin_seconds
            while_ready = min(idle, idle * ready_share)
            while_blocked = min(idle - while_ready, idle * blocked_share)
            rest = idle - while_ready - while_blocked
            self.core_seconds["ready"] += while_ready
            self.core_seconds["blocked"] += while_blocked
            self.core_seconds["tail" if busy_cores else "empty"] += rest
            tail_by_bin.append(rest if busy_cores else 0.0)
        self.stragglers = _find_stragglers(utilisation, tail_by_bin)

    @property
    def total(self) -> float:
        return sum(self.core_seconds.values())


def _waiting_by_bin(utilisation: Utilisation) -> tuple[list[float], list[float]]:
    """Return for each bin the mean number of ranges of tasks that were ready, and of those that were blocked."""
    timeline = utilisation.timeline
    position = utilisation.axis.position
    given_up_at = _times_given_up(utilisation)
    ready, blocked = BinnedSeries(), BinnedSeries()
    for tasks in utilisation.task_ranges:
        if tasks.started >= tasks.end - tasks.first:
            waited_until = tasks.last_start
        elif timeline.replayed.ended.gaps(tasks.first, tasks.end):
            waited_until = inf
        else:
            waited_until = max(tasks.last_start, given_up_at.get(tasks, 0.0))
        submitted = position(timeline.submitted_at(tasks.first))
        unblocked = position(min(tasks.ready_at, waited_until))
        blocked.add(min(submitted, unblocked), unblocked, 1)
        ready.add(unblocked, position(waited_until), 1)
    return ready.values(), blocked.values()


def _times_given_up(utilisation: Utilisation) -> dict[TaskRange, float]:
    """Return for each range of tasks the last time at which the root failed or cancelled any of them."""
    given_up_at = {}
    for time, ended in utilisation.timeline.final_failures:
        first = ended.first
        while first < ended.end:
            tasks = utilisation.range_of(first)
            given_up_at[tasks] = time
            first = tasks.end
    return given_up_at


def _find_stragglers(utilisation: Utilisation, tail_by_bin: list[float]) -> list[TimedAttempts]:
    """Return the attempts that were running when half of the tail's idle time had passed, longest first."""
    position = utilisation.axis.position
    middle_bin = bisect_left(list(accumulate(tail_by_bin)), sum(tail_by_bin) / 2)
    middle = middle_bin + 0.5
    running = [
        attempts
        for attempts, _ in utilisation.attempts
        if position(attempts.start) <= middle <= position(attempts.ends[-1])
    ]
    time = utilisation.axis.time_at(middle)
    running += [attempt for batch, _ in utilisation.batches for attempt in batch.running_at(time)]
    return sorted(running, key=lambda attempts: attempts.ends[-1] - attempts.start, reverse=True)
