"""The command executor: the launcher's side of its spawners."""

import os
from collections.abc import Callable
from time import time

import msgspec

from covey.core.events import BatchProgressed, Event, KillTask, OutputWritten, SendSignal, StartBatch, UsageSampled
from covey.executors.environment import NodeEnvironment
from covey.model.task_spec import Failure
from covey.system import processes
from covey.system.channel import Channel
from covey.system.loop import Loop

_SPAWNERS = 16  # more than this only to keep each within _SLOTS
_SLOTS = min(200, os.sysconf("SC_OPEN_MAX") // 5 - 3)  # of four descriptors each
_decode = msgspec.msgpack.Decoder(BatchProgressed | OutputWritten | UsageSampled).decode


class CommandExecutor:
    def __init__(self, loop: Loop, place: NodeEnvironment, post: Callable[[Event], None]) -> None:
        self._loop, self._where, self._post = loop, place, post
        self._most = min(_SPAWNERS, len(os.sched_getaffinity(0)))
        self._spawners: list[_Spawner] = []

    def start(self, order: StartBatch) -> None:
        core = order.booking.cores[0]
        # One that is already on the right CPU need not move.
        spawner = min(self._spawners, key=lambda each: (len(each.slots), each.core != core), default=None)
        if spawner is None or len(spawner.slots) >= (1 if len(self._spawners) < self._most else _SLOTS):
            spawner = _Spawner(self._loop, self._post, self._spawners.remove)
            spawner.channel.send(self._where)
            self._spawners.append(spawner)
        spawner.core = core
        spawner.slots.add(order.slot)
        spawner.channel.send(order)

    def kill(self, order: KillTask | SendSignal) -> None:
        for spawner in self._spawners:
            if order.slot in spawner.slots:
                spawner.channel.send(order)

    def send_signal(self, order: SendSignal) -> None:
        self.kill(order)

    def close(self) -> list[int]:
        for spawner in self._spawners:
            spawner.channel.close()
        return []


class _Spawner:
    def __init__(self, loop: Loop, post: Callable[[Event], None], on_end: Callable[["_Spawner"], None]) -> None:
        self._loop, self._post, self._on_end = loop, post, on_end
        self.slots: set[int] = set()
        self.core = -1
        orders, reports = os.pipe(), os.pipe()
        words = processes.python_command("covey.executors.command.spawner")
        self._pid = processes.spawn(words[0], words, os.environb, processes.descriptors(orders[0], reports[1]))
        loop.children[self._pid] = self._on_exit
        os.close(orders[0])
        os.close(reports[1])
        self.channel = Channel(loop, reports[0], orders[1], self._on_report, lambda: None)

    def _on_report(self, data: bytes) -> None:
        event = _decode(data)
        if isinstance(event, BatchProgressed) and event.then == "over":
            self.slots.remove(event.slot)
        self._post(event)

    def _on_exit(self, status: int) -> None:
        while self.channel.receive():
            pass
        self._on_end(self)
        # Its commands are orphans now, and must be gone before their cores are given to others.
        marker = b"COVEY_SPAWNER=%d" % self._pid
        processes.Termination(self._loop, self._pid, marker, lambda: self._abandon(status))

    def _abandon(self, status: int) -> None:
        failure = Failure("lost", f"the process that ran it {processes.describe_exit(status)}")
        for slot in self.slots:
            # Only the loss of a running task is counted, and one that kills its spawner must not be tried for ever.
            self._post(BatchProgressed(slot, time(), [], None, None, "running"))
            self._post(BatchProgressed(slot, time(), [time()], None, failure, "over"))
