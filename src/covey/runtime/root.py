"""The root's process. Its descriptor 0 is a socket to the client that started it."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any

from covey.core.events import ChildSent, Interrupted, ParentSent, Publish, SendDown, Spawn, Tell, Write
from covey.core.history import History
from covey.core.root import Root
from covey.model.errors import InputError, RunError
from covey.model.nodes import ROOT, Node, default_depth, plan_tree
from covey.model.records import Settings
from covey.model.requests import Closed
from covey.model.units import parse_duration
from covey.runtime import service
from covey.runtime.bulletin import Bulletin
from covey.runtime.door import OWNER, Door
from covey.runtime.driver import Seat, drive
from covey.runtime.offspring import Assignment, Offspring, end_local_nodes, live_local_nodes
from covey.runtime.scribe import Scribe
from covey.sites.local import plan_launchers
from covey.store.rundir import Presence, RunDir
from covey.system import processes
from covey.system.channel import send_blocking

_OWNER_GONE = "its owner has gone"


def _settings(run: RunDir, attached: bool) -> Settings:
    setup = run.setup()
    launchers = plan_launchers(setup.max_workers, setup.pilots)
    depth = setup.depth
    if depth is None:
        # A launcher in a process of its own outlives the root. Only a detached run has use for that, or leaves one.
        alone = attached and len(launchers) == 1 and not live_local_nodes(run)
        depth = 0 if alone else default_depth(len(launchers))
    times: dict[str, Any] = {}
    for name in ("lost_after", "grace"):
        if text := os.environ.get(variable := f"COVEY_{name.upper()}"):
            try:
                times[name] = parse_duration(text)
            except InputError as error:
                raise InputError(f"{variable}: {error}") from None
    return Settings(plan_tree(launchers, depth), depth, tuple(setup.resources.items()), **times)


class _RootProcess:
    def __init__(self, run: RunDir, settings: Settings, owner: int, temporary: bool) -> None:
        self._run, self._settings, self._attached, self._temporary = run, settings, bool(owner), temporary
        self._seat = seat = Seat()
        self._seats = [seat]
        self._loop = loop = service.begin(seat.post)
        self._door = Door(loop, run.secret("door"), seat.post)
        self._chores: list[Callable[[], object]] = []
        self._endings: list[Callable[[], object]] = []
        self._send_down: Callable[[SendDown], object]
        address = self._listen() if settings.depth else ""
        me = processes.identify(os.getpid())
        incarnation = self._claim(Presence(me, address, self._door.name))
        history = self._history(incarnation)
        self._scribe = Scribe(run, ROOT, incarnation, lambda reason: seat.post(Interrupted(reason)))
        self._bulletin = Bulletin(loop, run, incarnation)
        self._chores.append(self._scribe.flush)
        spawn: Callable[[Spawn], object] = lambda _: None  # noqa: E731
        if settings.depth:
            own = Assignment(run.path, "", settings, me if owner else None, temporary)
            spawn = Offspring(loop, own, seat.post).spawn
        else:
            self._host_launcher(Presence(me))
        seat.machine = Root(
            Node(ROOT, "root", me.host, me.pid, None, "up"), incarnation, settings, history, monotonic()
        )
        seat.performers = {
            Write: self._scribe.write,
            SendDown: self._on_send_down,
            Tell: self._on_tell,
            Publish: self._on_publish,
            Spawn: spawn,
        }
        self._door.admit(OWNER, os.dup(0), lambda: owner and seat.post(Interrupted(_OWNER_GONE)))
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        if owner:  # Its socket stays open in any process that it has forked.
            service.end_with(loop, processes.identify(owner), seat.post, _OWNER_GONE)

    def _claim(self, presence: Presence) -> int:
        number, other = self._run.live_root()
        if other or not self._run.claim(ROOT, number + 1, presence):
            raise RunError(f"{self._run.path} is being run by another process")
        return number + 1

    def _history(self, incarnation: int) -> History:
        if incarnation == 1:
            return History()
        from covey.store.archive import Archive

        return Archive(self._run).history

    def _listen(self) -> str:
        from covey.runtime.links import Links

        links = Links(self._loop, self._run, self._settings.beat, self._seat.post)
        self._send_down = links.send_down
        self._chores.append(links.poll)
        self._endings.append(links.close)
        return links.listen()

    def _host_launcher(self, presence: Presence) -> None:
        from covey.runtime.station import Station

        seat, plan = Seat(), self._settings.plan.children[0]
        end_local_nodes(self._run)  # With no link to this root, they could report nothing.
        epoch = service.incarnate(self._run, plan.name, presence)
        station = Station(
            *(self._loop, self._run, seat, plan, ROOT, epoch, self._settings),
            send=lambda packet: self._seat.post(ChildSent(packet)),
            seek=lambda _: None,
        )
        self._send_down = lambda action: seat.post(ParentSent(action.packet))
        self._seats.append(seat)
        self._chores.append(station.scribe.flush)
        self._endings.append(lambda: station.close(sync=not self._temporary))

    def _on_send_down(self, action: SendDown) -> None:
        """Even if the journal has failed: children must hear that the run stops, and a new root has new epochs."""
        self._scribe.flush()
        self._send_down(action)

    def _on_publish(self, action: Publish) -> None:
        if action.tally.state == "running" or self._scribe.flush():
            self._bulletin.note(action)

    def _on_tell(self, action: Tell) -> None:
        replies = action.replies
        if not self._scribe.flush():
            replies = [Closed(self._scribe.failure)] if isinstance(replies[-1], Closed) else []
        elif action.client != OWNER or not self._attached or isinstance(replies[-1], Closed):
            self._bulletin.flush()  # The next thing that this client does may be to read it.
        self._door.tell(action.client, replies)

    def serve(self) -> None:
        ending = drive(self._loop, self._seats, self._chores)
        if self._scribe.flush():
            self._bulletin.flush()
        if ending.reason:
            with suppress(OSError):
                print(f"the run stopped: {ending.reason}")
        for step in self._endings:
            step()
        if not self._temporary:
            self._scribe.sync()
        end_local_nodes(self._run)
        self._door.close()


def main() -> None:
    os.closerange(3, 1 << 16)
    path, owner, kept = sys.argv[1:]
    run = RunDir(path)
    try:
        settings = _settings(run, attached=owner != "0")
        if settings.depth:
            processes.adopt_orphans()
        else:
            processes.fork_guardian()
        root = _RootProcess(run, settings, int(owner), kept == "temporary")
    except (RunError, InputError, OSError) as error:
        send_blocking(0, [Closed(str(error))])
        os._exit(1)
    root.serve()
    os._exit(0)
