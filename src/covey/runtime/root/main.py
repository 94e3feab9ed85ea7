"""The root's process. Its descriptor 0 is a socket to the owner, which is the client that started it.

Its arguments are the run directory, the owner's pid if the run is attached and otherwise 0, and the flags of
`Connection.start`. Links, pilots and volunteers are imported on first use, since a small run needs none of them.
"""

import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from covey.core import events
from covey.core.replay import ReplayedState
from covey.core.root.machine import Root
from covey.model.client_messages import Answer, Closed
from covey.model.errors import InputError, RunError
from covey.model.journal_records import PilotStateChanged
from covey.model.nodes import ROOT, Node
from covey.model.tree_messages import Packet
from covey.runtime import process_setup
from covey.runtime.child_processes import ChildSupervisor, end_children, end_local_nodes
from covey.runtime.journal_writer import NodeJournal
from covey.runtime.machine_driver import HostedMachine, drive, now
from covey.runtime.node_config import NodeConfig
from covey.runtime.root.client_server import OWNER, ClientServer
from covey.runtime.root.event_log import EventLog
from covey.runtime.root.file_tunnel_server import FileTunnelServer
from covey.runtime.root.status_writer import StatusWriter
from covey.runtime.tree_planning import plan_run
from covey.sites.allocations import warning_about
from covey.sites.pilot_spec import given_keys
from covey.store.driver_script import read_script
from covey.store.journal_file import JournalFile
from covey.store.run_directory import NodeRecord, RunDir, derive_secret
from covey.system import log, processes
from covey.system.channel import send_blocking

if TYPE_CHECKING:
    from covey.runtime.node.local_launcher import LocalLauncher
    from covey.runtime.pilots.submitter import PilotOrder, SubmitterClient
    from covey.runtime.root.script_runner import ScriptRunner
    from covey.runtime.tree_links import TreeLinks
    from covey.runtime.volunteers.server.listener import VolunteerListener

_OWNER_FD = 0
_OWNER_GONE = "its owner has gone"
_DIRECTORY_CHECK_INTERVAL = 2.0


