"""The executor of commands. It runs in the launcher's process, and hands each batch to one of a pool of spawners."""

import os
import signal
from collections.abc import Callable
from functools import partial
from time import time

import msgspec

from covey.core.events import (
    BatchProgressed,
    Event,
    KillTask,
    OutputWritten,
    ResourceLease,
    SendSignal,
    StartBatch,
    TaskNoted,
    UsageSampled,
)
from covey.executors.environment import NodeEnvironment
from covey.executors.function.protocol import Fork
from covey.executors.function.warm_parent_handle import WarmParent
from covey.executors.interface import RunningTask
from covey.model.task_spec import CommandWithFiles, Failure
from covey.system import processes
from covey.system.channel import Channel
from covey.system.launch_spec import LaunchSpec
from covey.system.loop import Loop

_USUAL_SPAWNERS = 16  # There are more only if each of these is full.
_SLOTS_PER_SPAWNER = min(200, os.sysconf("SC_OPEN_MAX") // 5 - 3)  # A slot takes four descriptors.
_decode_report = msgspec.msgpack.Decoder(BatchProgressed | OutputWritten | UsageSampled | TaskNoted).decode


class CommandExecutor:
    """The `Executor` of commands. Each slot has a spawner to itself until there is one for each CPU."""

    def __init__(self, loop: Loop, node: NodeEnvironment, post: Callable[[Event], None]) -> None:
        self._loop = loop
        self._node = node
        self._post = post
        self._wanted_spawners = min(_USUAL_SPAWNERS, len(os.sched_getaffinity(0)))
        self._spawners: list[_SpawnerHandle] = []
        self._alike: dict[object, list[_SpawnerHandle]] = {}  # By the limits and umask that they have taken on.
        argv = [os.fsencode(word) for word in processes.python_command("covey.executors.command.spawner")]
        self._parent = WarmParent(loop, LaunchSpec(argv, dict(os.environb)), [], keeps_stderr=True)

    def start(self, order: StartBatch) -> None:
        software = order.software
        kind = (software.limits, software.umask) if software else ((), None)
        self._choose_spawner(self._alike.setdefault(kind, []), order).start(order)

    def kill(self, order: KillTask) -> None:
        self._forward(order)

    def send_signal(self, order: SendSignal) -> None:
        self._forward(order)

    def running(self) -> list[RunningTask]:
        return [task for spawner in self._spawners for task in spawner.running()]

    def close(self) -> list[int]:
        for spawner in self._spawners:
            spawner.channel.close()
        self._parent.close()
        return []

    def _choose_spawner(self, alike: "list[_SpawnerHandle]", order: StartBatch) -> "_SpawnerHandle":
        """Return the least busy spawner, or a new one. Among equals, one that is on this core need not move."""
        core = order.lease.cores[0]
        best = min(alike, key=lambda spawner: (len(spawner.slots), spawner.core != core), default=None)
        most_slots = 1 if len(alike) < self._wanted_spawners else _SLOTS_PER_SPAWNER
        if best is None or len(best.slots) >= most_slots:
            has_files = isinstance(order.blocks[0].template.work, CommandWithFiles)
            modules = ["covey.executors.command.staging_process"] if has_files else []
            on_exit = partial(self._forget, alike)
            best = _SpawnerHandle(self._loop, self._parent, modules, self._node, self._post, on_exit)
            self._spawners.append(best)
            alike.append(best)
        return best

    def _forget(self, alike: "list[_SpawnerHandle]", spawner: "_SpawnerHandle") -> None:
        self._spawners.remove(spawner)
        alike.remove(spawner)

    def _forward(self, order: KillTask | SendSignal) -> None:
        for spawner in self._spawners:
            if order.slot in spawner.slots:
                spawner.channel.send(order)


class _SpawnerHandle:
    """Has one spawner forked, and passes on what it reports. Its parent loads the `modules` first, once for all."""

    def __init__(
        self,
        loop: Loop,
        parent: WarmParent,
        modules: list[str],
        node: NodeEnvironment,
        post: Callable[[Event], None],
        on_exit: Callable[["_SpawnerHandle"], None],
    ) -> None:
        self._loop = loop
        self._post = post
        self._tell_exit = on_exit
        self.slots: dict[int, ResourceLease] = {}
        self._running: dict[int, tuple[int, int, int]] = {}  # By slot, as in `BatchProgressed`.
        self.core: int | None = None  # The first core of its latest batch.
        its_stdin, orders = os.pipe()
        reports, its_stdout = os.pipe()
        self._its_ends = its_stdin, its_stdout
        stdin_path, stdout_path = (f"/proc/{os.getpid()}/fd/{fd}" for fd in self._its_ends)
        parent.fork(Fork([stdin_path, *modules], stdout_path), self._on_forked)
        self.channel = Channel(loop, reports, orders, self._on_report, lambda: None)
        self.channel.send(node)

    def start(self, order: StartBatch) -> None:
        self.core = order.lease.cores[0]
        self.slots[order.slot] = order.lease
        self.channel.send(order)

    def running(self) -> list[RunningTask]:
        return [RunningTask(id, epoch, self.slots[slot], pid) for slot, (id, epoch, pid) in self._running.items()]

    def _on_forked(self, pid: int | None) -> None:
        for fd in self._its_ends:
            os.close(fd)
        if not pid:
            self.channel.close()
            self._tell_exit(self)
            self._report_lost(1)
            return
        self._pid = pid
        if os.path.exists(f"/proc/{pid}"):
            self._loop.children[pid] = self._on_exit
        else:  # Something has killed it, and it was reaped as a stranger.
            self._on_exit(-signal.SIGKILL)

    def _on_report(self, data: bytes) -> None:
        event = _decode_report(data)
        if isinstance(event, BatchProgressed):
            if event.running:
                self._running[event.slot] = event.running
            else:
                del self.slots[event.slot]
                self._running.pop(event.slot, None)
        self._post(event)

    def _on_exit(self, status: int) -> None:
        self.channel.receive_all()
        self._tell_exit(self)
        # Its commands are orphans now, and must be gone before their cores are given to others.
        marker = b"COVEY_SPAWNER=%d" % self._pid
        processes.Termination(self._loop, self._pid, marker, lambda: self._report_lost(status))

    def _report_lost(self, status: int) -> None:
        failure = Failure("lost", f"the process that ran it {processes.describe_exit(status)}")
        for slot in self.slots:
            # Only the loss of a running task is counted, and one that kills its spawner must not be tried for ever.
            self._post(BatchProgressed(slot, time(), [], None, None, "running"))
            self._post(BatchProgressed(slot, time(), [time()], None, failure, "over"))
