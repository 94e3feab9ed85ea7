"""A process that runs commands for a launcher.

Starting a program blocks its parent until the program is loaded. Spawners keep that wait, which is long on a busy
file system, out of the launcher, and several of them start programs side by side. Each can run many slots at once.
"""

import errno
import os
import select
import signal
from time import time
from typing import TYPE_CHECKING, Any

import msgspec

from covey.core.events import BatchProgressed, KillTask, OutputWritten, SendSignal, StartBatch, UsageSampled
from covey.executors.environment import Env, NodeEnvironment, cpus_of, overlay, task_environment
from covey.executors.function.protocol import LINGER, SAMPLE, TAIL
from covey.model.commands import SHELL, fill, values_of, words_of
from covey.model.journal_records import COMMAND, CommandValue, Usage
from covey.model.task_spec import Block, Cause, Command, Failure, Template
from covey.system import processes
from covey.system.channel import Channel, encode, read_available, send_blocking
from covey.system.loop import Loop
from covey.system.usage import ChildMeter

if TYPE_CHECKING:
    from covey.executors.command.slurm_script import SlurmScriptLauncher
    from covey.executors.command.staging_process import StagingProcess

_INLINE = 16 << 10  # of output, that travels with a result


class Spawner:
    """Reads orders on descriptor 0, and reports on descriptor 1."""

    def __init__(self) -> None:
        self.loop = Loop()
        self.meter = ChildMeter()
        self.null = os.open(os.devnull, os.O_RDONLY)
        self.batches: dict[int, _Batch] = {}
        self.where: NodeEnvironment
        self.standing: _Batch | None = None  # in whose directory and on whose CPUs this process is
        self._cpus: tuple[int, ...] = ()
        self._decode = msgspec.msgpack.Decoder(NodeEnvironment | StartBatch | KillTask | SendSignal).decode
        self.orders = Channel(self.loop, 0, 0, self._on_order, lambda: None)

    def _on_order(self, data: bytes) -> None:
        order = self._decode(data)
        if isinstance(order, StartBatch):
            batch = self.batches[order.slot] = _Batch(self, order)
            batch.advance()
        elif isinstance(order, NodeEnvironment):
            self.where = order
        elif order.slot in self.batches:
            batch = self.batches[order.slot]
            batch.kill() if isinstance(order, KillTask) else batch.warn(order.signal)

    def pin(self, cpus: tuple[int, ...]) -> None:
        """A new process inherits its CPUs, and posix_spawn has no other way to set them."""
        if cpus != self._cpus:
            os.sched_setaffinity(0, cpus)
            self._cpus = cpus


