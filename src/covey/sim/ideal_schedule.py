"""This module says how long a workload takes under a scheduler that has no overhead.

That scheduler sees the cluster as one pool of cores and GPUs. Whenever the first task that may start fits, it starts.
What a run takes beyond this is covey's own doing, and what this takes beyond the lower bound is the workload's tail.
"""

from collections.abc import Sequence
from heapq import heapify, heappop, heappush, heapreplace
from itertools import accumulate

from covey.model.task_spec import Submission
from covey.sim.workloads import Workload

Demand = tuple[float, float]
"""Cores and GPUs."""

_ROUNDING = 1e-9  # Fractions of GPUs do not add up exactly.


def ideal_makespan(workload: Workload, demands: Sequence[Demand], pool: Demand) -> float:
    """Return the seconds that the tasks take on cores of speed 1. `demands` has one item for each submission."""
    if len(set(demands)) == 1 and not any(each.after for each in workload.submissions):
        slots = min(int(have / need + _ROUNDING) for have, need in zip(pool, demands[0], strict=True) if need)
        return _makespan_of_like_tasks(workload.seconds[1:], max(1, slots))
    return _ListScheduler(workload, demands, pool).run()


def _makespan_of_like_tasks(seconds: Sequence[float], slots: int) -> float:
    ends = list(seconds[:slots])
    heapify(ends)
    for length in seconds[slots:]:
        heapreplace(ends, ends[0] + length)
    return max(ends)


class _ListScheduler:
    """Runs tasks of any size, and minds what each submission comes `after`."""

    def __init__(self, workload: Workload, demands: Sequence[Demand], pool: Demand) -> None:
        self._seconds = workload.seconds
        self._submissions: list[Submission] = workload.submissions
        self._demands = demands
        self._pool = pool
        self._first_ids = list(accumulate((each.count for each in workload.submissions), initial=1))
        self._has_ended = bytearray(len(workload.seconds))
        self._ready: list[tuple[int, int]] = []  # The next id of each submission that may start, and its number.
        self._waiting: dict[int, list[int]] = {}  # The numbers of the others, by one task that each waits for.
        for number in range(len(self._submissions)):
            self._admit(number)

    def run(self) -> float:
        cores, gpus = self._pool
        running: list[tuple[float, int, Demand]] = []
        ready = self._ready
        now = 0.0
        while ready or running:
            while ready:
                id, number = ready[0]
                demand = self._demands[number]
                if running and (demand[0] > cores + _ROUNDING or demand[1] > gpus + _ROUNDING):
                    break
                cores -= demand[0]
                gpus -= demand[1]
                heappush(running, (now + self._seconds[id], id, demand))
                heappop(ready)
                if id + 1 < self._first_ids[number + 1]:
                    heappush(ready, (id + 1, number))
            now, id, demand = heappop(running)
            cores += demand[0]
            gpus += demand[1]
            self._has_ended[id] = True
            for number in self._waiting.pop(id, ()):
                self._admit(number)
        return now

    def _admit(self, number: int) -> None:
        """Make a submission ready, or let it wait for the last of its dependencies that has not ended."""
        for first, count in self._submissions[number].after:
            unended = self._has_ended.rfind(0, abs(first), abs(first) + count)
            if unended >= 0:
                self._waiting.setdefault(unended, []).append(number)
                return
        heappush(self._ready, (self._first_ids[number], number))
