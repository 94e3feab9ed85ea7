"""This module simulates the process of a launcher with its executors, and what each of its turns costs.

One approximation spares turns: a launcher may notice a long task's end a little late, so that it sees several at once.
"""

from collections.abc import Callable
from heapq import heappop, heappush
from typing import Literal
from zlib import crc32

from covey.core import events as e
from covey.core.launcher.machine import Launcher
from covey.executors.function.protocol import BATCH_TIMEOUT
from covey.model.task_spec import Function
from covey.runtime.grouped_journal import GROUP_SECONDS
from covey.runtime.journal_writer import SYNC_SECONDS
from covey.sim.clock import Clock
from covey.sim.cpu_costs import Costs
from covey.sim.shared_cpus import SharedCpus
from covey.sim.timed_process import ARRIVAL, EVENT, TURN_ENDED, Platform, TimedProcess
from covey.sim.workloads import Workload

_SLACK_SHARE = 0.002  # A task's end may be noticed late by this share of its length,
_MAX_SLACK_SECONDS = 0.002  # and at most by this long.
_START_SLACK_FACTOR = 8  # That a task is running matters less, so it may be noticed this many times later.
_OPERATIONS_PER_SYNC = 6  # These cover the sync, a look at the node's values, and the file of what its tasks use.
_LATEST_SYNC_SECONDS = 1.0  # A sync is paid for with the next write. If none comes so soon, the launcher was idle.


class TimedLauncher(TimedProcess):
    """Runs a launcher and its tasks. Task `id` lasts `workload.seconds[id] / speed + task_delay`."""

    def __init__(
        self,
        platform: Platform,
        machine: Launcher,
        parent: TimedProcess,
        name: str,
        workload: Workload,
        speed: float,
        task_delay: float,
    ) -> None:
        super().__init__(platform, machine, parent)
        self.name = name
        self._task_seconds = workload.seconds
        self._result = workload.result
        self._speed = speed
        self._task_delay = task_delay
        self._has_unwritten_records = False
        self._write_begins = self._write_ends = self._next_write = 0.0  # The first two are of the latest write.
        self._next_sync = platform.clock.now + SYNC_SECONDS * crc32(name.encode()) / (1 << 32)

    def _work(self, now: float, time: float) -> float:
        costs = self._costs
        inbox = self._inbox
        handle = self.machine.handle
        time += costs.launcher_turn
        actions: list[e.Action] = []
        while inbox and inbox[0][ARRIVAL] <= now:
            event = heappop(inbox)[EVENT]
            if type(event) is e.BatchProgressed:
                time += costs.executor_report
            else:
                time += self._cost_of(event.packet) + costs.block * len(event.packet.messages)
            actions += handle(event, now)
        actions += handle(TURN_ENDED, now)
        for action in actions:
            if type(action) is e.StartBatch:
                time += costs.batch_start
                if self._cpus is None:
                    self._run_batch(action, time)
                else:
                    batch = _BatchOnSharedCpus(
                        self._clock, self._cpus, action, self._seconds_of, self._result, self.post
                    )
                    batch.start(time, costs)
            elif type(action) is e.Write:
                time += costs.journal_record
                self._has_unwritten_records = True
            elif type(action) is e.SendUp:
                time = self._write_journal(time) + self._cost_of(action.packet)
                self._send_up(action.packet, max(time, self._write_ends))
        return self._write_journal(time) if now >= self._next_write else time

    def _write_journal(self, time: float) -> float:
        """Hand any new records to the writing thread, and return when the launcher goes on."""
        if not self._has_unwritten_records:
            return time
        self._has_unwritten_records = False
        if not self._link_seconds:  # In the root's process, it writes in every turn, which that turn's cost includes.
            return time
        self._next_write = time + GROUP_SECONDS
        if time < self._write_begins:  # They join a write that waits for the one before it.
            return time
        time += self._costs.journal_write
        if self._files:
            self._write_begins = max(time, self._write_ends)
            self._write_ends = self._files.operate(self._write_begins)
            if time >= self._next_sync:
                late = (time - self._next_sync) % SYNC_SECONDS
                self._next_sync = time - late + SYNC_SECONDS
                if late < _LATEST_SYNC_SECONDS:
                    self._files.operate(time, _OPERATIONS_PER_SYNC)
        return time

    def _seconds_of(self, id: int) -> float:
        return self._task_seconds[id] / self._speed + self._task_delay

    def _run_batch(self, order: e.StartBatch, start: float) -> None:
        """Queue the reports of a batch that has its cores to itself, all of which are known in advance.

        Like a worker, it stops after the task that is running when the batch is BATCH_TIMEOUT seconds old.
        """
        inbox = self._inbox
        serials = self._serials
        slot = order.slot
        overhead, later_overhead = _overheads(self._costs, order)
        report_due = start + BATCH_TIMEOUT
        time = start
        ends: list[float] = []
        for block in order.blocks:
            for id in range(block.first, block.first + block.count):
                seconds = self._task_seconds[id] / self._speed + self._task_delay  # This is `_seconds_of`, inlined.
                task_start = time
                time = time + overhead + seconds
                overhead = later_overhead
                if time > report_due:
                    running = e.BatchProgressed(slot, start, ends, [self._result] * len(ends), None, "running")
                    over = e.BatchProgressed(slot, task_start, [time], [self._result], None, "over")
                    slack = min(_SLACK_SHARE * seconds, _MAX_SLACK_SECONDS)
                    start_noticed = min(report_due + _START_SLACK_FACTOR * slack, time)
                    heappush(inbox, (report_due, next(serials), start_noticed, running))
                    heappush(inbox, (time, next(serials), time + slack, over))
                    return
                ends.append(time)
        over = e.BatchProgressed(slot, start, ends, [self._result] * len(ends), None, "over")
        heappush(inbox, (time, next(serials), time, over))


