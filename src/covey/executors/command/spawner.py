"""A spawner, which is a process that runs batches of commands for a launcher.

Starting a program blocks its parent until the program is loaded. Spawners keep that wait, which is long on a busy
file system, out of the launcher, and several of them start programs side by side. Each can run many slots at once.
"""

import os
import signal
from collections.abc import Callable
from time import time
from typing import Literal

import msgspec
from msgspec.structs import replace

from covey.core.events import BatchProgressed, KillTask, OutputWritten, SendSignal, StartBatch, TaskNoted, UsageSampled
from covey.executors.command.starter import BatchContext, CommandStarter, start_failure
from covey.executors.environment import NodeEnvironment
from covey.executors.function.forking import fork_orphan, orders_on, reopen, take_channel
from covey.executors.function.protocol import BATCH_TIMEOUT, SAMPLE_INTERVAL, STDERR_TAIL_BYTES
from covey.executors.mpi.rank_failures import FAILURE_TIMEOUT, FirstFailure
from covey.model.journal_records import Usage
from covey.model.task_notes import Note
from covey.model.task_spec import Block, CommandWithFiles, Failure, SlurmScript
from covey.model.value_refs import CommandValue, pack_value
from covey.system import processes
from covey.system.channel import Channel, send_blocking
from covey.system.loop import Loop, Timer
from covey.system.output_pipes import STDERR, STDOUT, OutputPipes
from covey.system.usage import ChildMeter

_ORDERS, _REPORTS = 0, 1  # These descriptors lead to the launcher.
_INLINE_OUTPUT = 16 << 10  # So many bytes of a command's output travel with its result.
_decode_order = msgspec.msgpack.Decoder(NodeEnvironment | StartBatch | KillTask | SendSignal).decode


class Spawner:
    """Carries out the launcher's orders, of which the first is the `NodeEnvironment`."""

    def __init__(self) -> None:
        self.loop = Loop()
        self.meter = ChildMeter()
        self.devnull = os.open(os.devnull, os.O_RDONLY)
        self.node: NodeEnvironment
        self._batches: dict[int, _Batch] = {}
        self._orders = Channel(self.loop, _ORDERS, _ORDERS, self._on_order, lambda: None)

    def serve(self) -> None:
        """Return when the launcher has gone."""
        try:
            while not self._orders.closed:
                self.loop.turn(3600)
        except BrokenPipeError:
            pass

    def forget(self, slot: int) -> None:
        del self._batches[slot]

    def _on_order(self, data: bytes) -> None:
        match order := _decode_order(data):
            case StartBatch():
                if order.software:  # All the batches of one spawner have the same limits.
                    from covey.executors.software.wrapper import adopt_limits

                    adopt_limits(order.software)
                self._batches[order.slot] = _Batch(self, order)
                self._batches[order.slot].start_next()
            case NodeEnvironment():
                self.node = order
            case KillTask() if order.slot in self._batches:
                self._batches[order.slot].kill()
            case SendSignal() if order.slot in self._batches:
                self._batches[order.slot].send_signal(order.signal)


class _Output:
    """The pipes that a batch's commands print to, with what the running one has printed."""

    def __init__(self, loop: Loop, on_data: Callable[[int, bytes], None]) -> None:
        self._on_data = on_data
        self.pipes = OutputPipes(loop, self._take)
        self.begin_task(hashed=False)

    def begin_task(self, hashed: bool, has_ranks: bool = False) -> None:
        """Forget the last task's output. The standard output of a copy is `hashed`, for a quorum to compare."""
        self.ranks = FirstFailure(STDERR_TAIL_BYTES) if has_ranks else None
        self._tails = {STDOUT: b"", STDERR: b""}
        self._size = 0
        self._hash = None
        if hashed:
            from hashlib import sha256

            self._hash = sha256()

    def stderr_tail(self) -> bytes:
        return self._tails[STDERR][-STDERR_TAIL_BYTES:]

    def as_result(self, task_id: int, epoch: int, node: str) -> bytes:
        """Return the task's result, which holds its output only if that is short."""
        streams = (self._tails[STDOUT], self._tails[STDERR]) if self._size <= _INLINE_OUTPUT else None
        digest = self._hash.digest() if self._hash else b""
        return pack_value(CommandValue(task_id, epoch, node, streams, digest, 0 if streams else self._size))

    def _take(self, stream: int, data: bytes) -> None:
        if self.ranks and stream == STDERR:
            data = self.ranks.filter(data)
        self._size += len(data)
        if self._hash and stream == STDOUT:
            self._hash.update(data)
        self._tails[stream] = (self._tails[stream] + data[-_INLINE_OUTPUT:])[-_INLINE_OUTPUT:]
        self._on_data(stream, data)


