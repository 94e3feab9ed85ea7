"""The launcher's side of a worker: its process, and the channels through which it runs batches. See protocol.py."""

import os
import signal
from collections.abc import Callable
from functools import partial
from time import monotonic, time
from typing import TYPE_CHECKING, Literal

import msgspec

from covey.core.events import (
    BatchProgressed,
    Event,
    OutputWritten,
    ResultStoreFailed,
    StartBatch,
    TaskNoted,
    UsageSampled,
)
from covey.data.value_files import read_stored
from covey.executors.function.log_lines import RecordSplitter
from covey.executors.function.protocol import (
    BATCH_TIMEOUT,
    BUFFER_BYTES,
    CPU_BEFORE,
    CURRENT,
    FINISHED,
    HALT,
    PROGRESS,
    SAMPLE_INTERVAL,
    STDERR_TAIL_BYTES,
    Batch,
    Fork,
    NoteSent,
    Preload,
    Ready,
    ResultBuffer,
    Stopped,
    Stuck,
    ThreadOutput,
    WorkerMessage,
    task_at,
)
from covey.executors.interface import RunningTask
from covey.model.journal_records import Usage
from covey.model.program import LOG_STREAM
from covey.model.task_spec import Block, Failure
from covey.model.value_refs import StoredValue, parse_value
from covey.store.run_directory import RunDir
from covey.system import processes
from covey.system.channel import Channel
from covey.system.launch_spec import LaunchSpec, spawn
from covey.system.loop import Loop, Timer
from covey.system.output_pipes import STDOUT, OutputPipes
from covey.system.shared_descriptors import SharedDescriptors

if TYPE_CHECKING:
    from covey.executors.function.warm_parent_handle import WarmParent
    from covey.system.launch_spec import Wrapper

_RETIREMENT_TIMEOUT = 30.0  # Seconds that a worker which has run all its tasks has to exit by itself.
_HALT_DELAY = 0.001  # Seconds between setting HALT and reading FINISHED.
_decode_report = msgspec.msgpack.Decoder(Ready | NoteSent | ThreadOutput | Stuck | Stopped).decode


def _first_tasks(blocks: list[Block], count: int) -> list[Block]:
    """Return blocks that hold at most so many of these blocks' first tasks."""
    parts = []
    for block in blocks:
        if count > 0:
            parts.append(block.part(block.first, block.first + min(count, block.count)))
        count -= block.count
    return parts


