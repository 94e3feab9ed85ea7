"""The launcher's side of a worker: its process, and the lanes through which it runs batches."""

import os
from collections.abc import Callable
from time import time
from typing import Literal

import msgspec

from covey.core.events import BatchProgressed, Event, OutputWritten, ResultStoreFailed, StartBatch, UsageSampled
from covey.data.value_files import read_stored
from covey.executors.environment import Env
from covey.executors.function.protocol import (
    CURRENT,
    FINISHED,
    HALT,
    LINGER,
    PROGRESS,
    SAMPLE,
    TAIL,
    Batch,
    Ready,
    ResultBuffer,
    Stopped,
    Stuck,
    ThreadOutput,
    open_slate,
    task_at,
)
from covey.model.journal_records import Usage
from covey.model.task_spec import Failure
from covey.store.run_directory import RunDir
from covey.system import processes
from covey.system.channel import Channel, read_available
from covey.system.loop import Loop, Timer

_decode = msgspec.msgpack.Decoder(Ready | ThreadOutput | Stuck | Stopped).decode


def shared_path(fd: int) -> str:
    return f"/proc/{os.getpid()}/fd/{fd}"


class WorkerHandle:
    """One worker process, or one mpiexec with its ranks."""

    def __init__(
        self, loop: Loop, run: RunDir, post: Callable[[Event], None], on_change: Callable[["WorkerChannel"], None]
    ) -> None:
        self.loop, self.run, self.post, self.on_change = loop, run, post, on_change
        self.lanes: list[WorkerChannel] = []
        self.pid = 0
        self.ending = False
        self.tail = b""
        self._status = 0
        self._pipes = [os.pipe(), os.pipe()]
        self.files = [shared_path(sink) for _, sink in self._pipes]
        self._marker = b"COVEY_WORKER", os.urandom(8).hex().encode()
        for stream, (fd, _) in enumerate(self._pipes, 1):
            os.set_blocking(fd, False)
            loop.on_readable(fd, lambda stream=stream: self._on_output(stream))  # type: ignore[misc]

    def spawn(self, words: list[bytes], env: Env) -> None:
        fds = processes.descriptors(None, self._pipes[0][1], self._pipes[1][1])
        self.pid = processes.spawn(words[0], words, env | dict([self._marker]), fds)
        self.loop.children[self.pid] = self._on_exit

    def _on_output(self, stream: int) -> None:
        for lane in self.lanes:
            lane.slate.control[HALT] = 1
        self._read(stream, 1 << 16)

    def drain(self) -> None:
        self._read(1, 1 << 20)
        self._read(2, 1 << 20)

    def _read(self, stream: int, most: int) -> None:
        if data := read_available(self._pipes[stream - 1][0], most):
            if stream == 2:
                self.tail = (self.tail + data[-TAIL:])[-TAIL:]
            # What a background thread prints between tasks belongs to no task, and is dropped.
            if lane := next((lane for lane in self.lanes if lane.order), None):
                lane.wrote(stream, data)

    def _on_exit(self, status: int) -> None:
        self._status = status
        self.end()

    def end(self) -> None:
        """End the process with all that it has started. Its lanes report once they have gone."""
        if not self.ending:
            self.ending = True
            for lane in self.lanes:
                lane.slate.control[HALT] = 1
                self.on_change(lane)
            processes.Termination(self.loop, self.pid, b"=".join(self._marker), self._on_gone)

    def _on_gone(self) -> None:
        for lane in self.lanes:
            while lane.channel.receive():
                pass
        self.drain()
        busy = [lane for lane in self.lanes if lane.order]
        detail = f"its worker {processes.describe_exit(self._status)}"
        failure = Failure("crash", detail, self._status, stderr=self.tail, shared=len(busy) > 1)
        for lane in busy:
            lane.abandon(failure)
        self.close()

    def close(self) -> None:
        for lane in self.lanes:
            lane.close()
            lane.slate.close()
        for source, sink in self._pipes:
            self.loop.forget(source)
            os.close(source)
            os.close(sink)


