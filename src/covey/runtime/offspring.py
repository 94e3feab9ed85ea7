"""The processes of a manager's children: starting them, adopting them, and noticing when they end."""

import os
import signal
from collections.abc import Callable

from msgspec.structs import replace

from covey.core.events import ChildExited, Event, Spawn
from covey.model.nodes import ROOT
from covey.model.records import Settings
from covey.model.tasks import Data
from covey.store.rundir import RunDir
from covey.system import processes
from covey.system.channel import encode
from covey.system.loop import Loop
from covey.system.processes import Identity


class Assignment(Data):
    """All that a new node is told. The plan in its settings is its own subtree."""

    dir: str
    parent: str
    settings: Settings
    root: Identity | None  # of an attached run, which no node outlives
    temporary: bool


class Offspring:
    def __init__(self, loop: Loop, own: Assignment, post: Callable[[Event], None]) -> None:
        self._loop, self._own, self._post = loop, own, post
        self._plans = {plan.name: plan for plan in own.settings.plan.children}
        self._started: dict[str, int] = {}
        self._adopted: dict[str, Identity] = {}
        run = RunDir(own.dir)
        for name in self._plans:
            presence = run.latest(name)[1]
            if presence and presence.process.is_near and presence.process.is_alive:
                self._adopted[name] = presence.process
            else:
                self.spawn(Spawn(name))
        self._watch_adopted()

    def spawn(self, order: Spawn) -> None:
        name, own = order.name, self._own
        self._adopted.pop(name, None)
        assignment = replace(own, parent=own.settings.plan.name, settings=replace(own.settings, plan=self._plans[name]))
        words = [*processes.python_command("covey.runtime.node", "-u"), name]
        try:
            with open(os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR, 0o600), "w+b") as file:
                file.write(encode(assignment))
                file.seek(0)
                fds = processes.descriptors(file.fileno())
                pid = self._started[name] = processes.spawn(words[0], words, os.environb, fds)
        except OSError as error:
            print(f"cannot start {name}: {error}")
            self._loop.later(1, lambda: self._post(ChildExited(name)))
        else:
            self._loop.children[pid] = lambda _: self._started[name] == pid and self._post(ChildExited(name))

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
