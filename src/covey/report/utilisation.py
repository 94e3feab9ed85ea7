"""Sums how a run used its cores and GPUs: over time, by node and by kind of task.

The sums go by range of attempts, so a batch of quick tasks costs little more than one task. A run of long tasks has a
range for each, so their successes are summed in batches, by column.
"""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from math import ceil, inf

from covey.model.task_spec import Span
from covey.report.dependencies import dependencies
from covey.report.success_batches import sort_out_attempts
from covey.report.task_kinds import TaskKind, TaskKinds
from covey.report.time_bins import BINS, BinnedSeries, TimeAxis, sum_by_bin
from covey.report.timeline import TimedAttempts, Timeline, resources_held

_MOST_ROWS = 64  # If a run has more nodes than this, they share the rows of the chart by node.


class TaskRange:
    """Consecutive tasks of one kind and one submission, with the times at which they got ready and started."""

    __slots__ = ("dependencies", "end", "first", "first_start", "kind", "last_start", "ready_at", "started")

    def __init__(self, first: int, end: int, kind: TaskKind, dependencies: list[Span]) -> None:
        self.first = first
        self.end = end
        self.kind = kind
        self.dependencies = dependencies
        self.started = 0  # This many of the tasks have had a first attempt.
        self.first_start = inf
        self.last_start = 0.0
        self.ready_at = inf  # This is when its dependencies had ended. `find_critical_path` sets it.


class NodeRow:
    """One row of the chart by node: a node or several, with the cores that were there and in use over time."""

    def __init__(self, nodes: list[str]) -> None:
        self.nodes = nodes
        self.cores_per_node = 0  # This is the most that any of them had.
        self.cores_present = BinnedSeries()
        self.cores_busy = BinnedSeries()