class WorkerChannel:
    """Runs one slot at a time. See slate.py for the protocol."""

    def __init__(self, process: WorkerHandle, key: object) -> None:
        self.process, self.key = process, key
        process.lanes.append(self)
        orders, reports = os.pipe(), os.pipe()
        self._theirs = [orders[0], reports[1], open_slate()]
        self.files = [shared_path(fd) for fd in self._theirs]
        self.slate = ResultBuffer(self._theirs[2])
        self.channel = Channel(process.loop, reports[0], orders[1], self._on_report, lambda: None)
        self.order: StartBatch | None = None
        self.cpus: tuple[int, ...] = ()
        self.slot = 0
        self._ready = self._proven = self._lingers = False
        self._timer: Timer | None = None
        self._collected = self._kept = self._progress = 0  # of the batch: tasks reported, and tasks not given back
        self._verdict: Failure | None = None

    def start(self, order: StartBatch, cpus: tuple[int, ...]) -> None:
        self.slate.clear()
        self.order, self.slot, self.cpus = order, order.slot, cpus
        self.channel.send(Batch(order.blocks, cpus))
        self._collected, self._kept = 0, sum([block.count for block in order.blocks])
        self.process.tail = b""
        self._timer = self.process.loop.later(LINGER, self._halt)

    def wrote(self, stream: int, data: bytes) -> None:
        assert self.order
        position = max(self.slate.control[CURRENT], self._collected)
        self.process.post(OutputWritten(self.order.slot, task_at(self.order.blocks, position)[1], stream, data))

    def _halt(self) -> None:
        self.slate.control[HALT] = 1
        self._timer = self.process.loop.later(0.001, self._linger)

    def _linger(self) -> None:
        self._timer = None
        finished = self.slate.control[FINISHED]
        self.process.drain()
        if finished < self._kept:  # Otherwise Stopped is on its way.
            self._kept = finished + 1
            self._report(finished, None, "running" if self._ready else "starting")
            self._sample()

    def _sample(self) -> None:
        assert self.order
        template = task_at(self.order.blocks, self._collected)[0].template
        needs = template.needs
        # The memory of one thread cannot be told from the others'.
        limit = needs.memory * (needs.ranks or 1) if template.executor == "process" else 0
        if limit or template.stall:
            before, self._progress = self._progress, self.slate.control[PROGRESS]
            memory = processes.memory_of(self.process.pid, limit) if limit else 0
            self._timer = self.process.loop.later(min(SAMPLE, (template.stall or 1) / 4), self._sample)
            self.process.post(UsageSampled(self.order.slot, memory, before != self._progress))

    def _on_report(self, data: bytes) -> None:
        report, order = _decode(data), self.order
        if isinstance(report, Stopped):
            self._proven = True
            self.process.drain()
            self._report(report.count, report.failure, "over", report.usage)
            if report.failure and report.failure.cause == "lost":
                self.process.post(ResultStoreFailed(report.failure.detail))
        elif isinstance(report, Ready):
            self._ready = True
            if order and self._lingers:
                self._report(0, None, "running")
        elif isinstance(report, Stuck):
            self._verdict = msgspec.msgpack.decode(read_stored(self.process.run, report.failure), type=Failure)
            self.process.end()
        elif order:
            self.process.post(OutputWritten(order.slot, report.id, report.stream, report.data))

    def abandon(self, failure: Failure) -> None:
        """The process has gone. A worker that died between tasks leaves none to blame."""
        finished = self.slate.control[FINISHED]
        begun = self.slate.times[0] > 0 or not self._proven or self._lingers
        if begun and finished < self._kept:
            self.slate.times[finished + 1] = time()
            self._report(finished + 1, self._verdict or failure, "over")
        else:
            self._report(finished, None, "over")

    def _report(
        self,
        count: int,
        failure: Failure | None,
        then: Literal["running", "starting", "over"],
        usage: Usage | None = None,
    ) -> None:
        assert self.order
        slate, first, slot = self.slate, self._collected, self.order.slot
        ends = slate.times[first + 1 : count + 1].tolist()
        values = slate.values(first, count - (failure is not None))
        event = BatchProgressed(slot, slate.times[first] or (ends or [time()])[0], ends, values, failure, then)
        if usage and ends:
            event.usage = [*[None] * (len(ends) - 1), usage]
        self._collected, self._lingers = count, then != "over"
        if then == "over":
            self.order = None
            if self._timer:
                self._timer.cancel()
            self.process.on_change(self)
        self.process.post(event)

    def close(self) -> None:
        """A worker that is waiting for a batch takes this as the sign to exit."""
        if not self.channel.closed:
            self.channel.close()
            for fd in self._theirs:
                os.close(fd)