class _RootProcess:
    """Becomes the run's root, and performs the actions of the root's state machine."""

    def __init__(self, run: RunDir, config: NodeConfig, owner_pid: int) -> None:
        self._run = run
        self._config = config
        self._root = HostedMachine()
        self._machines = [self._root]
        self._loop = process_setup.open_loop(self._root.post)

        # Each of these parts is made when the run first needs it.
        self._links: TreeLinks | None = None
        self._submitter: SubmitterClient | None = None
        self._volunteers: VolunteerListener | None = None
        self._launcher: LocalLauncher | None = None
        self._script: ScriptRunner | None = None
        self._hosted_children: dict[str, HostedMachine] = {}  # by name; only that launcher is ever here
        self._public_ranges: set[str] = set()  # the `ports` in which some are open to other hosts; "" is any

        # This label and the record's field of that name are stored, and cannot change.
        token = partial(derive_secret, run.key(), "door")
        self._clients = ClientServer(self._loop, token, self._root.post)
        _, self._earlier_record = run.latest(ROOT)
        self._record = NodeRecord(
            processes.identify(os.getpid()), client_socket=self._clients.socket_name, directory=run.path
        )
        self._incarnation = self._claim_run()
        JournalFile.keep_few_open()
        history = self._replay_journals()
        self._journal = NodeJournal(run, ROOT, self._incarnation, self._interrupt)
        self._after_turn: list[Callable[[], object]] = [self._clients.flush, self._journal.flush]
        self._status = StatusWriter(self._loop, run, self._incarnation, history.tasks, self._show_journals)
        self._event_log = EventLog(config.plan)
        self._file_tunnels = FileTunnelServer(run, self._incarnation, self._clients.socket_name, token)
        self._watch_directory()

        restart_child = self._start_children(history)
        self._slurm_server = None
        if os.path.exists(run / "slurm"):
            from covey.runtime.slurm_services import SlurmServer

            self._slurm_server = SlurmServer(self._loop, run, config, self._interrupt)
        self._start_machine(history, restart_child)
        if config.tree.has_tickets:
            self._open_gate().read_tickets()
        for pilot in _live_pilots(history):
            if pilot.by_ticket:
                self._open_gate().admit_pilot(pilot)
        self._serve_owner(owner_pid)
        self._warn_of_unused_nodes()
        if config.tree.script == "running":
            self._start_script(is_watched=bool(owner_pid) and not config.tree.chain)

    def serve(self) -> None:
        """Run until the root's machine exits, and then end everything that this process has started."""
        ending = drive(self._loop, self._machines, self._after_turn)
        self._clients.flush()
        if self._script:
            self._script.stop()
        if self._journal.flush():
            self._status.flush()
        if ending.reason:
            log.warning(f"the run stopped: {ending.reason}")
        for part in (self._slurm_server, self._links, self._submitter, self._launcher, self._volunteers):
            if part:
                part.close()
        if not self._config.temporary:
            self._journal.finish()
            self._journal.sync()
        if self._record.data_address:
            end_children(2 * processes.GRACE)
        end_local_nodes(self._run)
        self._clients.close()
        self._file_tunnels.close()

    def _interrupt(self, reason: str) -> None:
        self._root.post(events.Interrupted(reason))

    # Starting up.

    def _claim_run(self) -> int:
        """Become the root's newest incarnation, and return its number. Raise RunError if another root is alive."""
        latest, live_root = self._run.live_root()
        if live_root or not self._run.claim(ROOT, latest + 1, self._record):
            raise RunError(f"{self._run.path} is being run by another process")
        return latest + 1

    def _replay_journals(self) -> ReplayedState:
        """Return the state in which earlier roots have left the run, unless its functions need another Python."""
        if self._incarnation == 1:
            return ReplayedState()
        from covey.store.lineage import KeptFiles
        from covey.store.run_reader import RunReader

        files = KeptFiles(self._run)
        history = RunReader(self._run, files.observe).state
        history.not_kept = files.missing_among(history)
        other_pythons = {each.key: each.python for each in history.contexts if each.python != processes.PYTHON}
        if other_pythons:
            for block in history.functions_to_run():
                if python := other_pythons.get(block.template.context):
                    raise RunError(
                        f"task {block.first} is a function of Python {python}; resume the run with that version"
                    )
        return history

    def _watch_directory(self) -> None:
        """Stop the run if its directory is removed, since nobody could then reach it to stop it."""
        try:
            os.stat(self._run / "key")
        except FileNotFoundError:
            self._interrupt("its directory has been removed")
        except OSError:  # The file system may come back.
            pass
        self._loop.later(_DIRECTORY_CHECK_INTERVAL, self._watch_directory)

    def _start_children(self, history: ReplayedState) -> Callable[[events.SpawnChild], object]:
        """Start or adopt the nodes of the root's own plan, and return the function that restarts one."""
        if self._config.tree.depth == 0:
            self._host_launcher()
            return lambda _: None
        live_pilots = [pilot for pilot in _live_pilots(history) if not pilot.by_ticket]
        self._listen(live_pilots)
        if relayed := [pilot for pilot in live_pilots if pilot.job and "via" in given_keys(pilot.spec)]:
            self._send_pilot_order(events.PollPilots(relayed))  # They cannot be heard until an order opens their relay.
        if self._config.allocation:
            from covey.runtime.tree_start import start_whole_tree

            start_whole_tree(self._loop, self._config, self._interrupt)
        return ChildSupervisor(self._loop, self._config, self._root.post).restart

    def _host_launcher(self) -> None:
        """Run the only launcher in this process, which spares a small run a process and a link."""
        from covey.runtime.node.local_launcher import LocalLauncher

        def send_up(packet: Packet) -> None:
            self._root.post(events.ChildSent(packet))

        end_local_nodes(self._run)  # With no link to this root, they could report nothing.
        config = self._config.for_child(self._config.plan.children[0])
        incarnation = process_setup.claim_incarnation(self._run, config.name, NodeRecord(self._record.process))
        hosted = HostedMachine()
        self._launcher = LocalLauncher(self._loop, self._run, hosted, config, incarnation, send_up)
        self._hosted_children[config.name] = hosted
        self._machines.append(hosted)
        self._after_turn.append(self._launcher.journal.flush)

    def _start_machine(self, history: ReplayedState, restart_child: Callable[[events.SpawnChild], object]) -> None:
        tree = self._config.tree
        node = Node(ROOT, "root", self._record.process.host, self._record.process.pid, None, "up")
        policies = process_setup.load_policies_if_any(node, tree, self._run)
        self._root.machine = Root(node, self._incarnation, tree, history, now(), policies)
        self._root.performers = {
            events.Write: self._journal.write,
            events.SendDown: self._send_down,
            events.SendReplies: self._send_replies,
            events.WriteStatus: self._write_status,
            events.WriteNotes: self._status.write_notes,
            events.SpawnChild: restart_child,
            events.CheckKept: self._check_kept,
            events.ReadLineage: self._read_lineage,
            events.ReadTickets: lambda _: self._open_gate().read_tickets(),
            events.RevokeTicket: lambda order: self._open_gate().revoke_pilot(order.pilot),
            events.SubmitPilot: self._send_pilot_order,
            events.CancelPilot: self._send_pilot_order,
            events.PollPilots: self._send_pilot_order,
        }

    def _serve_owner(self, owner_pid: int) -> None:
        """Take the owner as the first client. An attached run ends when its owner does."""

        def on_owner_left() -> None:
            if owner_pid:
                self._interrupt(_OWNER_GONE)

        self._clients.add_owner(os.dup(_OWNER_FD), on_owner_left)
        os.dup2(os.open(os.devnull, os.O_RDONLY), _OWNER_FD)
        if owner_pid:  # The owner's socket stays open in any process that it has forked, so its pid is watched too.
            process_setup.end_with(self._loop, processes.identify(owner_pid), self._root.post, _OWNER_GONE)

    def _warn_of_unused_nodes(self) -> None:
        if warning := warning_about(self._config.allocation, os.environ):
            asked = self._run.config()
            if not (asked.max_workers or asked.pilots or asked.batch):
                log.warning(warning)
                self._root.post(events.Warned(warning))

    def _start_script(self, is_watched: bool) -> None:
        from covey.runtime.root.script_runner import ScriptRunner

        script = read_script(self._run)
        assert script
        self._script = ScriptRunner(self._loop, self._run, script, is_watched, self._root.post)

    # Ports.

    def _open_links(self) -> "TreeLinks":
        if not self._links:
            from covey.runtime.tree_links import TreeLinks

            self._links = TreeLinks(self._loop, self._run, self._config.tree.heartbeat_seconds, self._root.post)
            self._after_turn.append(self._links.poll)
        return self._links

    def _listen(self, pilots: Sequence[PilotStateChanged]) -> None:
        """Make sure that these pilots can connect, as well as the root's own children.

        No outside port is opened until a node on another host needs one. A pilot with `via` comes through loopback.
        """
        remote = [given_keys(pilot.spec) for pilot in pilots if not pilot.spec.startswith("local")]
        ranges = [keys.get("ports", "") for keys in remote if "via" not in keys]
        before = self._record
        for ports in dict.fromkeys([*([""] if self._config.plan.host else []), *ranges]):
            if ports not in self._public_ranges:
                self._open_ports(public=True, ports=ports)
                self._public_ranges.add(ports)
        if remote and not self._record.data_address:
            self._open_ports(public=False)
        elif not self._record.address:
            self._record = replace(self._record, address=self._open_links().listen(public=False))
        if self._record is not before:
            self._run.announce(ROOT, self._incarnation, self._record)

    def _make_way_for(self, pilot: PilotStateChanged) -> None:
        """Make sure that a pilot which is about to be submitted can connect, or raise RunError or InputError."""
        if not pilot.by_ticket:
            self._listen([pilot])
            return
        from covey.runtime.volunteers.tickets import request_listen_address

        request_listen_address(self._run, given_keys(pilot.spec).get("address", ""))
        if problem := self._open_gate().admit_pilot(pilot):
            raise RunError(problem)

    def _open_ports(self, public: bool, ports: str = "") -> None:
        """Listen for children and start a data server. New nodes are told its addresses, and the run's key."""
        from covey.data.server import DataServer, RunService
        from covey.system.network import bind

        # Hosts that cannot read the run directory look for a new root where the last one was.
        earlier_addresses = self._earlier_record.data_address if self._earlier_record else ""
        with ExitStack() as on_failure:
            listener = on_failure.enter_context(self._open_links().server_socket())
            data_address = bind(listener, public, earlier_addresses, ports)
            address = self._open_links().listen(public, ports)
            on_failure.pop_all()
        DataServer(listener, RunService(self._run).methods)
        if not self._record.data_address:
            self._file_tunnels.expect_clients()
        if self._public_ranges:
            address, data_address = f"{self._record.address},{address}", f"{self._record.data_address},{data_address}"
        self._record = replace(self._record, address=address, data_address=data_address)
        self._config = replace(self._config, data_addresses=data_address, key=self._run.key())

    # The machine's actions.

    def _send_down(self, action: events.SendDown) -> None:
        """Send a packet to a child, even if the journal has failed.

        Children must hear that the run stops, and a new root hands its tasks out in new epochs.
        """
        self._journal.flush()
        if hosted := self._hosted_children.get(action.packet.node):
            hosted.post(events.ParentSent(action.packet))
        elif self._volunteers and self._volunteers.knows(action.packet.node):
            self._volunteers.deliver(action.packet)
        else:
            self._open_links().send_down(action)

    def _send_replies(self, action: events.SendReplies) -> None:
        replies = action.replies
        if self._script and isinstance(replies[-1], Closed):
            self._script.stop()
        if not self._journal.flush():
            # Nothing may be acknowledged that the journal lacks. The client hears only of the run's end.
            replies = [Closed(self._journal.failure)] if isinstance(replies[-1], Closed) else []
        elif action.client != OWNER or not self._config.attached_root or isinstance(replies[-1], Closed | Answer):
            # The client may read the status next. Only an attached owner's stream of results is spared this write.
            self._status.flush()
        self._clients.send(action.client, replies)

    def _write_status(self, action: events.WriteStatus) -> None:
        """Pass on a change of status. The run is not shown as over unless its journal is whole."""
        if self._script:
            self._script.note_counts(action.counts)
        if action.nodes or action.pilots:
            self._event_log.update(action)
        if action.counts.state == "running" or self._journal.flush():
            self._status.update(action)

    def _show_journals(self) -> None:
        """Let other hosts see the journals of this process. The root's comes last, since it rests on the others."""
        if self._launcher:
            self._launcher.journal.show()
        if self._volunteers:
            self._volunteers.show_journals()
        self._journal.show()

    def _check_kept(self, order: events.CheckKept) -> None:
        from covey.store.lineage import KeptFiles

        lacks = KeptFiles(self._run).lacks
        absent = {id: value for id, value in order.values.items() if lacks(value)}
        self._root.post(events.KeptChecked([id for id in order.values if id not in absent], absent))

    def _read_lineage(self, order: events.ReadLineage) -> None:
        from covey.store.lineage import read_lineages

        if self._journal.flush():
            try:
                self._root.post(events.LineageRead(read_lineages(self._run, order.ids)))
            except RunError as error:
                self._interrupt(str(error))

    def _send_pilot_order(self, order: "PilotOrder") -> None:
        is_journalled = self._journal.flush()
        if isinstance(order, events.SubmitPilot) and not is_journalled:
            return  # A later root would not know of this pilot.
        config = self._config
        if isinstance(order, events.SubmitPilot):
            try:
                self._make_way_for(order.pilot)
            except (InputError, RunError) as error:
                self._root.post(events.PilotSubmitted(order.pilot.name, "", str(error)))
                return
        elif not self._record.address:
            self._listen([])
        if not self._submitter:
            from covey.runtime.pilots.submitter import SubmitterClient

            self._submitter = SubmitterClient(self._loop, self._config_for_pilots(), self._root.post)
        elif self._config is not config:
            self._submitter.configure(self._config_for_pilots())
        self._submitter.send(order)

    def _config_for_pilots(self) -> NodeConfig:
        tree = replace(
            self._config.tree, depth=self._run.config().depth or 0, pilot_templates=(), root_keeps_tasks=True
        )
        return replace(self._config, tree=tree, allocation=None, root_env=dict(os.environb))

    def _open_gate(self) -> "VolunteerListener":
        if not self._volunteers:
            from covey.runtime.volunteers.server.listener import VolunteerListener

            tree = self._config.tree
            self._volunteers = VolunteerListener(self._loop, self._run, tree, self._machines, self._root.post)
            self._after_turn.append(self._volunteers.poll)
        return self._volunteers