class WorkerHandle:
    """One worker process, or one MPI launcher with its ranks. Only a worker of threads has several channels.

    `on_change` is called with a channel when that has finished a batch, and with each when the worker begins to end.
    """

    def __init__(
        self,
        loop: Loop,
        run: RunDir,
        post: Callable[[Event], None],
        on_change: Callable[["WorkerChannel"], None],
        in_container: bool,
    ) -> None:
        self.shared = SharedDescriptors(names=in_container)
        self.loop = loop
        self.run = run
        self.post = post
        self.on_change = on_change
        self.pid = 0  # It stays 0 until a warm parent has forked the process.
        self.tasks_left: int | None = None  # How many more tasks it may be given, if there is a limit.
        self.is_ending = False
        self._channels: list[WorkerChannel] = []
        self._status = 0
        self._stderr_tail = b""
        self._records = RecordSplitter()
        self._token = os.urandom(8).hex().encode()  # Its descendants are known by this, in COVEY_WORKER.
        self.output = OutputPipes(loop, self._on_output, self.shared.pipe, on_readable=self._halt_channels)

    @property
    def output_files(self) -> list[str]:
        """The paths of its standard output and error, for ranks, which do not inherit them."""
        return [self.shared.path_of(fd) for fd in self.output.write_ends]

    @property
    def is_busy(self) -> bool:
        return any(channel.is_busy for channel in self._channels)

    def add_channel(self, key: object) -> "WorkerChannel":
        channel = WorkerChannel(self, key)
        self._channels.append(channel)
        return channel

    def start(self, spec: LaunchSpec, wrappers: "list[Wrapper]") -> None:
        spec = spec.replace(streams=(None, *self.output.write_ends))
        self.pid = spawn(spec, [*wrappers, self._with_token])
        self._on_started()

    def fork(
        self, parent: "WarmParent", arguments: list[str], preload: Preload | None, start: Callable[[], None]
    ) -> None:
        """Have the process forked from a warm parent. If that dies, `start` starts it anew, and so shows the cause."""
        stdout, stderr = self.output_files
        parent.fork(Fork(arguments, stdout, stderr, self._token, preload), partial(self._on_forked, start))

    def retire(self) -> None:
        """Let the idle process exit by itself, so that it flushes its files and queues."""
        for channel in self._channels:
            channel.close()
        self.loop.later(_RETIREMENT_TIMEOUT, self.end)

    def _on_forked(self, start: Callable[[], None], pid: int | None) -> None:
        if self.is_ending:  # Its channels have reported. Only now can no process be about to open their files.
            if pid:
                processes.send_signal(pid, signal.SIGKILL)
            self.close()
        elif pid:
            self.pid = pid
            self._on_started()
            if not os.path.exists(f"/proc/{pid}"):  # Something has killed it, and it was reaped as a stranger.
                self.loop.children.pop(pid)(-signal.SIGKILL)
        else:
            try:
                start()
            except OSError as error:
                self._stderr_tail = str(error).encode()
                self._on_exit(1)
                self.close()

    def _on_started(self) -> None:
        self.loop.children[self.pid] = self._on_exit
        for channel in self._channels:
            channel.send_held()

    def forget_errors(self) -> None:
        """Keep what it has printed so far out of the report of a later crash."""
        self._stderr_tail = b""

    def end(self) -> None:
        """End the process with all that it has started. Its channels report once those have gone."""
        if self.is_ending:
            return
        self.is_ending = True
        for channel in self._channels:
            channel.halt()
            self.on_change(channel)
        if self.pid:
            processes.Termination(self.loop, self.pid, b"COVEY_WORKER=" + self._token, self._on_gone)
        else:
            self._abandon_batches()

    def close(self) -> None:
        """Release its descriptors and shared memory."""
        for channel in self._channels:
            channel.release()
        self.shared.remove_names()
        self.output.close()

    def _with_token(self, spec: LaunchSpec) -> LaunchSpec:
        return spec.replace(env=spec.env | {b"COVEY_WORKER": self._token})

    def _halt_channels(self) -> None:
        for channel in self._channels:
            channel.halt()

    def _on_output(self, stream: int, data: bytes) -> None:
        if stream == STDOUT:
            self._report_output(stream, data)
            return
        for piece, record in self._records.split(data):
            text = record.text.encode() if record else piece
            self._stderr_tail = (self._stderr_tail + text[-STDERR_TAIL_BYTES:])[-STDERR_TAIL_BYTES:]
            if not record:
                self._report_output(stream, piece)
            elif channel := next((each for each in self._channels if each.has_task(record.id)), None):
                self.post(OutputWritten(channel.slot, record.id, LOG_STREAM, piece))
            else:
                self._report_output(LOG_STREAM, piece)

    def _report_output(self, stream: int, data: bytes) -> None:
        # What a background thread prints between tasks belongs to no task, and is dropped.
        for channel in self._channels:
            if channel.is_busy:
                channel.report_output(stream, data)
                break

    def _on_exit(self, status: int) -> None:
        self._status = status
        self.end()

    def _on_gone(self) -> None:
        for channel in self._channels:
            channel.receive_all()
        self.output.drain()
        self._abandon_batches()
        self.close()

    def _abandon_batches(self) -> None:
        busy = [channel for channel in self._channels if channel.is_busy]
        detail = f"its worker {processes.describe_exit(self._status)}"
        failure = Failure("crash", detail, self._status, stderr=self._stderr_tail, shared=len(busy) > 1)
        for channel in busy:
            channel.abandon(failure)


