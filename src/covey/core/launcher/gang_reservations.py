"""The parts of a node that its launcher holds for tasks with a team. gangs.py has the protocol."""

from covey.core.events import ResourceLease
from covey.core.launcher.allocator import NodeAllocator
from covey.model.nodes import Hardware, Node
from covey.model.task_spec import GangMember, Needs
from covey.model.tree_messages import GangGrant, GangRequest

_Key = tuple[int, int]  # a task's id and epoch


def member_of(node: str, host: str, hardware: Hardware, booking: ResourceLease, ranks: int) -> GangMember:
    cpus = tuple([hardware.cpus[core] for core in booking.cores]) if hardware.cpus else ()
    gpus = tuple([hardware.gpus[device] for device in booking.gpus]) if hardware.gpus else ()
    return GangMember(node, host, ranks, len(booking.cores), cpus, gpus, hardware.vendor)


class GangReservations:
    def __init__(self, node: Node, hardware: Hardware, pool: NodeAllocator) -> None:
        self._node, self._hardware, self._pool = node, hardware, pool
        self.holds: dict[_Key, GangRequest] = {}
        self.grants: dict[_Key, GangGrant] = {}
        self.bookings: dict[_Key, ResourceLease] = {}  # but for one that a task has taken over
        self.changed = False  # the grants, since they were told

    def replace(self, holds: list[GangRequest]) -> list[_Key]:
        """Give the tasks that have lost their hold."""
        wanted = {(hold.id, hold.epoch): hold for hold in holds}
        gone = [key for key in self.holds if key not in wanted]
        for key in gone:
            del self.holds[key]
            self.changed |= self.grants.pop(key, None) is not None
            if booking := self.bookings.pop(key, None):
                self._pool.release(booking)
        self.holds |= wanted
        return gone

    def grant(self) -> Needs | None:
        """Book for the holds in order. Give the needs of the first that has to wait."""
        for key, hold in self.holds.items():
            if key not in self.grants:
                booking = self._pool.book(hold.needs)
                if booking is None:
                    return hold.needs
                member = member_of(self._node.name, self._node.host, self._hardware, booking, hold.needs.ranks)
                self.bookings[key], self.grants[key], self.changed = booking, GangGrant(*key, member), True
        return None
