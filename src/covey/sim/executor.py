"""A launcher's executors. They keep the protocol of the real ones, and a task is only a length of time."""

import math
from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from covey.core.events import BatchProgressed, Event, OutputWritten, StartBatch, UsageSampled
from covey.executors.function.protocol import LINGER, SAMPLE
from covey.model.task_spec import Block, Failure
from covey.sim.clock import Clock

_KILLED = Failure("crash", "was killed", -9)


class Attempt(Struct, gc=False):
    """How one execution of a task goes, unless it is killed."""

    seconds: float
    value: bytes = b""
    failure: Failure | None = None
    output: bytes = b""
    memory: int = 0
    warm_up: float = 0.0  # before it begins, in a worker that is not ready yet
    dying: float = 0.0  # from a kill until its processes have gone


class Executor:
    def __init__(
        self, clock: Clock, post: Callable[[Event], None], attempt: Callable[[StartBatch, Block, int], Attempt]
    ) -> None:
        self.clock, self.post, self.attempt = clock, post, attempt
        self.batches: dict[int, _Batch] = {}

    def start(self, order: StartBatch) -> None:
        batch = self.batches[order.slot] = _Batch(self, order)
        batch.advance()

    def kill(self, slot: int) -> None:
        if batch := self.batches.get(slot):
            batch.kill()

    def finish(self, slot: int, value: bytes) -> None:
        """End a task whose length was not known beforehand."""
        if batch := self.batches.get(slot):
            batch.finish(value)

    def stop(self) -> None:
        """Tasks do not outlive their launcher."""
        for batch in self.batches.values():
            batch.over = True
        self.batches.clear()


class _Batch:
    __slots__ = ("_attempt", "_ends", "_executor", "_lingers", "_order", "_start", "_tasks", "_values", "over")

    def __init__(self, executor: Executor, order: StartBatch) -> None:
        self._executor, self._order = executor, order
        self._tasks = ((block, id) for block in order.blocks for id in range(block.first, block.end))
        self._start = executor.clock.now
        self._ends: list[float] = []
        self._values: list[bytes] = []
        self._lingers = self.over = False

    def advance(self) -> None:
        task = next(self._tasks, None)
        if task is None:
            self._report(None, "over")
            return
        executor, clock = self._executor, self._executor.clock
        attempt = self._attempt = executor.attempt(self._order, *task)
        if attempt.output:
            executor.post(OutputWritten(self._order.slot, task[1], 1, attempt.output))
        begin = clock.now + (0 if self._ends else attempt.warm_up)
        end, linger = begin + attempt.seconds, self._start + LINGER
        if end > linger:
            self._lingers = True
            if begin > linger:
                clock.at(linger, self._report, None, "starting")
            clock.at(max(begin, linger), self._report, None, "running")
            if attempt.memory:
                clock.at(max(begin, linger) + SAMPLE, self._sample)
        if end < math.inf:
            clock.at(end, self._end, attempt.failure)

    def kill(self) -> None:
        assert self._lingers, "only a task that runs alone can be killed"
        self._executor.clock.after(self._attempt.dying, self._end, _KILLED)

    def finish(self, value: bytes) -> None:
        self._attempt.value = value
        self._end(None)

    def _sample(self) -> None:
        if not self.over:
            self._executor.post(UsageSampled(self._order.slot, self._attempt.memory, False))

    def _end(self, failure: Failure | None) -> None:
        if self.over:
            return
        self._ends.append(self._executor.clock.now)
        if failure is None:
            self._values.append(self._attempt.value)
        if failure or self._lingers or self._attempt.output:
            self._report(failure, "over")
        else:
            self.advance()

    def _report(self, failure: Failure | None, then: Literal["running", "starting", "over"]) -> None:
        if self.over:
            return
        if then == "over":
            self.over = True
            del self._executor.batches[self._order.slot]
        self._executor.post(BatchProgressed(self._order.slot, self._start, self._ends, self._values, failure, then))
        self._start, self._ends, self._values = self._ends[-1] if self._ends else self._start, [], []
