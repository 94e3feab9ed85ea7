"""A launcher with its journal and its executors, in a process of its own or in the root's."""

import os
import signal
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec.structs import replace

from covey.core.events import (
    AnswerDataspaceCall,
    AttemptsRead,
    BatchProgressed,
    Event,
    FindParent,
    Interrupted,
    KillTask,
    ReadAttempts,
    SendSignal,
    SendUp,
    StartBatch,
    StepLimitReached,
    Write,
)
from covey.core.launcher.machine import Launcher
from covey.executors.environment import NodeEnvironment
from covey.model.errors import RunError
from covey.model.nodes import Capacity, Node
from covey.model.pilots import margin
from covey.model.task_spec import Function
from covey.model.tree_messages import Aborted, Packet
from covey.runtime.journal_writer import NodeJournal
from covey.runtime.machine_driver import HostedMachine, now
from covey.runtime.node_config import NodeConfig
from covey.runtime.process_setup import steering_of
from covey.store.run_directory import RunDir
from covey.system import processes
from covey.system.loop import Loop

if TYPE_CHECKING:
    from covey.executors.command.pool import CommandExecutor
    from covey.executors.dataspace_server import DataspaceServer
    from covey.executors.function.pool import FunctionExecutor


class LauncherRuntime:
    def __init__(
        self,
        loop: Loop,
        run: RunDir,
        seat: HostedMachine,
        own: NodeConfig,
        epoch: int,
        send: Callable[[Packet], object],
        seek: Callable[[FindParent], object],
    ) -> None:
        self._loop, self._run, self._seat, self._send, self._own = loop, run, seat, send, own
        plan, place = own.settings.plan, _find_place(run, own)
        self._name, self._place = plan.name, place
        self._post = self._post_warily if own.allocation else seat.post
        if own.scratch:
            os.makedirs(run / f"values/{plan.name}", exist_ok=True)
        self._last = Packet(plan.name, epoch, 0, 0, [])
        self.scribe = NodeJournal(run, plan.name, epoch, self._on_failure)
        ends = own.allocation.ends if own.allocation else None
        ends = ends and ends - margin(max(0.0, ends - own.began))
        node = Node(plan.name, "launcher", place.host, os.getpid(), own.parent, "up", place.hardware.capacity, ends)
        if own.allocation:
            from covey.system.speed import measure_speed

            node = replace(node, speed=measure_speed())
        seat.machine = Launcher(node, epoch, own.settings, now(), place.hardware, steering_of(node, own.settings))
        seat.performers = {
            Write: self.scribe.write,
            SendUp: self._send_up,
            StartBatch: self._start,
            KillTask: self._kill,
            SendSignal: self._kill,
            ReadAttempts: self._recall,
            AnswerDataspaceCall: lambda action: self._hatch.respond(action),
            FindParent: seek,
        }
        self._executors: list[CommandExecutor | FunctionExecutor] = []
        self._show_life(place.hardware.capacity)

    def _show_life(self, capacity: Capacity | None = None) -> None:
        """So that readers know for how long this node was there, however it ends."""
        self.scribe.stamp(capacity)
        self._loop.later(60, self._show_life)

    # Each executor is loaded on first use, which shortens the start of a run that needs only the other.

    @cached_property
    def _functions(self) -> "FunctionExecutor":
        from covey.executors.function.pool import FunctionExecutor

        self._executors.append(pool := FunctionExecutor(self._loop, self._run, self._place, self._post))
        return pool

    @cached_property
    def _commands(self) -> "CommandExecutor":
        from covey.executors.command.pool import CommandExecutor

        self._executors.append(pool := CommandExecutor(self._loop, self._place, self._post))
        return pool

    @cached_property
    def _hatch(self) -> "DataspaceServer":
        from covey.executors.dataspace_server import DataspaceServer

        return DataspaceServer(self._loop, self._name, self._seat.post)

    def _post_warily(self, event: Event) -> None:
        """What looks like a task's failure may be the end of the allocation."""
        if isinstance(event, BatchProgressed) and event.failure:
            from covey.executors.mpi.diagnose import explain_failure, is_step_limit

            failure = event.failure
            if reason := explain_failure(failure.stderr):
                event = replace(event, failure=(failure := replace(failure, detail=f"{failure.detail}: {reason}")))
            if is_step_limit(failure.stderr):
                self._seat.post(StepLimitReached())
                event = replace(event, failure=replace(failure, cause="lost"))
            elif failure.returncode in (-signal.SIGTERM, 128 + signal.SIGTERM):
                # A batch system signals all processes at once, and this one's own signal may be a moment behind.
                self._loop.later(1, lambda: self._seat.post(event))
                return
        self._seat.post(event)

    def _start(self, order: StartBatch) -> None:
        if self._own.scratch and not os.path.isdir(order.context.cwd):
            order = replace(order, context=replace(order.context, cwd=os.fsencode(self._run / "work")))
        if order.blocks[0].template.origin:
            order = self._hatch.introduce(order, self._place.hardware.capacity.cores)
        if order.blocks[0].template.job:
            self.scribe.flush()  # `squeue` reads the journal.
        if not self.scribe.failure:
            (self._functions if isinstance(order.blocks[0].template.work, Function) else self._commands).start(order)

    def _kill(self, order: KillTask | SendSignal) -> None:
        for executor in self._executors:
            executor.kill(order)

    def _recall(self, order: ReadAttempts) -> None:
        from covey.store.run_reader import recall

        self.scribe.flush()
        self._seat.post(AttemptsRead(order.audit, recall(self._run, self._name, order.claims)))

    def _send_up(self, action: SendUp) -> None:
        if self.scribe.flush():
            self._last = packet = action.packet
            if self._own.scratch and not self._copy_home():
                packet = replace(packet, messages=[])  # The parent sees a gap, and audits this node.
            self._send(packet)

    def _copy_home(self) -> bool:
        try:
            self._run.copy_home(self._name)  # type: ignore[attr-defined]
        except RunError:
            return False
        return True

    def _on_failure(self, reason: str) -> None:
        """Nothing more can be reported. The last packet says why, and the parent has a while to stop the run."""
        last = self._last
        self._send(Packet(last.node, last.epoch, last.session, last.sequence + 1, [Aborted(reason)]))
        self._loop.later(5, lambda: self._seat.post(Interrupted(reason)))

    def close(self) -> None:
        """End every task. Idle workers may exit by themselves, so that they flush their files."""
        self.scribe.stamp()
        self.scribe.flush()
        idle = [pid for executor in self._executors for pid in executor.close()]
        spared = set(processes.with_descendants(idle))
        busy = [pid for pid in processes.with_descendants(processes.children_of(os.getpid())) if pid not in spared]
        for pid in busy:
            processes.send_signal(pid, signal.SIGTERM)
        if not self._own.temporary:
            self.scribe.sync()
        processes.wait_until(lambda: not any(map(processes.is_running, (*idle, *busy))), processes.GRACE)
        processes.kill_descendants()


def _find_place(run: RunDir, own: NodeConfig) -> NodeEnvironment:
    plan, allocation = own.settings.plan, own.allocation
    assert plan.hardware
    place = NodeEnvironment(
        os.fsencode(run.path), plan.name, plan.host or os.uname().nodename, plan.hardware, allocation
    )
    if not allocation:
        return place
    from covey.sites.local import find_hardware
    from covey.sites.variables import task_changes

    host = next((host for host in allocation.hosts if host.name == plan.host), None)
    hardware = find_hardware(host, allocation.reserve, own.site) if host else plan.hardware
    changes = task_changes(dict(os.environb), own.reference or {})
    return replace(place, hardware=hardware, changes=changes, shared=not own.scratch)
