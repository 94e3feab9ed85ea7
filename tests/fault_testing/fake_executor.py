"""This module fakes a launcher's executors. They keep the real ones' protocol, but a task is only a length of time."""

import math
from collections.abc import Callable
from signal import SIGKILL
from typing import Literal

from msgspec import Struct

from covey.core.events import BatchProgressed, Event, OutputWritten, StartBatch, UsageSampled
from covey.executors.function.protocol import BATCH_TIMEOUT, SAMPLE_INTERVAL
from covey.model.task_spec import Block, Failure
from covey.sim.clock import Clock

_KILLED = Failure("crash", "was killed", -SIGKILL)
_STDOUT = 1


class AttemptPlan(Struct, gc=False):
    """Says how one attempt of a task will go, unless it is killed."""

    seconds: float
    result: bytes = b""
    failure: Failure | None = None
    output: bytes = b""
    memory: int = 0
    worker_startup_seconds: float = 0.0  # The first task of a batch waits this long for its worker to be ready.
    kill_seconds: float = 0.0  # After a kill, its processes take this long to go.


class FakeExecutor:
    """Runs one launcher's batches on the virtual clock.

    It sends its events to `post`, and calls `plan_attempt` with the batch, the block and the id as each task starts.
    """

    def __init__(
        self, clock: Clock, post: Callable[[Event], None], plan_attempt: Callable[[StartBatch, Block, int], AttemptPlan]
    ) -> None:
        self.clock = clock
        self.post = post
        self.plan_attempt = plan_attempt
        self._batches: dict[int, _Batch] = {}  # The key is the slot.

    @property
    def is_idle(self) -> bool:
        return not self._batches

    def is_running(self, slot: int) -> bool:
        return slot in self._batches

    def start(self, order: StartBatch) -> None:
        batch = self._batches[order.slot] = _Batch(self, order)
        batch.start_next_task()

    def kill(self, slot: int) -> None:
        if batch := self._batches.get(slot):
            batch.kill()

    def finish(self, slot: int, result: bytes) -> None:
        """End a task whose length was not known beforehand, as a success with this result."""
        if batch := self._batches.get(slot):
            batch.finish(result)

    def free_slot(self, slot: int) -> None:
        """Forget a batch that is over."""
        del self._batches[slot]

    def stop(self) -> None:
        """Drop every batch without a report, since tasks do not outlive their launcher."""
        for batch in self._batches.values():
            batch.abandon()
        self._batches.clear()


class _Batch:
    """Runs a batch's tasks one after the other. Like a worker, it stops after one that fails, prints or runs long."""

    __slots__ = ("_attempt", "_ends", "_executor", "_long_running", "_order", "_over", "_results", "_start", "_tasks")

    def __init__(self, executor: FakeExecutor, order: StartBatch) -> None:
        self._executor = executor
        self._order = order
        self._tasks = ((block, id) for block in order.blocks for id in range(block.first, block.end))
        self._long_running = False
        self._over = False

        # These describe the tasks that have not been reported yet.
        self._start = executor.clock.now
        self._ends: list[float] = []
        self._results: list[bytes] = []

    def start_next_task(self) -> None:
        task = next(self._tasks, None)
        if task is None:
            self._report(None, "over")
            return
        block, id = task
        executor = self._executor
        attempt = self._attempt = executor.plan_attempt(self._order, block, id)
        if attempt.output:
            executor.post(OutputWritten(self._order.slot, id, _STDOUT, attempt.output))
        begin = executor.clock.now
        if not self._ends:
            begin += attempt.worker_startup_seconds
        end = begin + attempt.seconds
        if end > self._start + BATCH_TIMEOUT:
            self._schedule_progress_reports(begin)
        if end < math.inf:
            executor.clock.at(end, self._end_task, attempt.failure)

    def kill(self) -> None:
        assert self._long_running, "only a task that runs alone can be killed"
        self._executor.clock.after(self._attempt.kill_seconds, self._end_task, _KILLED)

    def finish(self, result: bytes) -> None:
        self._attempt.result = result
        self._end_task(None)

    def abandon(self) -> None:
        self._over = True

    def _schedule_progress_reports(self, begin: float) -> None:
        """Arrange to tell the launcher of a task that will still be there once BATCH_TIMEOUT has passed."""
        self._long_running = True
        clock = self._executor.clock
        report_due = self._start + BATCH_TIMEOUT
        if begin > report_due:
            clock.at(report_due, self._report, None, "starting")
        running_at = max(begin, report_due)
        clock.at(running_at, self._report, None, "running")
        if self._attempt.memory:
            clock.at(running_at + SAMPLE_INTERVAL, self._sample_memory)

    def _sample_memory(self) -> None:
        if not self._over:
            self._executor.post(UsageSampled(self._order.slot, self._attempt.memory, progressed=False))

    def _end_task(self, failure: Failure | None) -> None:
        if self._over:
            return
        self._ends.append(self._executor.clock.now)
        if failure is None:
            self._results.append(self._attempt.result)
        if failure or self._long_running or self._attempt.output:
            self._report(failure, "over")
        else:
            self.start_next_task()

    def _report(self, failure: Failure | None, then: Literal["running", "starting", "over"]) -> None:
        if self._over:
            return
        slot = self._order.slot
        if then == "over":
            self._over = True
            self._executor.free_slot(slot)
        self._executor.post(BatchProgressed(slot, self._start, self._ends, self._results, failure, then))
        if self._ends:
            self._start = self._ends[-1]
        self._ends = []
        self._results = []
