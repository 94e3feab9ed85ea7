"""The process of a manager or a launcher."""

import os
import sys
from time import monotonic

import msgspec

from covey.core.events import Exit, Interrupted, Seek, SendDown, SendUp, Spawn
from covey.model.nodes import Node
from covey.runtime import service
from covey.runtime.driver import Seat, drive
from covey.runtime.links import Links
from covey.runtime.offspring import Assignment, Offspring
from covey.store.rundir import Presence, RunDir
from covey.system import processes


class _Member:
    def __init__(self, assignment: Assignment) -> None:
        self._assignment, self._plan = assignment, assignment.settings.plan
        self._run = RunDir(assignment.dir)
        self._seat = Seat()
        self._loop = service.begin(self._seat.post)
        self._links = Links(self._loop, self._run, assignment.settings.beat, self._seat.post)
        address = "" if self._plan.hardware else self._links.listen()
        self._epoch = service.incarnate(self._run, self._plan.name, Presence(processes.identify(os.getpid()), address))
        self._seek(Seek())
        if assignment.root:
            service.end_with(self._loop, assignment.root, self._seat.post, "the root of this attached run has gone")

    def _seek(self, _: Seek) -> None:
        parent = self._run.latest(self._assignment.parent)[1]
        if self._run.has_ended():
            self._seat.post(Interrupted(""))
        elif parent and parent.address and parent.address != self._links.parent_address:
            self._links.connect(parent.address, self._plan.name, self._epoch)

    def serve_as_launcher(self) -> Exit:
        from covey.runtime.station import Station

        own, links = self._assignment, self._links
        station = Station(
            self._loop,
            self._run,
            self._seat,
            self._plan,
            own.parent,
            self._epoch,
            own.settings,
            links.send_up,
            self._seek,
        )
        ending = drive(self._loop, [self._seat], [station.scribe.flush, links.poll])
        station.close(sync=not own.temporary)
        return ending

    def serve_as_manager(self) -> Exit:
        from covey.core.manager import Manager

        own, links, seat = self._assignment, self._links, self._seat
        node = Node(self._plan.name, "manager", os.uname().nodename, os.getpid(), own.parent, "up")
        seat.machine = Manager(node, self._epoch, self._plan, own.settings, monotonic())
        seat.performers = {
            SendUp: lambda action: links.send_up(action.packet),
            SendDown: links.send_down,
            Spawn: Offspring(self._loop, own, seat.post).spawn,
            Seek: self._seek,
        }
        ending = drive(self._loop, [seat], [links.poll])
        links.close()
        return ending


def main() -> None:
    assignment = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Assignment)
    plan = assignment.settings.plan
    if plan.hardware:
        processes.fork_guardian()
    member = _Member(assignment)
    ending = member.serve_as_launcher() if plan.hardware else member.serve_as_manager()
    if ending.reason and not RunDir(assignment.dir).has_ended():
        print(f"{plan.name} ended: {ending.reason}")
    os._exit(0)
