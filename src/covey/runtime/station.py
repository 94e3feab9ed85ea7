"""A launcher with its journal and its executors, in a process of its own or in the root's."""

import os
import signal
from collections.abc import Callable
from functools import cached_property
from time import monotonic
from typing import TYPE_CHECKING

from covey.core.events import Interrupted, Kill, Recall, Recalled, Seek, SendUp, Start, Write
from covey.core.launcher import Launcher
from covey.model.messages import Aborted, Packet
from covey.model.nodes import Capacity, Node, Plan
from covey.model.records import Settings
from covey.model.tasks import Function
from covey.runtime.driver import Seat
from covey.runtime.scribe import Scribe
from covey.store.rundir import RunDir
from covey.system import processes
from covey.system.loop import Loop

if TYPE_CHECKING:
    from covey.executors.commands import Commands
    from covey.executors.functions import Functions


class Station:
    def __init__(
        self,
        loop: Loop,
        run: RunDir,
        seat: Seat,
        plan: Plan,
        parent: str,
        epoch: int,
        settings: Settings,
        send: Callable[[Packet], object],
        seek: Callable[[Seek], object],
    ) -> None:
        assert plan.hardware
        self._loop, self._run, self._seat, self._send = loop, run, seat, send
        self._name, self._hardware = plan.name, plan.hardware
        self._last = Packet(plan.name, epoch, 0, 0, [])
        self.scribe = Scribe(run, plan.name, epoch, self._on_failure)
        node = Node(plan.name, "launcher", os.uname().nodename, os.getpid(), parent, "up", plan.hardware.capacity)
        seat.machine = Launcher(node, epoch, settings, monotonic())
        seat.performers = {
            Write: self.scribe.write,
            SendUp: self._send_up,
            Start: self._start,
            Kill: self._kill,
            Recall: self._recall,
            Seek: seek,
        }
        self._executors: list[Commands | Functions] = []
        self._show_life(plan.hardware.capacity)

    def _show_life(self, capacity: Capacity | None = None) -> None:
        """So that readers know for how long this node was there, however it ends."""
        self.scribe.stamp(capacity)
        self._loop.later(60, self._show_life)

    # Each executor is loaded on first use, which shortens the start of a run that needs only the other.

    @cached_property
    def _functions(self) -> "Functions":
        from covey.executors.functions import Functions

        self._executors.append(pool := Functions(self._loop, self._run, self._name, self._hardware, self._seat.post))
        return pool

    @cached_property
    def _commands(self) -> "Commands":
        from covey.executors.commands import Commands

        self._executors.append(pool := Commands(self._loop, self._run, self._name, self._hardware, self._seat.post))
        return pool

    def _start(self, order: Start) -> None:
        if not self.scribe.failure:
            (self._functions if type(order.blocks[0].template.work) is Function else self._commands).start(order)

    def _kill(self, order: Kill) -> None:
        for executor in self._executors:
            executor.kill(order)

    def _recall(self, order: Recall) -> None:
        from covey.store.archive import recall

        self.scribe.flush()
        self._seat.post(Recalled(order.audit, recall(self._run, self._name, order.claims)))

    def _send_up(self, action: SendUp) -> None:
        if self.scribe.flush():
            self._last = action.packet
            self._send(action.packet)

    def _on_failure(self, reason: str) -> None:
        """Nothing more can be reported. The last packet says why, and the parent has a while to stop the run."""
        last = self._last
        self._send(Packet(last.node, last.epoch, last.session, last.sequence + 1, [Aborted(reason)]))
        self._loop.later(5, lambda: self._seat.post(Interrupted(reason)))

    def close(self, sync: bool) -> None:
        """End every task. Idle workers may exit by themselves, so that they flush their files."""
        self.scribe.stamp()
        self.scribe.flush()
        idle = [pid for executor in self._executors for pid in executor.close()]
        spared = set(processes.with_descendants(idle))
        busy = [pid for pid in processes.with_descendants(processes.children_of(os.getpid())) if pid not in spared]
        for pid in busy:
            processes.send_signal(pid, signal.SIGTERM)
        if sync:
            self.scribe.sync()
        processes.wait_until(lambda: not any(map(processes.is_running, (*idle, *busy))), processes.GRACE)
        processes.kill_descendants()