class _Batch:
    """The commands of one slot, run one after the other."""

    def __init__(self, spawner: Spawner, order: StartBatch) -> None:
        self._spawner, self._order = spawner, order
        where, template = spawner.where, order.blocks[0].template
        own = {b"COVEY_NODE": where.node.encode(), b"COVEY_SPAWNER": b"%d" % os.getpid()}
        self._env = overlay(task_environment(order, where, own), template.env)
        self._cpus = cpus_of(where.hardware, order.booking)
        self._tasks = ((block, offset) for block in order.blocks for offset in range(block.count))
        self._programs: dict[tuple[bytes, bytes | None], bytes] = {}
        self._start = time()
        self._ends: list[float] = []
        self._values: list[bytes] = []
        self._usage: list[Usage | None] = []
        self._pid = self._id = 0
        self._killed = False
        self._attendant: StagingProcess | None = None
        self._starter: SlurmScriptLauncher | None = None
        self._timer = spawner.loop.later(LINGER, self._linger)
        self._pipes = [os.pipe(), os.pipe()]
        self._fds = processes.descriptors(spawner.null, self._pipes[0][1], self._pipes[1][1])
        self._template: Template | None = None
        self._unread = select.poll()
        for stream, (fd, _) in enumerate(self._pipes, 1):
            self._unread.register(fd, select.POLLIN)
            os.set_blocking(fd, False)
            spawner.loop.on_readable(fd, lambda stream=stream: self._read(stream))  # type: ignore[misc]

    def advance(self) -> None:
        task = next(self._tasks, None)
        if task is None:
            self._finish(None)
            return
        self._block, offset = task
        self._id = self._block.first + offset
        self._streams, self._printed = [b"", b""], 0
        self._hash = _new_hash() if self._block.template.origin else None
        self._usage.append(None)
        try:
            self._pid = self._spawn(self._block, values_of(self._block, offset))
        except OSError as error:
            what = "enter" if error.filename == self._cwd else "run"
            detail = f"cannot {what} {os.fsdecode(error.filename or '')!r}: {error.strerror}"
            self._ends.append(time())
            self._finish(Failure("exit", detail, 127 if error.errno == errno.ENOENT else 126))
        else:
            self._spawner.loop.children[self._pid] = self._on_exit

    def _spawn(self, block: Block, values: list[bytes]) -> int:
        spawner, template, command = self._spawner, block.template, block.template.work
        assert isinstance(command, Command)
        env = self._env
        if template is not self._template or command.cwd:
            self._template, self._cwd = template, self._order.context.cwd
            if template.cwd or command.cwd:
                path = os.path.join(self._cwd, template.cwd or b"", fill(command.cwd, values))
                self._cwd = path.rstrip(b"/") or b"/"
            spawner.standing = None
            env[b"PWD"], env[b"COVEY_LEVEL"] = self._cwd, b"%d" % template.level
        if spawner.standing is not self:
            os.chdir(self._cwd)
            spawner.pin(self._cpus)
            spawner.standing = self
        words = words_of(command, values)
        if command.job:
            if not self._starter or self._starter.data != command.job:
                from covey.executors.command.slurm_script import SlurmScriptLauncher

                self._starter = SlurmScriptLauncher(command.job, self._order, spawner.where, env)
            self._attendant = None
            return self._starter.start(words, block, self._id, values)
        self._starter = None
        if command.exports:
            env = env | {name: fill(pattern, values) for name, pattern in command.exports}
        env[b"COVEY_TASK_ID"], env[b"COVEY_ATTEMPT"] = b"%d" % self._id, b"%d" % block.attempt
        if template.origin:
            env[b"COVEY_TASK_ID"], env[b"COVEY_COPY"] = b"%d" % template.origin.id, b"%d" % self._id
        if template.needs.ranks and not template.needs.spread:
            from covey.executors.mpi.launch import launch_ranks

            self._find(words[0], env)
            team = spawner.where.team_of(self._order)
            words, env = launch_ranks(words, env, template, team, spawner.where.allocation, pin=True)
        self._attendant = None
        if command.setting:
            from covey.executors.command.staging_process import StagingProcess

            env = env | {b"COVEY_SITE": spawner.where.hardware.capacity.site.encode()}
            self._attendant = StagingProcess(command.setting, values[-1], words, env, [fd for _, fd, _ in self._fds])
            return self._attendant.pid
        program = self._find(words[0], env)
        try:
            return processes.spawn(program, words, env, self._fds)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            return processes.spawn(SHELL, [SHELL, program, *words[1:]], env, self._fds)  # a script with no #! line

    def _find(self, name: bytes, env: Env) -> bytes:
        """Search the task's PATH. posix_spawnp would search the spawner's."""
        if b"/" in name:
            return name
        key = name, env.get(b"PATH")
        if key not in self._programs:
            paths = (os.path.join(folder, name) for folder in (key[1] or os.defpath.encode()).split(b":"))
            found = next((path for path in paths if os.access(path, os.X_OK) and os.path.isfile(path)), None)
            if found is None:
                raise FileNotFoundError(errno.ENOENT, f"not found on the PATH{_way_out(name)}", name)
            self._programs[key] = found
        return self._programs[key]

    def _read(self, stream: int, most: int = 1 << 16) -> None:
        if data := read_available(self._pipes[stream - 1][0], most):
            self._printed += len(data)
            if self._hash and stream == 1:
                self._hash.update(data)
            self._streams[stream - 1] = (self._streams[stream - 1] + data[-_INLINE:])[-_INLINE:]
            send_blocking(1, OutputWritten(self._order.slot, self._id, stream, data))

    def _on_exit(self, status: int) -> None:
        self._usage[-1] = self._spawner.meter.read(self._spawner.loop.reaped)
        if self._killed:
            return
        processes.send_signal(-self._pid, signal.SIGKILL)  # what it left running in the background
        failure = self._conclude(status)
        if failure:
            self._finish(failure)
            return
        self._values.append(self._value() if self._block.template.collect else b"")
        self.advance()

    def _value(self) -> bytes:
        streams = (self._streams[0], self._streams[1]) if self._printed <= _INLINE else None
        digest = self._hash.digest() if self._hash else b""
        return COMMAND + encode(CommandValue(self._id, self._block.epoch, self._spawner.where.node, streams, digest))

    def _conclude(self, status: int) -> Failure | None:
        self._ends.append(time())
        if self._unread.poll(0):
            self._read(1, 1 << 20)
            self._read(2, 1 << 20)
        if status:
            if self._attendant and (failure := self._attendant.failure(self._streams[1][-TAIL:])):
                return failure
            cause: Cause = "exit" if status > 0 else "crash"
            stderr = self._starter.last_words(self._cwd) if self._starter else self._streams[1][-TAIL:]
            return Failure(cause, processes.describe_exit(status), status, stderr=stderr)
        return None

    def _linger(self) -> None:
        self._tasks.close()
        send_blocking(
            1,
            BatchProgressed(self._order.slot, self._start, self._ends, self._values, None, "running", self._usage[:-1]),
        )
        self._start = self._ends[-1] if self._ends else self._start
        self._ends, self._values, self._usage = [], [], [None]
        if self._block.template.needs.memory and not self._starter:  # By default, Slurm only books memory too.
            self._sample()

    def _sample(self) -> None:
        needs = self._block.template.needs
        memory = processes.memory_of(self._pid, needs.memory * (needs.ranks or 1))
        send_blocking(1, UsageSampled(self._order.slot, memory, False))
        self._timer = self._spawner.loop.later(SAMPLE, self._sample)

    def warn(self, number: int) -> None:
        if self._pid in self._spawner.loop.children:
            processes.send_signal(self._pid if number > 0 else -self._pid, abs(number))

    def kill(self) -> None:
        self._killed = True
        if self._starter:
            self._starter.note_cancellation(self._cwd, self._block.template.timeout)
        marker = (b"COVEY_COPY=%d" if self._block.template.origin else b"COVEY_TASK_ID=%d") % self._id
        grace = self._starter.grace if self._starter else processes.GRACE
        processes.Termination(self._spawner.loop, self._pid, marker, self._on_killed, grace)

    def _on_killed(self) -> None:
        self._finish(self._conclude(-signal.SIGKILL))

    def _finish(self, failure: Failure | None) -> None:
        send_blocking(
            1, BatchProgressed(self._order.slot, self._start, self._ends, self._values, failure, "over", self._usage)
        )
        self._timer.cancel()
        del self._spawner.batches[self._order.slot]
        for source, sink in self._pipes:
            self._spawner.loop.forget(source)
            os.close(source)
            os.close(sink)


def _new_hash() -> Any:
    from hashlib import sha256

    return sha256()


def _way_out(name: bytes) -> str:
    if os.path.isfile(name):
        return "; put ./ before a program that is in the current directory"
    return "; give each word separately, or the whole as a shell line" if b" " in name else ""


def main() -> None:
    processes.adopt_orphans()
    spawner = Spawner()
    try:
        while not spawner.orders.closed:
            spawner.loop.turn(3600)
    except BrokenPipeError:
        pass
    os._exit(0)  # Whatever still runs passes to the launcher or its guardian, and they end it.
