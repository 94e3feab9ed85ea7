"""The process of a manager or a launcher."""

import os
import sys
from contextlib import suppress

import msgspec

from covey.core.events import CutOff, Exit, FindParent, Interrupted, SendDown, SendUp, SpawnChild
from covey.model.errors import RunError
from covey.model.nodes import ROOT, Node
from covey.runtime import process_setup as service
from covey.runtime.child_processes import ChildSupervisor
from covey.runtime.machine_driver import HostedMachine, drive, now
from covey.runtime.node_config import NodeConfig
from covey.runtime.tree_links import Links
from covey.store.run_directory import NodeRecord
from covey.system import processes

GIVEN_UP = 3
"""The exit status of a node that a restart would not help."""


class _Member:
    def __init__(self, own: NodeConfig) -> None:
        self._own, self._plan = own, own.settings.plan
        self.run = own.open_run()
        self._seat = HostedMachine()
        self._loop = service.begin(self._seat.post)
        self._links = Links(self._loop, self.run, own.settings.beat, self._seat.post)
        address = "" if self._plan.hardware else self._links.listen(public=bool(self._plan.host))
        self._epoch = service.incarnate(self.run, self._plan.name, NodeRecord(processes.identify(os.getpid()), address))
        self._seek(FindParent())
        self._loop.later(own.settings.lost_after + 30, self._insist)
        if own.root and own.root.is_near:
            service.end_with(self._loop, own.root, self._seat.post, "the root of this attached run has gone")

    def _seek(self, _: FindParent) -> None:
        with suppress(RunError):  # The run directory is on the root's host, and that does not answer.
            parent = self.run.latest(self._own.parent)[1]
            if self.run.has_ended():
                self._seat.post(Interrupted(""))
            elif self.run.latest(self._plan.name)[0] > self._epoch:
                self._seat.post(Interrupted("replaced by a newer incarnation"))
            elif parent and parent.address:
                self._links.connect(parent.address, parent.process.is_near, self._plan.name, self._epoch)

    def _look(self, order: FindParent) -> None:
        """A launcher that has lost the network may still have the run directory."""
        self._seek(order)
        if self._own.allocation and not self._own.scratch:
            states = {node.name: node.state for node in self.run.nodes()}
            if states.get(self._plan.name, "up") != "up":
                self._seat.post(CutOff())

    def _insist(self) -> None:
        """An allocation is too dear to spend the grace period on a parent that has never been reached."""
        if self._own.allocation and not self._links.has_heard:
            tried = self._links.parent_address or "any address"
            print(f"covey: {os.uname().nodename} cannot reach {self._own.parent} at {tried}; see `covey doctor`")
            os._exit(GIVEN_UP)

    def serve_as_launcher(self) -> Exit:
        from covey.runtime.node.launcher_runtime import LauncherRuntime

        station = LauncherRuntime(
            self._loop, self.run, self._seat, self._own, self._epoch, self._links.send_up, self._look
        )
        if not self._own.scratch and (root := self.run.latest(ROOT)[1]) and not root.process.is_near:
            service.serve_stand_ins(self.run, "proxy")
        ending = drive(self._loop, [self._seat], [station.scribe.flush, self._links.poll])
        station.close()
        return ending

    def serve_as_manager(self) -> Exit:
        from covey.core.manager.machine import Manager

        own, links, seat = self._own, self._links, self._seat
        node = Node(self._plan.name, "manager", os.uname().nodename, os.getpid(), own.parent, "up")
        seat.machine = Manager(
            node, self._epoch, self._plan, own.settings, now(), service.steering_of(node, own.settings)
        )
        seat.performers = {
            SendUp: lambda action: links.send_up(action.packet),
            SendDown: links.send_down,
            SpawnChild: ChildSupervisor(self._loop, own, seat.post).spawn,
            FindParent: self._seek,
        }
        ending = drive(self._loop, [seat], [links.poll])
        links.close()
        return ending


def main() -> None:
    own = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=NodeConfig)
    plan = own.settings.plan
    if plan.hardware:
        processes.fork_guardian()
    try:
        member = _Member(own)
    except RunError as error:
        print(f"covey: {os.uname().nodename} cannot reach the run at {own.depot}: {error}; see `covey doctor`")
        os._exit(GIVEN_UP)
    ending = member.serve_as_launcher() if plan.hardware else member.serve_as_manager()
    if ending.reason and (own.scratch or not member.run.has_ended()):
        print(f"{plan.name} ended: {ending.reason}")
    os._exit(0)