class _Batch:
    """Runs the commands of one slot, one after the other, until one fails or `BATCH_TIMEOUT` has passed."""

    def __init__(self, spawner: Spawner, order: StartBatch) -> None:
        self._spawner = spawner
        self._loop = spawner.loop
        self._slot = order.slot
        self._output = _Output(spawner.loop, self._on_output)
        streams = (spawner.devnull, *self._output.pipes.write_ends)
        self._context = BatchContext(order, spawner.node, streams)
        self._waiting = ((block, offset) for block in order.blocks for offset in range(block.count))
        self._timer = spawner.loop.later(BATCH_TIMEOUT, self._cut_short)

        # These are of the task that is running.
        self._starter = self._first_starter(order.blocks[0])
        self._task_id = 0
        self._pid = 0
        self._killed = False
        self._rank_timer: Timer | None = None  # A rank has failed, and this will end the others.

        # These are of the tasks that have ended and are not yet reported.
        self._since = time()
        self._end_times: list[float] = []
        self._results: list[bytes] = []
        self._usage: list[Usage | None] = []

    def _first_starter(self, block: Block) -> CommandStarter:
        if not block.template.needs.role:
            return _starter_for(block, self._context, self._loop)
        from covey.executors.command.service import ServiceStarter

        def note(note: Note) -> None:
            send_blocking(_REPORTS, TaskNoted(self._slot, block.first, note))

        return ServiceStarter(block, self._context, self._loop, note)  # A service has its batch to itself.

    def start_next(self) -> None:
        """Start the next command, or report the end of the batch."""
        task = next(self._waiting, None)
        if task is None:
            self._finish(None)
            return
        block, offset = task
        if block is not self._starter.block:
            self._starter = _starter_for(block, self._context, self._loop)
        self._task_id = block.first + offset
        self._output.begin_task(block.template.copy_of is not None, has_ranks=block.template.needs.ranks > 0)
        try:
            self._pid = self._starter.start(offset)
        except OSError as error:
            self._end_times.append(time())
            self._usage.append(None)
            self._finish(start_failure(error, self._starter.cwd))
            return
        self._loop.children[self._pid] = self._on_exit

    def send_signal(self, number: int) -> None:
        """Signal the running command, or with a negative number its whole process group."""
        if self._pid in self._loop.children:
            target = self._pid if number > 0 else -self._pid
            processes.send_signal(target, abs(number))

    def kill(self) -> None:
        """End the running command with all that it has started, and then the batch."""
        if self._killed:
            return
        self._killed = True
        self._starter.before_kill()
        variable = b"COVEY_COPY" if self._starter.block.template.copy_of else b"COVEY_TASK_ID"
        marker = b"%b=%d" % (variable, self._task_id)
        processes.Termination(self._loop, self._pid, marker, self._on_killed, self._starter.grace)

    def _on_output(self, stream: int, data: bytes) -> None:
        if data:
            self._starter.note_output(data)
            send_blocking(_REPORTS, OutputWritten(self._slot, self._task_id, stream, data))
        if self._output.ranks and self._output.ranks.failure and not self._rank_timer:
            self._rank_timer = self._loop.later(FAILURE_TIMEOUT, self.kill)

    def _failure(self, status: int) -> Failure:
        """Return the failure of the running task. That of its first rank to fail outranks its MPI launcher's."""
        stderr = self._output.stderr_tail()
        if self._output.ranks and (failure := self._output.ranks.failure):
            return failure if failure.stderr else replace(failure, stderr=stderr)
        return self._starter.failure(status, stderr)

    def _on_exit(self, status: int) -> None:
        self._usage.append(self._starter.usage or self._spawner.meter.read(self._loop.reaped))
        if self._killed:  # The batch ends when all the task's processes have.
            return
        processes.send_signal(-self._pid, signal.SIGKILL)  # This ends what it has left running in the background.
        self._end_times.append(time())
        self._output.pipes.drain()
        if self._starter.has_failed(status) or (self._output.ranks and self._output.ranks.failure):
            self._finish(self._failure(status))
            return
        block = self._starter.block
        if block.template.collect:
            self._results.append(self._output.as_result(self._task_id, block.epoch, self._spawner.node.node))
        else:
            self._results.append(b"")
        self.start_next()

    def _on_killed(self) -> None:
        self._end_times.append(time())
        self._output.pipes.drain()
        self._finish(self._failure(-signal.SIGKILL))

    def _cut_short(self) -> None:
        """Give back the tasks after the running one, and report those before it."""
        self._waiting.close()
        self._report(None, "running")
        if self._starter.block.template.needs.memory and self._starter.enforces_memory:
            self._sample_memory()

    def _sample_memory(self) -> None:
        needs = self._starter.block.template.needs
        memory = self._starter.memory_of(self._pid, needs.memory * (needs.ranks or 1))
        send_blocking(_REPORTS, UsageSampled(self._slot, memory, progressed=False))
        self._timer = self._loop.later(SAMPLE_INTERVAL, self._sample_memory)

    def _report(self, failure: Failure | None, then: Literal["running", "over"]) -> None:
        ended = len(self._end_times)
        # A task that is being killed has its usage before it has ended, and keeps that for the next report.
        usage, self._usage = self._usage[:ended], self._usage[ended:]
        event = BatchProgressed(self._slot, self._since, self._end_times, self._results, failure, then, usage)
        if then == "running":
            event.running = self._task_id, self._starter.block.epoch, self._pid
        send_blocking(_REPORTS, event)
        if self._end_times:
            self._since = self._end_times[-1]
        self._end_times = []
        self._results = []

    def _finish(self, failure: Failure | None) -> None:
        self._report(failure, "over")
        self._timer.cancel()
        if self._rank_timer:
            self._rank_timer.cancel()
        self._starter.close()
        self._output.pipes.close()
        self._spawner.forget(self._slot)