class _BatchOnSharedCpus:
    """Runs a batch step by step, since each task must wait for a CPU to pay its overhead. Then it only sleeps."""

    def __init__(
        self,
        clock: Clock,
        cpus: SharedCpus,
        order: e.StartBatch,
        seconds_of: Callable[[int], float],
        result: bytes,
        post: Callable[[float, e.Event], None],
    ) -> None:
        self._clock = clock
        self._cpus = cpus
        self._order = order
        self._seconds_of = seconds_of
        self._result = result
        self._post = post
        self._ids = (id for block in order.blocks for id in range(block.first, block.end))
        self._current_id = next(self._ids)
        self._long_running = False
        self._over = False
        self._ends: list[float] = []  # These tasks have ended, and have not been reported yet.

    def start(self, time: float, costs: Costs) -> None:
        first_overhead, self._later_overhead = _overheads(costs, self._order)
        self._first_unreported_start = time
        self._cpus.spend(time, first_overhead, self._on_task_began)
        self._clock.at(time + BATCH_TIMEOUT, self._on_report_due)

    def _on_task_began(self, time: float) -> None:
        self._clock.at(time + self._seconds_of(self._current_id), self._on_task_ended)

    def _on_task_ended(self) -> None:
        now = self._clock.now
        self._ends.append(now)
        next_id = None if self._long_running else next(self._ids, None)
        if next_id is None:
            self._over = True
            self._report("over")
        else:
            self._current_id = next_id
            self._cpus.spend(now, self._later_overhead, self._on_task_began)

    def _on_report_due(self) -> None:
        if not self._over:
            self._long_running = True
            self._report("running")

    def _report(self, then: Literal["running", "over"]) -> None:
        ends = self._ends
        results = [self._result] * len(ends)
        report = e.BatchProgressed(self._order.slot, self._first_unreported_start, ends, results, None, then)
        self._post(self._clock.now, report)
        if ends:
            self._first_unreported_start = ends[-1]
        self._ends = []


def _overheads(costs: Costs, order: e.StartBatch) -> tuple[float, float]:
    """Return the overhead of a batch's first task, and that of each later one."""
    if isinstance(order.blocks[0].template.work, Function):
        return costs.function + costs.function_batch, costs.function
    return costs.command, costs.command
