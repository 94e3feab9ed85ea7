"""The process of a manager or a launcher. Its parent gives it a `NodeConfig` on standard input."""

import os
import sys
import time
from contextlib import suppress
from typing import NoReturn

import msgspec
from msgspec.structs import replace

from covey.core.events import CutOff, Exit, FindParent, Interrupted, SendDown, SendUp, SpawnChild
from covey.model.errors import RunError
from covey.model.nodes import ROOT, Node
from covey.model.tree_messages import Packet
from covey.runtime import process_setup
from covey.runtime.child_processes import DO_NOT_RESTART, ChildSupervisor, has_begun
from covey.runtime.machine_driver import HostedMachine, drive, now
from covey.runtime.node_config import NodeConfig
from covey.runtime.tree_links import TreeLinks
from covey.store.node_folders import place_of
from covey.store.run_directory import NodeRecord
from covey.system import log, processes

_FIRST_CONTACT_TIMEOUT = 30.0
"""The seconds, beyond the run's `lost_after`, in which a node in an allocation must first hear from its parent."""


class _NodeProcess:
    """Becomes the node's newest incarnation, keeps it linked to its parent, and runs its state machine."""

    def __init__(self, config: NodeConfig) -> None:
        self._config = config
        self.run = config.open_run()
        self._hosted = HostedMachine()
        self._loop = process_setup.open_loop(self._hosted.post)
        self._links = TreeLinks(self._loop, self.run, config.tree.heartbeat_seconds, self._hosted.post)
        address = "" if config.is_launcher else self._links.listen(public=bool(config.plan.host))
        record = NodeRecord(processes.identify(os.getpid()), address, time=time.time())
        self._incarnation = process_setup.claim_incarnation(self.run, config.name, record)
        self._find_parent()
        self._await_first_contact()
        root = config.attached_root
        if root and root.is_on_this_host:
            process_setup.end_with(self._loop, root, self._hosted.post, "the root of this attached run has gone")

    def serve_as_launcher(self) -> Exit:
        from covey.runtime.node.local_launcher import LocalLauncher

        config = self._config
        if config.scratch:
            os.makedirs(self.run / f"values/{place_of(config.name)}", exist_ok=True)
        send_up = self._upload_and_send_up if config.scratch else self._links.send_up
        launcher = LocalLauncher(
            self._loop,
            self.run,
            self._hosted,
            config,
            self._incarnation,
            send_up,
            self._on_parent_silent,
            self._serve_store(),
        )
        if not config.scratch and os.path.exists(self.run / "slurm"):
            from covey.runtime.slurm_services import keep_proxy

            keep_proxy(self._loop, self.run)
        ending = drive(self._loop, [self._hosted], [launcher.journal.end_turn, self._links.poll])
        launcher.close()
        return ending

    def _serve_store(self) -> str:
        """Serve this host's values to the others, and return the addresses. On the root's host, the root does that."""
        if not self._config.scratch:
            _, root = self.run.latest(ROOT)
            if root and root.process.is_on_this_host:
                return ""
        from covey.data.server import DataServer
        from covey.system.network import bind

        listener = self._links.server_socket()
        addresses = bind(listener, public=True)
        DataServer(listener)
        return addresses

    def serve_as_manager(self) -> Exit:
        from covey.core.manager.machine import Manager

        config = self._config
        node = Node(config.name, "manager", os.uname().nodename, os.getpid(), config.parent, "up")
        policies = process_setup.load_policies_if_any(node, config.tree)
        self._hosted.machine = Manager(node, self._incarnation, config.plan, config.tree, now(), policies)
        self._hosted.performers = {
            SendUp: lambda action: self._links.send_up(action.packet),
            SendDown: self._links.send_down,
            SpawnChild: ChildSupervisor(self._loop, config, self._hosted.post).restart,
            FindParent: lambda _: self._find_parent(),
        }
        ending = drive(self._loop, [self._hosted], [self._links.poll])
        self._links.close()
        return ending

    def _find_parent(self) -> None:
        """Connect to the parent's newest incarnation, or end this node if the run no longer has a use for it."""
        name = self._config.name
        with suppress(RunError):  # The run directory is on the root's host, and that does not answer.
            _, parent = self.run.latest(self._config.parent)
            if self.run.has_ended():
                self._hosted.post(Interrupted(""))
            elif self.run.latest(name)[0] > self._incarnation:
                self._hosted.post(Interrupted("replaced by a newer incarnation"))
            elif parent and parent.address:
                self._links.connect(parent.address, parent.process.is_on_this_host, name, self._incarnation)

    def _on_parent_silent(self) -> None:
        """Look for a launcher's parent, and tell the launcher if the root misses it.

        A launcher that has lost the network may still see the run directory, where the root says so.
        """
        self._find_parent()
        config = self._config
        may_have_tasks = self._links.has_heard_from_parent
        if may_have_tasks and config.allocation and not config.scratch and config.name in self.run.absent_nodes():
            self._hosted.post(CutOff())

    def _upload_and_send_up(self, packet: Packet) -> None:
        """Send a packet from a host that does not share the run directory, once that holds what the packet tells."""
        from covey.data.client import RemoteRun

        assert isinstance(self.run, RemoteRun)
        try:
            self.run.upload_files_of(self._config.name)
        except RunError:
            packet = replace(packet, messages=[])  # The parent sees a gap, and audits this node.
        self._links.send_up(packet)

    def _await_first_contact(self) -> None:
        self._loop.later(self._config.tree.lost_after + _FIRST_CONTACT_TIMEOUT, self._exit_if_never_connected)

    def _exit_if_never_connected(self) -> None:
        """Give up on a parent that has never answered. An allocation is too dear to wait out the grace period."""
        config = self._config
        if not config.allocation or self._links.has_heard_from_parent:
            return
        since = config.allocation_found
        if config.parent != ROOT and not has_begun(
            self.run, config.parent, since, time.time() - _FIRST_CONTACT_TIMEOUT
        ):
            self._await_first_contact()  # The parent is slow to start.
        else:
            _exit_unreachable(f"{self._config.parent} at {self._links.parent_addresses or 'any address'}")


def _exit_unreachable(what: str) -> NoReturn:
    log.error(f"{os.uname().nodename} cannot reach {what}; see `covey doctor`")
    os._exit(DO_NOT_RESTART)


def main() -> None:
    config = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=NodeConfig)
    log.begin(config.name)
    if config.is_launcher:
        import covey.runtime.node.local_launcher  # noqa: F401 (A node that has claimed its name must answer soon.)

        processes.fork_guardian()
    try:
        node = _NodeProcess(config)
    except RunError as error:
        _exit_unreachable(f"the run at {config.data_addresses}: {error}")
    ending = node.serve_as_launcher() if config.is_launcher else node.serve_as_manager()
    if ending.reason and (config.scratch or not node.run.has_ended()):
        log.warning(f"{config.name} ended: {ending.reason}")
    os._exit(0)
