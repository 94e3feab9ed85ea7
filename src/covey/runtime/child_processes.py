"""The processes of a manager's children: starting them, adopting them, and noticing when they end."""

import os
import signal
from collections.abc import Callable, Mapping, Sequence

from covey.core.events import ChildExited, Event, SpawnChild
from covey.model.nodes import ROOT
from covey.runtime.node_config import NodeConfig, remote_command
from covey.store.run_directory import RunDir
from covey.system import processes
from covey.system.channel import encode, frame
from covey.system.loop import Loop
from covey.system.processes import Identity

_PAUSE = 2.0  # seconds before a host that could not be reached is tried again


def start_node(assignment: NodeConfig) -> int:
    words = [*processes.python_command("covey.runtime.node.main", "-u"), assignment.settings.plan.name]
    return _start(words, os.environb, encode(assignment))


def start_agents(assignment: NodeConfig, hosts: Sequence[str], fresh: bool) -> list[int]:
    """One on each host, for the nodes that the plan puts there. Unless `fresh`, it takes over those that are alive."""
    from covey.sites.batch_system import fans_out, launch

    assert assignment.allocation
    source = "-" if fans_out(assignment.allocation) else assignment.save()
    words = remote_command("covey.runtime.pilots.host_agent", source, "fresh" if fresh else "adopt")
    data = frame(assignment) if source == "-" else b""
    return [
        _start(command, {os.fsencode(name): os.fsencode(value) for name, value in env.items()}, data)
        for command, env in launch(assignment.allocation, hosts, words)
    ]


def start_tree(top: NodeConfig) -> list[int]:
    """Where one command can start a process on every host, the top of the tree starts them all with it."""
    if not top.allocation or not (hosts := {plan.host: None for plan in top.settings.plan.walk() if plan.host}):
        return []
    from covey.sites.batch_system import fans_out

    return [] if fans_out(top.allocation) else start_agents(top, list(hosts), fresh=False)


def _start(words: list[str], env: Mapping[bytes, bytes], data: bytes) -> int:
    with open(os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR, 0o600), "w+b") as file:
        file.write(data)
        file.seek(0)
        return os.posix_spawnp(words[0], words, env, file_actions=processes.descriptors(file.fileno()), setpgroup=0)


def live_process(run: RunDir, name: str) -> Identity | None:
    """The node's newest incarnation, if it is alive on this host."""
    presence = run.latest(name)[1]
    return presence.process if presence and presence.process.is_near and presence.process.is_alive else None


class ChildSupervisor:
    def __init__(self, loop: Loop, own: NodeConfig, post: Callable[[Event], None]) -> None:
        self._loop, self._own, self._post = loop, own, post
        self._plans = {plan.name: plan for plan in own.settings.plan.children}
        self._started: dict[str, int] = {}
        self._adopted: dict[str, Identity] = {}
        run = own.open_run()
        for name, plan in self._plans.items():
            if plan.host:
                from covey.sites.batch_system import fans_out

                if own.allocation and fans_out(own.allocation):
                    self._start(name, fresh=False)
            elif process := live_process(run, name):
                self._adopted[name] = process
            else:
                self._start(name, fresh=True)
        self._watch_adopted()

    def spawn(self, order: SpawnChild) -> None:
        self._adopted.pop(order.name, None)
        if (plan := self._plans[order.name]).host and (pid := self._started.get(plan.name)) in self._loop.children:
            processes.send_signal(pid or 0, signal.SIGTERM)  # It is still trying to reach that host.
        self._start(order.name, fresh=True)

    def _start(self, name: str, fresh: bool) -> None:
        """A manager that is started anew runs here, since its own host may have gone."""
        plan = self._plans[name]
        assignment, afar = self._own.for_child(plan), plan.host and (plan.hardware or not fresh)
        try:
            pid = start_agents(assignment, [plan.host], fresh)[0] if afar else start_node(assignment)
        except OSError as error:
            print(f"cannot start {name}: {error}")
            self._loop.later(1, lambda: self._post(ChildExited(name)))
            return

        def report() -> None:
            if self._started[name] == pid:
                self._post(ChildExited(name))

        self._started[name] = pid
        self._loop.children[pid] = lambda _: self._loop.later(_PAUSE, report) if afar else report()

    def _watch_adopted(self) -> None:
        for name in [name for name, process in self._adopted.items() if not process.is_alive]:
            del self._adopted[name]
            self._post(ChildExited(name))
        if self._adopted:
            self._loop.later(self._own.settings.beat / 2, self._watch_adopted)


def live_local_nodes(run: RunDir) -> list[Identity]:
    """Those on this host other than the caller, be they paused, replaced, or an earlier root's children."""
    found = [presence.process for name, presence in run.presences() if name != ROOT]
    return [process for process in found if process.is_near and process.is_alive and process.pid != os.getpid()]


def end_local_nodes(run: RunDir) -> None:
    alive = live_local_nodes(run)
    for process in alive:  # Managers come first, or they would restart their launchers.
        processes.send_signal(process.pid, signal.SIGTERM)
        processes.send_signal(process.pid, signal.SIGCONT)
    processes.wait_until(lambda: not any(process.is_alive for process in alive), 2 * processes.GRACE)
    for process in alive:
        if process.is_alive:
            processes.send_signal(process.pid, signal.SIGKILL)
    processes.kill_descendants()


def end_children(patience: float) -> None:
    """Nodes on other hosts that have been told to stop take a moment. Those that have not go with their srun or ssh."""

    def running() -> list[int]:
        return [pid for pid in processes.children_of(os.getpid()) if processes.is_running(pid)]

    processes.wait_until(lambda: not running(), patience)
    for pid in running():
        processes.send_signal(pid, signal.SIGTERM)
    processes.wait_until(lambda: not running(), 2 * processes.GRACE)
    processes.kill_descendants()
