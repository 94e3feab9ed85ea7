"""This module holds the parts of a node that are reserved for gangs. manager/gang_scheduler.py has the protocol.

- Requests are granted in the order of their arrival, and one that has to wait keeps the later ones waiting.
- A request also waits until the processes of groups that were queued here before it have started. Their peers may be
  running on the gang's other nodes, and then the gang and the group would each keep a node that the other waits for.
- A grant says whether such a process has been queued here since, so that the gang's owner can give way to it.
- On a gang's first node, its task takes the lease over. On the others, the lease stays here until the request is gone.
"""

from collections.abc import Callable

from msgspec.structs import replace

from covey.core.events import ResourceLease
from covey.core.launcher.allocator import NodeAllocator
from covey.model.nodes import Hardware, Node
from covey.model.task_spec import Block, GangMember, Needs
from covey.model.tree_messages import GangGrant, GangGrants, GangRequest

GangKey = tuple[int, int]
"""A gang's id and epoch."""


def member_of(node: str, host: str, hardware: Hardware, lease: ResourceLease, ranks: int) -> GangMember:
    """Describe a lease by the CPUs and the devices behind it."""
    cpus = tuple([hardware.cpus[core] for core in lease.cores]) if hardware.cpus else ()
    gpus = tuple([hardware.gpus[device] for device in lease.gpus]) if hardware.gpus else ()
    return GangMember(node, host, ranks, len(lease.cores), cpus, gpus, hardware.vendor)


class GangReservations:
    """The requests that one node has from gangs, and what it has granted them."""

    def __init__(self, node: Node, hardware: Hardware, allocator: NodeAllocator) -> None:
        self.requests: dict[GangKey, GangRequest] = {}  # the oldest first
        self.grants: dict[GangKey, GangGrant] = {}
        self.leases: dict[GangKey, ResourceLease] = {}  # but for those that a task has taken over
        self.has_news = False  # The grants have changed since they were last reported.
        self._processes_ahead: dict[GangKey, list[Block]] = {}  # by request
        self._node = node
        self._hardware = hardware
        self._allocator = allocator

    def replace_requests(self, requests: list[GangRequest], queued_processes: list[Block]) -> list[GangKey]:
        """Take a new list of requests, and return the gangs that are no longer on it.

        `queued_processes` are the processes of groups that wait on this node. They go before the requests that are new.
        """
        wanted = {(request.id, request.epoch): request for request in requests}
        gone = [key for key in self.requests if key not in wanted]
        for key in gone:
            del self.requests[key]
            if self.grants.pop(key, None):
                self.has_news = True
            if lease := self.leases.pop(key, None):
                self._allocator.release(lease)
        self.requests |= wanted
        self._processes_ahead = {key: self._processes_ahead.get(key, queued_processes) for key in wanted}
        return gone

    def grant_in_order(self, try_to_start: Callable[[Block], bool]) -> Needs | None:
        """Grant requests until one has to wait, and return the needs of that one, or of the process that it waits for.

        `try_to_start` starts a process of a group if that fits, and tells whether it has left the queue.
        """
        for key, request in self.requests.items():
            if key in self.grants:
                continue
            for process in self._processes_ahead[key]:
                if not try_to_start(process):
                    return process.template.needs
            lease = self._allocator.allocate(request.needs)
            if lease is None:
                return request.needs
            member = member_of(self._node.name, self._node.host, self._hardware, lease, request.needs.ranks)
            self.leases[key] = lease
            self.grants[key] = GangGrant(request.id, request.epoch, member)
            self.has_news = True
        return None

    def note_queued_processes(self, any_queued: bool) -> None:
        """Let the grants say whether a group's process is waiting on this node."""
        for key, grant in self.grants.items():
            if grant.delays_a_group != any_queued:
                self.grants[key] = replace(grant, delays_a_group=any_queued)
                self.has_news = True

    def take_lease(self, id: int, epoch: int) -> ResourceLease | None:
        """Hand over what is reserved for a gang, for its task to run on."""
        return self.leases.pop((id, epoch), None)

    def take_news(self) -> GangGrants:
        self.has_news = False
        return GangGrants(list(self.grants.values()))
