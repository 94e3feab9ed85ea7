"""The root's process. Its descriptor 0 is a socket to the client that started it."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec.structs import replace

from covey.core import events as e
from covey.core.replay import ReplayedState
from covey.core.root.machine import Root
from covey.model.client_messages import Answer, Closed
from covey.model.errors import InputError, RunError
from covey.model.nodes import ROOT, Node
from covey.runtime import process_setup as service
from covey.runtime.child_processes import ChildSupervisor, end_children, end_local_nodes, start_tree
from covey.runtime.journal_writer import NodeJournal
from covey.runtime.machine_driver import HostedMachine, drive, now
from covey.runtime.node_config import NodeConfig
from covey.runtime.root.client_server import OWNER, ClientServer
from covey.runtime.root.file_tunnel_server import FileTunnelServer
from covey.runtime.root.status_writer import StatusWriter
from covey.runtime.tree_planning import plan_run
from covey.store.run_directory import NodeRecord, RunDir
from covey.system import processes
from covey.system.channel import send_blocking

if TYPE_CHECKING:
    from covey.runtime.pilots.submitter import Order, SubmitterClient
    from covey.runtime.tree_links import Links
    from covey.runtime.volunteers.server.listener import VolunteerListener

_OWNER_GONE = "its owner has gone"


class _RootProcess:
    def __init__(self, run: RunDir, own: NodeConfig, owner: int) -> None:
        self._run, self._own, settings = run, own, own.settings
        self._seat = seat = HostedMachine()
        self._seats = [seat]
        self._loop = loop = service.begin(seat.post)
        self._door = ClientServer(loop, run.secret("door"), seat.post)
        self._chores: list[Callable[[], object]] = []
        self._endings: list[Callable[[], object]] = []
        self._hosted: dict[str, HostedMachine] = {}  # the launcher that shares this process, if any
        self._public = False
        self._gate: VolunteerListener | None = None
        self._earlier = run.latest(ROOT)[1]
        me = processes.identify(os.getpid())
        self._presence = NodeRecord(me, door=self._door.name)
        self._incarnation = incarnation = self._claim()
        history = self._history()
        self._scribe = NodeJournal(run, ROOT, incarnation, lambda reason: seat.post(e.Interrupted(reason)))
        self._bulletin = StatusWriter(loop, run, incarnation)
        self._mailroom = FileTunnelServer(run, incarnation, self._door.name)
        self._chores.append(self._scribe.flush)
        self._end_with_directory()
        spawn: Callable[[e.SpawnChild], object] = lambda _: None  # noqa: E731
        if settings.depth:
            running = (pilot.spec for pilot in history.pilots.values() if pilot.state not in ("ended", "failed"))
            self._listen(bool(settings.plan.host) or not all(spec.startswith("local") for spec in running))
            start_tree(self._own)
            spawn = ChildSupervisor(loop, self._own, seat.post).spawn
        else:
            self._host_launcher()
        service.serve_stand_ins(run, "server")
        node = Node(ROOT, "root", me.host, me.pid, None, "up")
        seat.machine = Root(node, incarnation, settings, history, now(), service.steering_of(node, settings, run))
        seat.performers = {
            e.Write: self._scribe.write,
            e.SendDown: self._on_send_down,
            e.SendReplies: self._on_tell,
            e.WriteStatus: self._on_publish,
            e.SpawnChild: spawn,
            e.ReadTickets: lambda _: self._read_tickets(),
            **dict.fromkeys((e.SubmitPilot, e.CancelPilot, e.PollPilots), self._on_pilot_order),
        }
        if settings.invites:
            self._read_tickets()
        self._door.admit(OWNER, os.dup(0), lambda: owner and seat.post(e.Interrupted(_OWNER_GONE)))
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        if owner:  # Its socket stays open in any process that it has forked.
            service.end_with(loop, processes.identify(owner), seat.post, _OWNER_GONE)

    def _end_with_directory(self) -> None:
        """Without it, nobody could reach this run to stop it."""
        try:
            os.stat(self._run / "key")
        except FileNotFoundError:
            self._seat.post(e.Interrupted("its directory has been removed"))
        except OSError:  # The file system may come back.
            pass
        self._loop.later(2, self._end_with_directory)

    def _claim(self) -> int:
        number, other = self._run.live_root()
        if other or not self._run.claim(ROOT, number + 1, self._presence):
            raise RunError(f"{self._run.path} is being run by another process")
        return number + 1

    def _history(self) -> ReplayedState:
        if self._incarnation == 1:
            return ReplayedState()
        from covey.store.run_reader import RunReader

        history = RunReader(self._run).history
        pythons = {each.key: each.python for each in history.contexts if each.python != processes.PYTHON}
        for block in history.functions_to_run() if pythons else ():
            if python := pythons.get(block.template.context):
                raise RunError(f"task {block.first} is a function of Python {python}; resume the run with that version")
        return history

    @cached_property
    def _links(self) -> "Links":
        from covey.runtime.tree_links import Links

        links = Links(self._loop, self._run, self._own.settings.beat, self._seat.post)
        self._chores.append(links.poll)
        self._endings.insert(0, links.close)
        return links

    def _listen(self, public: bool) -> None:
        """No outside port is opened until a node on another host needs one."""
        if self._presence.address and public <= self._public:
            return
        self._public, depot = public, ""
        if public:
            from covey.data.server import DataServer

            # Hosts that cannot read the run directory look for a new root where the last one was.
            listener, depot = self._links.open_depot(self._earlier.depot if self._earlier else "")
            DataServer(self._run, listener)
            self._mailroom.pause = 0.2
            self._own = replace(self._own, depot=depot, key=self._run.key())
        self._presence = replace(self._presence, address=self._links.listen(public), depot=depot)
        self._run.announce(ROOT, self._incarnation, self._presence)

    def _on_pilot_order(self, order: "Order") -> None:
        if self._scribe.flush() or not isinstance(order, e.SubmitPilot):
            pilots = order.pilots if isinstance(order, e.PollPilots) else [order.pilot]
            public = self._public
            self._listen(not all(pilot.spec.startswith("local") for pilot in pilots))
            self._clerk.send(order, None if public == self._public else self._for_pilots())

    def _for_pilots(self) -> NodeConfig:
        settings = replace(self._own.settings, depth=self._run.setup().depth or 0, offers=(), pulled=True)
        return replace(self._own, settings=settings, allocation=None, reference=dict(os.environb))

    @cached_property
    def _clerk(self) -> "SubmitterClient":
        from covey.runtime.pilots.submitter import SubmitterClient

        clerk = SubmitterClient(self._loop, self._for_pilots(), self._seat.post)
        self._endings.insert(1, clerk.close)
        return clerk

    def _read_tickets(self) -> None:
        if not self._gate:
            from covey.runtime.volunteers.server.listener import VolunteerListener

            self._gate = VolunteerListener(self._loop, self._run, self._own.settings, self._seats, self._seat.post)
            self._chores.append(self._gate.poll)
            self._endings.append(self._gate.close)
        self._gate.read_tickets()

    def _host_launcher(self) -> None:
        from covey.runtime.node.launcher_runtime import LauncherRuntime

        seat, own = HostedMachine(), self._own.for_child(self._own.settings.plan.children[0])
        end_local_nodes(self._run)  # With no link to this root, they could report nothing.
        epoch = service.incarnate(self._run, own.settings.plan.name, NodeRecord(self._presence.process))
        station = LauncherRuntime(
            self._loop, self._run, seat, own, epoch, lambda packet: self._seat.post(e.ChildSent(packet)), lambda _: None
        )
        self._hosted[own.settings.plan.name] = seat
        self._seats.append(seat)
        self._chores.append(station.scribe.flush)
        self._endings.append(station.close)

    def _on_send_down(self, action: e.SendDown) -> None:
        """Even if the journal has failed: children must hear that the run stops, and a new root has new epochs."""
        self._scribe.flush()
        if seat := self._hosted.get(action.packet.node):
            seat.post(e.ParentSent(action.packet))
        elif not (self._gate and self._gate.deliver(action.packet)):
            self._links.send_down(action)

    def _on_publish(self, action: e.WriteStatus) -> None:
        if action.tally.state == "running" or self._scribe.flush():
            self._bulletin.note(action)

    def _on_tell(self, action: e.SendReplies) -> None:
        replies = action.replies
        if not self._scribe.flush():
            replies = [Closed(self._scribe.failure)] if isinstance(replies[-1], Closed) else []
        elif action.client != OWNER or not self._own.root or isinstance(replies[-1], Closed | Answer):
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
        if not self._own.temporary:
            self._scribe.sync()
        if self._public:
            end_children(2 * processes.GRACE)
        end_local_nodes(self._run)
        self._door.close()
        self._mailroom.close()


def main() -> None:
    # Ctrl-C is for the owner alone. Conda's posix_spawn cannot start a session, so SIGINT has been blocked until now.
    os.setsid()
    signal.sigtimedwait([signal.SIGINT], 0)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.closerange(3, 1 << 16)
    path, owner, *flags = sys.argv[1:]
    run = RunDir(path)
    try:
        own = plan_run(run, processes.identify(os.getpid()) if owner != "0" else None, flags)
        if own.settings.depth:
            processes.adopt_orphans()
        else:
            processes.fork_guardian()
            own = replace(own, root=own.root and processes.identify(os.getpid()))
        root = _RootProcess(run, own, int(owner))
    except (RunError, InputError, OSError) as error:
        send_blocking(0, [Closed(str(error))])
        os._exit(1)
    root.serve()
    os._exit(0)