def _starter_for(block: Block, context: BatchContext, loop: Loop) -> CommandStarter:
    """Return the starter for a block's kind of command. The rarer kinds are imported only when they come."""
    match block.template.work:
        case SlurmScript():
            from covey.executors.command.slurm_script import SlurmScriptStarter

            return SlurmScriptStarter(block, context)
        case CommandWithFiles():
            from covey.executors.command.staging_process import StagingStarter

            return StagingStarter(block, context, loop)
    return CommandStarter(block, context)


def _serve_forks() -> None:
    """Be the parent of a node's spawners, so that they load nothing themselves. This returns only in a spawner."""
    channel = take_channel()
    for order in orders_on(channel):
        try:
            reopen(_ORDERS, order.arguments[0], os.O_RDONLY)
            reopen(_REPORTS, order.stdout, os.O_WRONLY)
        except OSError:  # The launcher has gone.
            break
        for module in order.arguments[1:]:
            __import__(module)
        if fork_orphan(channel):
            return
        reopen(_ORDERS, os.devnull, os.O_RDONLY)
        reopen(_REPORTS, os.devnull, os.O_WRONLY)
    os._exit(0)


def main() -> None:
    processes.adopt_orphans(False)  # This loads what the spawners need for it.
    _serve_forks()
    processes.adopt_orphans()
    Spawner().serve()
    os._exit(0)  # Whatever still runs passes to the launcher or its guardian, and they end it.
