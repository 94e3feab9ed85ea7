"""Finds when tasks became ready, and the chain of dependencies that ran longest, from a run's recorded times."""

from bisect import bisect_left, bisect_right
from math import inf
from operator import sub
from typing import NamedTuple

from covey.model.task_spec import Span
from covey.report.timeline import TimedAttempts
from covey.report.utilisation import TaskRange, Utilisation


class PathTask(NamedTuple):
    """A task at the end of a chain of dependencies. Of two, the one with the longer chain is the greater."""

    path_seconds: float  # This is the sum of the durations of the chain's tasks, this one included.
    id: int
    start: float
    end: float


_NO_TASK = PathTask(0.0, 0, 0.0, 0.0)


def find_critical_path(utilisation: Utilisation) -> list[PathTask]:
    """Return the longest chain of dependencies, from its first task to its last.

    On the way, this sets `ready_at` in every range of tasks.
    """
    search = _PathSearch(utilisation)
    # A range starts after its dependencies, so in this order they have been visited before it.
    for tasks in sorted(utilisation.task_ranges, key=lambda tasks: tasks.first_start):
        search.visit(tasks)
    return search.longest_path()


class _PathSearch:
    """The longest chain that leads to each range of tasks, as far as they have been visited."""

    def __init__(self, utilisation: Utilisation) -> None:
        self._utilisation = utilisation
        self._predecessor: dict[TaskRange, PathTask] = {}
        self._summaries: dict[Span, tuple[float, PathTask]] = {}  # Many ranges may depend on the same span.
        deciding = {attempts.first: (attempts, tasks) for attempts, tasks in _deciding_attempts_last(utilisation)}
        self._first_ids = sorted(deciding)
        self._deciding_attempts = [deciding[first] for first in self._first_ids]
        self._batches = sorted(utilisation.batches, key=lambda pair: pair[0].ids[0])
        self._batch_ids = [batch.ids[0] for batch, _ in self._batches]

    def visit(self, tasks: TaskRange) -> None:
        """Find when these tasks became ready, and which of their dependencies ends the longest chain."""
        ready_at = self._utilisation.timeline.submitted_at(tasks.first)
        for span in tasks.dependencies:
            if span not in self._summaries:
                self._summaries[span] = self._summarise(*span)
            ended_at, longest = self._summaries[span]
            ready_at = max(ready_at, ended_at)
            self._predecessor[tasks] = max(longest, self._predecessor.get(tasks, _NO_TASK))
        tasks.ready_at = min(ready_at, tasks.first_start)

    def longest_path(self) -> list[PathTask]:
        _, task = self._summarise(1, self._utilisation.timeline.replayed.next_id)
        path: dict[int, PathTask] = {}
        while task.id and task.id not in path:
            path[task.id] = task
            task = self._predecessor.get(self._utilisation.range_of(task.id), _NO_TASK)
        return list(reversed(path.values()))

    def _summarise(self, first: int, end: int) -> tuple[float, PathTask]:
        """Return when these tasks had all ended, or infinity, and the one of them that ends the longest chain."""
        ended_at = 0.0
        ended_count = 0
        longest = _NO_TASK
        low = max(0, bisect_right(self._first_ids, first) - 1)
        high = bisect_left(self._first_ids, end)
        for whole, tasks in self._deciding_attempts[low:high]:
            if whole.end <= first:
                continue
            attempts = whole.part(first, end)
            if not attempts.running:
                ended_count += len(attempts.ends)
            last_end = attempts.ends[-1]
            ended_at = max(ended_at, last_end)
            seconds_before = self._predecessor.get(tasks, _NO_TASK).path_seconds
            # No attempt is longer than all of them together, so most ranges need no closer look.
            if seconds_before + last_end - attempts.start > longest.path_seconds:
                longest = max(longest, _longest_of(attempts, seconds_before))
        for batch, tasks in self._batches[bisect_left(self._batch_ids, first) : bisect_left(self._batch_ids, end)]:
            ended_count += len(batch.ids)
            ended_at = max(ended_at, batch.last_end)
            longest = max(longest, _longest_of(batch.longest, self._predecessor.get(tasks, _NO_TASK).path_seconds))
        if ended_count < end - first:
            ended_at = inf
        return ended_at, longest


def _longest_of(attempts: TimedAttempts, seconds_before: float) -> PathTask:
    """Return the task of a range that ran longest, at the end of a chain that took `seconds_before` up to it."""
    starts = [attempts.start, *attempts.ends[:-1]]
    durations = list(map(sub, attempts.ends, starts))
    offset = durations.index(max(durations))
    return PathTask(seconds_before + durations[offset], attempts.first + offset, starts[offset], attempts.ends[offset])


def _deciding_attempts_last(utilisation: Utilisation) -> list[tuple[TimedAttempts, TaskRange]]:
    """Sort the attempts so that a task's last comes last, and of its copies the one that it waited for longest."""
    timeline = utilisation.timeline
    pairs = utilisation.attempts
    if timeline.reader.copies:
        needed = [(attempts, tasks) for attempts, tasks in pairs if not timeline.is_surplus(attempts)]
        pairs = sorted(needed, key=_order_of_copies)
    return sorted(pairs, key=lambda pair: pair[0].epoch)


def _order_of_copies(pair: tuple[TimedAttempts, TaskRange]) -> tuple[bool, bool, float]:
    """Return a sort key that puts failed attempts first, then successes by their end, and running attempts last."""
    attempts, _ = pair
    return attempts.running, not attempts.failure, attempts.ends[-1]