class Utilisation:
    """The sums from which the report is made. Every list of floats has a mean for each bin of `axis`."""

    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self.launchers = [incarnation for incarnation in timeline.incarnations.values() if incarnation.capacity]
        self.axis = TimeAxis(period for launcher in self.launchers for period in launcher.periods)

        submitted = [(block.part(first, end), each) for first, end, (block, each) in timeline.replayed.submitted]
        kinds = TaskKinds([block for block, _ in submitted])
        self.task_ranges: list[TaskRange] = []
        for block, submission in submitted:
            spans = dependencies(submission)
            for first, end, kind in kinds.classify(block):
                self.task_ranges.append(TaskRange(first, end, kind, spans))
        self._first_ids = [tasks.first for tasks in self.task_ranges]
        # A batch lies within one range of tasks, and either within or outside whatever a task depends on.
        boundaries = {id for tasks in self.task_ranges for span in tasks.dependencies for id in span}
        boundaries.update(self._first_ids, [timeline.replayed.next_id])
        singles, batches = sort_out_attempts(timeline, sorted(boundaries))
        self.attempts = list(self._split_by_task_range(singles))
        self.batches = [(batch, self.range_of(batch.ids[0])) for batch in batches]  # These are all other attempts.
        self.attempt_count = len(self.attempts) + sum(len(batch.ids) for batch in batches)  # A range counts as one.

        self.failures_by_node: Counter[str] = Counter()  # It counts only attempts that failed by themselves.
        self.failures_by_cause: Counter[str] = Counter()  # It also counts those that were cancelled or cut off.
        self.wasted_core_seconds = 0.0  # These went to attempts that did not succeed.
        self.surplus_core_seconds = 0.0  # These went to copies that were not needed.
        # These count the attempts that ended in each bin. The extra one is for those at the very end of the axis.
        self.successes_by_bin = [0] * (BINS + 1)
        self.failures_by_bin = [0] * (BINS + 1)

        self._sum_capacity()
        self._sum_attempts()
        self._note_starts()
        self.kinds = kinds.rank()

    @property
    def core_seconds(self) -> float:
        """The core time that the run had, used or not."""
        return sum(self.cores) * self.axis.bin_seconds

    def range_of(self, id: int) -> TaskRange:
        return self.task_ranges[bisect_right(self._first_ids, id) - 1]

    def _split_by_task_range(self, all_attempts: list[TimedAttempts]) -> Iterator[tuple[TimedAttempts, TaskRange]]:
        """Yield the attempts with their range of tasks, cut wherever they span two."""
        next_id = self.timeline.replayed.next_id
        for attempts in all_attempts:
            first = attempts.first
            end = min(first + len(attempts.ends), next_id)
            while first < end:
                tasks = self.range_of(first)
                yield attempts.part(first, tasks.end), tasks
                first = tasks.end

    def _sum_capacity(self) -> None:
        """Lay the nodes out in rows, and sum the cores and GPUs that were there."""
        names = sorted({launcher.node for launcher in self.launchers}, key=_natural_order)
        nodes_per_row = max(1, ceil(len(names) / _MOST_ROWS))
        self.rows = [NodeRow(names[first : first + nodes_per_row]) for first in range(0, len(names), nodes_per_row)]
        self.row_of_node = {name: row for row in self.rows for name in row.nodes}
        gpus = BinnedSeries()
        counted_until = dict.fromkeys(names, 0.0)
        periods = [(period, launcher) for launcher in self.launchers for period in launcher.periods]
        for (since, until), launcher in sorted(periods, key=lambda pair: pair[0]):
            assert launcher.capacity
            # An incarnation that was only paused may outlast the start of its successor.
            start = max(self.axis.position(since), counted_until[launcher.node])
            end = max(start, self.axis.position(until))
            counted_until[launcher.node] = end
            row = self.row_of_node[launcher.node]
            row.cores_present.add(start, end, launcher.capacity.cores)
            row.cores_per_node = max(row.cores_per_node, launcher.capacity.cores)
            gpus.add(start, end, launcher.capacity.gpus)
        self.cores = sum_by_bin(row.cores_present.values() for row in self.rows)
        self.gpus = gpus.values()

    def _sum_attempts(self) -> None:
        """Sum the cores and GPUs that attempts held, by node and by kind, and count how the attempts ended."""
        busy_cores: dict[TaskKind, BinnedSeries] = defaultdict(BinnedSeries)
        busy_gpus: dict[TaskKind, BinnedSeries] = defaultdict(BinnedSeries)
        position = self.axis.position
        for attempts, tasks in self.attempts:
            kind = tasks.kind
            start = position(attempts.start)
            end = position(attempts.ends[-1])
            cores_held = 0
            for node, cores, gpus in resources_held(attempts, kind.needs):
                cores_held += cores
                if row := self.row_of_node.get(node):
                    row.cores_busy.add(start, end, cores)
                if gpus:
                    busy_gpus[kind].add(start, end, gpus)
            busy_cores[kind].add(start, end, cores_held)
            kind.add(attempts, cores_held)

            if attempts.copy and self.timeline.is_surplus(attempts):
                self.surplus_core_seconds += cores_held * (attempts.ends[-1] - attempts.start)
            elif attempts.failure:
                self._count_failure(attempts, cores_held, int(end))
            elif attempts.running:
                continue
            elif int(start) == int(end):
                self.successes_by_bin[int(end)] += len(attempts.ends)
            else:
                self._count_successes_across_bins(attempts)
        self._sum_batches(busy_cores, busy_gpus)
        self.busy_cores = {kind: series.values() for kind, series in busy_cores.items()}
        self.busy_gpus = {kind: series.values() for kind, series in busy_gpus.items()}

    def _sum_batches(self, busy_cores: dict[TaskKind, BinnedSeries], busy_gpus: dict[TaskKind, BinnedSeries]) -> None:
        """Do for the batches what `_sum_attempts` does for the other attempts."""
        times: dict[tuple[NodeRow | None, TaskKind, int, float], tuple[list[float], list[float]]] = {}
        for batch, tasks in self.batches:
            [(node, cores, gpus)] = resources_held(batch.one(0), tasks.kind.needs)
            tasks.kind.add_batch(batch, cores)
            starts, ends = times.setdefault((self.row_of_node.get(node), tasks.kind, cores, gpus), ([], []))
            starts += batch.starts
            ends += batch.ends
        for (row, kind, cores, gpus), (starts, ends) in times.items():
            changes = list(self.axis.gather(starts))
            for position, count in self.axis.gather(ends):
                changes.append((position, -count))
                self.successes_by_bin[int(position)] += count
            for position, count in changes:
                busy_cores[kind].change(position, count * cores)
                if row:
                    row.cores_busy.change(position, count * cores)
                if gpus:
                    busy_gpus[kind].change(position, count * gpus)

    def _count_failure(self, attempt: TimedAttempts, cores_held: int, bin: int) -> None:
        assert attempt.failure
        self.wasted_core_seconds += cores_held * (attempt.ends[-1] - attempt.start)
        self.failures_by_cause[attempt.failure.cause] += 1
        if attempt.has_failed:
            self.failures_by_bin[bin] += 1
            self.failures_by_node[attempt.incarnation.node] += 1

    def _count_successes_across_bins(self, attempts: TimedAttempts) -> None:
        """Count each attempt in the bin in which it ended. Bisection makes that one step for a bin, not for a task."""
        ends = attempts.ends
        position = self.axis.position
        counted = 0
        while counted < len(ends):
            bin = int(position(ends[counted]))
            after_bin = max(counted + 1, bisect_right(ends, bin + 1.0, counted, key=position))
            self.successes_by_bin[bin] += after_bin - counted
            counted = after_bin

    def _note_starts(self) -> None:
        """Note in each range of tasks how many had a first attempt, and when the first and the last of those began."""
        has_had_copy: set[int] = set()  # A replicated task counts once, however many copies start.
        for attempts, tasks in self.attempts:
            if attempts.attempt == 1:
                ends = attempts.ends
                if attempts.first not in has_had_copy:
                    tasks.started += len(ends)
                if attempts.start < tasks.first_start:
                    tasks.first_start = attempts.start
                last_start = ends[-2] if len(ends) > 1 else attempts.start
                if last_start > tasks.last_start:
                    tasks.last_start = last_start
            if attempts.copy:
                has_had_copy.add(attempts.first)
        for batch, tasks in self.batches:
            if batch.attempt == 1:
                tasks.started += len(batch.ids)
                tasks.first_start = min(tasks.first_start, batch.first_start)
                tasks.last_start = max(tasks.last_start, max(batch.starts))


def _natural_order(name: str) -> list[object]:
    """Return a sort key by which n2 comes before n10."""
    parts = re.split(r"([0-9]+)", name)  # The numbers are at the odd positions.
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]