class WorkerChannel:
    """Runs one batch at a time in a worker, and turns what the worker leaves in the result buffer into events."""

    def __init__(self, worker: WorkerHandle, key: object) -> None:
        self.worker = worker
        self.key = key
        its_orders, orders = worker.shared.pipe()
        reports, its_reports = worker.shared.pipe()
        shared_memory = worker.shared.memory(BUFFER_BYTES)
        self._its_descriptors = [its_orders, its_reports, shared_memory]
        self.files = [worker.shared.path_of(fd) for fd in self._its_descriptors]
        self._buffer = ResultBuffer(shared_memory)
        self._messages = Channel(worker.loop, reports, orders, self._on_report, lambda: None)
        self._held: list[WorkerMessage] = []  # A process whose pid is not known must start no task.
        self._is_ready = False
        self.created = monotonic()
        self.has_finished_a_batch = False
        self._rank_failure: Failure | None = None  # The worker is being ended for this.
        self._progress = 0  # The counter, as it was last read.

        # These are of the batch that is running. The first two outlast it.
        self.slot = 0
        self.cpus: tuple[int, ...] = ()
        self._order: StartBatch | None = None
        self._timer: Timer | None = None
        self._sent = 0  # The tasks that the worker was given.
        self._kept = 0  # The tasks that have not been given back.
        self._reported = 0  # The tasks whose ends have been posted.
        self._is_cut_short = False
        self._cpu_of_ranks = 0.0  # What its ranks had used before it, if it has ranks.
        self._next_cpu_reading = 0.0

    @property
    def is_busy(self) -> bool:
        return self._order is not None

    def send(self, message: WorkerMessage) -> None:
        if self.worker.pid:
            self._messages.send(message)
        else:
            self._held.append(message)

    def send_held(self) -> None:
        while self._held:
            self._messages.send(self._held.pop(0))

    def has_task(self, id: int) -> bool:
        """Tell whether this task is in the running batch, and its end has not been reported."""
        position = 0
        for block in self._order.blocks if self._order else ():
            if block.first <= id < block.end:
                return position + id - block.first >= self._reported
            position += block.count
        return False

    def running(self) -> RunningTask | None:
        """Return the task that the batch has been cut back to, if it has."""
        if not self._order or not self._is_cut_short or not self._is_ready:
            return None
        block, id = task_at(self._order.blocks, self._reported)
        template = block.template
        cpu_before = self._cpu_of_ranks if template.needs.ranks else self._buffer.control[CPU_BEFORE] / 1000
        pid = 0 if template.executor == "thread" else self.worker.pid
        return RunningTask(id, block.epoch, self._order.lease, pid, cpu_before)

    def receive_all(self) -> None:
        self._messages.receive_all()

    def start(self, order: StartBatch, cpus: tuple[int, ...]) -> None:
        self._buffer.clear()
        blocks = order.blocks
        if self.worker.tasks_left is not None:  # The launcher takes back those that a batch has not run.
            blocks = _first_tasks(blocks, self.worker.tasks_left)
            self.worker.tasks_left -= sum([block.count for block in blocks])
        if blocks[0].template.needs.ranks and self._is_ready and monotonic() >= self._next_cpu_reading:
            self._next_cpu_reading = monotonic() + BATCH_TIMEOUT  # A reading costs more than a quick task does.
            self._cpu_of_ranks = processes.cpu_seconds_of(self.worker.pid)
        self.send(Batch(blocks, cpus))
        self._order = order
        self.slot = order.slot
        self.cpus = cpus
        self._kept = self._sent = sum([block.count for block in blocks])
        self._reported = 0
        self.worker.forget_errors()
        self._timer = self.worker.loop.later(BATCH_TIMEOUT, self._on_slow)

    def halt(self) -> None:
        """Have the worker start no further task of this batch."""
        self._buffer.control[HALT] = 1

    def report_output(self, stream: int, data: bytes) -> None:
        """Post what the worker has printed as the output of the running task."""
        assert self._order
        position = max(self._buffer.control[CURRENT], self._reported)
        _, task_id = task_at(self._order.blocks, position)
        self.worker.post(OutputWritten(self.slot, task_id, stream, data))

    def abandon(self, failure: Failure) -> None:
        """End the batch, now that the worker has gone. One that died between batches leaves no task to blame."""
        finished = self._buffer.control[FINISHED]
        was_taken_up = self._buffer.times[0] > 0
        # A worker that cannot even start must fail a task, or it would be started again for ever.
        is_to_blame = was_taken_up or not self.has_finished_a_batch or self._is_cut_short
        if is_to_blame and finished < self._kept:
            self._buffer.times[finished + 1] = time()
            self._report(finished + 1, self._rank_failure or failure, "over")
        else:
            self._report(finished, None, "over")

    def close(self) -> None:
        """Close the pipes. A worker that is waiting for a batch takes this as the sign to exit."""
        if not self._messages.closed:
            self._messages.close()
            for fd in self._its_descriptors:
                os.close(fd)

    def release(self) -> None:
        """Close the pipes and the result buffer."""
        self.close()
        self._buffer.close()

    def _on_slow(self) -> None:
        self.halt()
        self._timer = self.worker.loop.later(_HALT_DELAY, self._cut_short)

    def _cut_short(self) -> None:
        """Give back the tasks after the running one, and report those before it."""
        self._timer = None
        finished = self._buffer.control[FINISHED]
        self.worker.output.drain()
        if finished < self._kept:  # Otherwise Stopped is on its way.
            self._kept = finished + 1
            self._report(finished, None, "running" if self._is_ready else "starting")
            self._sample_usage()

    def _sample_usage(self) -> None:
        """Post the running task's memory and progress, and go on doing so, if it has a limit on either."""
        assert self._order
        block, _ = task_at(self._order.blocks, self._reported)
        template = block.template
        memory_limit = template.needs.memory * (template.needs.ranks or 1)
        if template.executor == "thread":  # The memory of one thread cannot be told from the others'.
            memory_limit = 0
        if not memory_limit and not template.stall:
            return
        progress = self._buffer.control[PROGRESS]
        has_progressed = progress != self._progress
        self._progress = progress
        memory = processes.memory_of(self.worker.pid, memory_limit) if memory_limit else 0
        interval = min(SAMPLE_INTERVAL, template.stall / 4) if template.stall else SAMPLE_INTERVAL
        self._timer = self.worker.loop.later(interval, self._sample_usage)
        self.worker.post(UsageSampled(self.slot, memory, has_progressed))

    def _on_report(self, data: bytes) -> None:
        report = _decode_report(data)
        if isinstance(report, Stopped):
            self._on_stopped(report)
        elif isinstance(report, Ready):
            self._is_ready = True
            if self._is_cut_short:  # Its first task was reported as "starting".
                self._report(0, None, "running")
        elif isinstance(report, Stuck):
            stored = parse_value(report.failure)
            assert isinstance(stored, StoredValue)
            self._rank_failure = msgspec.msgpack.decode(read_stored(self.worker.run, stored), type=Failure)
            self.worker.end()
        elif isinstance(report, NoteSent):
            if self._order:
                self.worker.post(TaskNoted(self.slot, report.id, report.note))
        elif self._order:
            self.worker.post(OutputWritten(self.slot, report.id, report.stream, report.data))

    def _on_stopped(self, stopped: Stopped) -> None:
        self.has_finished_a_batch = True
        self.worker.output.drain()
        self._report(stopped.count, stopped.failure, "over", stopped.usage)
        if stopped.failure and stopped.failure.cause == "lost" and not stopped.failure.lost_value:
            self.worker.post(ResultStoreFailed(stopped.failure.detail))

    def _report(
        self,
        ended: int,
        failure: Failure | None,
        then: Literal["running", "starting", "over"],
        usage: Usage | None = None,
    ) -> None:
        """Post what is new, now that so many of the batch's tasks have ended. `failure` and `usage` are the last's."""
        first = self._reported
        start = self._buffer.times[first]
        end_times = self._buffer.times[first + 1 : ended + 1].tolist()
        if not start:  # The worker has not taken up the batch.
            start = end_times[0] if end_times else time()
        succeeded = ended - 1 if failure else ended
        event = BatchProgressed(self.slot, start, end_times, self._buffer.results(first, succeeded), failure, then)
        if usage and end_times:
            event.usage = [None] * len(end_times)
            event.usage[-1] = usage
        self._reported = ended
        self._is_cut_short = then != "over"
        if then == "over":
            self._order = None
            if self.worker.tasks_left is not None:
                self.worker.tasks_left += self._sent - ended
            if self._timer:
                self._timer.cancel()
            self.worker.on_change(self)
        self.worker.post(event)