def _live_pilots(history: ReplayedState) -> list[PilotStateChanged]:
    return [pilot for pilot in history.pilots.values() if pilot.state not in ("ended", "failed")]


def _leave_owners_session() -> None:
    """Start a new session, so that Ctrl-C reaches the owner alone, and close what was inherited from the owner.

    Conda's posix_spawn cannot start a session, so SIGINT has been blocked until now. Any that has come is dropped.
    """
    os.setsid()
    signal.sigtimedwait([signal.SIGINT], 0)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.closerange(3, 1 << 16)


def _become_root(run: RunDir, owner_pid: int, flags: list[str]) -> _RootProcess:
    config = plan_run(run, processes.identify(os.getpid()) if owner_pid else None, flags)
    if config.tree.depth:
        processes.adopt_orphans()
    else:
        processes.fork_guardian()  # This process will run tasks, as a launcher does.
        if owner_pid:  # The fork has changed its pid.
            config = replace(config, attached_root=processes.identify(os.getpid()))
    return _RootProcess(run, config, owner_pid)


def main() -> None:
    _leave_owners_session()
    log.begin(ROOT)
    path, owner_pid, *flags = sys.argv[1:]
    try:
        root = _become_root(RunDir(path), int(owner_pid), flags)
    except (RunError, InputError, OSError) as error:
        send_blocking(_OWNER_FD, [Closed(str(error))])
        os._exit(1)
    root.serve()
    os._exit(0)
