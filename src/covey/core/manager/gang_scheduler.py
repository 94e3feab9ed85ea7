"""This module runs a manager's gangs: the tasks that have several nodes, or whole ones.

- The lowest manager that can fit a gang owns it. It chooses the nodes, and asks each launcher to reserve its member's
  resources. When all have granted that, it sends the task to the first of them, with the list of members.
- From when its reservations are asked for, a gang is placed with the child that leads to its first member.
- Requests are sent as whole lists, and so are grants. Whatever is lost or restarted, the next list mends it.
- Launchers grant requests in the order of their arrival. All requests of a gang leave a manager in one turn, so two
  gangs arrive in the same order wherever they meet, and cannot each keep a part that the other waits for.
- A gang loses its reservations when it ends or a member fails. A launcher stops a task whose reservation has gone.
- A gang that has waited long with only some of its reservations gives them up, if one of them keeps a group's process
  from starting. That process's peers may have the node that the gang lacks. The root then hands the gang out anew.
"""

from collections import Counter
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from covey.core.children.record import ChildRecord
from covey.core.manager.gang_planning import Gang, GangPlanner, requests_for
from covey.core.manager.placement_table import Placement, PlacementTable
from covey.core.task_queue import TaskQueue
from covey.model.gangs import count_slots
from covey.model.nodes import NOTHING, Amounts, Node, add_amounts
from covey.model.task_notes import Listing, held_on_nodes, left_for
from covey.model.task_spec import Block, Failure, GangPlacement, Needs
from covey.model.tree_messages import AuditReply, GangGrant, GangRequest, GangRequests

_MEMBER_LOST = Failure("lost", "a node of its gang was lost")
_GAVE_WAY = Failure("lost", "it gave its nodes up to a group")
_SHUT_OUT = Failure("lost", "an actor or a service has taken its place on a node")
_GIVE_WAY_SECONDS = 5.0
_CACHED_SHAPES = 4096

_GrantKey = tuple[int, int, str]
"""A gang's id and epoch, and a member's node."""


class GangScheduler:
    """Forms the gangs that a dispatcher owns, and relays the requests and grants of those that are owned above it."""

    def __init__(self, name: str, children: Mapping[str, ChildRecord], table: PlacementTable, backfill: bool) -> None:
        self.owned: dict[int, Gang] = {}  # by id
        self.requests: dict[GangRequest, None] = {}  # its own and those from above, the oldest first
        self.has_unsent_requests = False  # The children's lists may differ from `requests`.
        self._name = name
        self._children = children
        self._table = table
        self._backfill = backfill
        self._holders: list[Listing] = []  # the actors and services that have started
        self._sent: dict[ChildRecord, set[GangRequest]] = {}  # as each child was last told, or has last said
        self._counted: dict[ChildRecord, list[GangRequest]] = {}  # as they stand in each child's load
        self._grants: dict[ChildRecord, dict[_GrantKey, GangGrant]] = {}
        self._child_of: dict[str, ChildRecord] = {}  # by node
        self._surveyed: list[tuple[ChildRecord, int]] = []  # the subtrees' versions, when the next two were found
        self._usable_nodes: list[Node] = []
        self._fits: dict[Needs, bool] = {}
        self._last_attempt: object = None  # all that `form` depends on, as it was when that last found nothing more

    # Gangs that are owned above.

    def pass_on(self, block: Block) -> None:
        """Send a gang that has all its grants on toward its first member."""
        assert block.gang
        child = self._child_toward(block.gang.members[0].node)
        if child.is_ready:
            self._table.put(block.first, block.end, Placement(child, block, is_gang=True))
            child.link.assign(block, self._table.contexts)
        else:
            self._table.listener.failed(block, block.first, block.end, _MEMBER_LOST, None, 0)

    def inherit(self, requests: list[GangRequest]) -> None:
        """Replace the requests from above. Those that stay keep their places in the order."""
        wanted = dict.fromkeys(requests)
        kept = [request for request in self.requests if request.owner == self._name or request in wanted]
        self.requests = dict.fromkeys(kept) | wanted
        self.has_unsent_requests = True

    def inherited_requests(self) -> list[GangRequest]:
        return [request for request in self.requests if request.owner != self._name]

    def inherited_grants(self) -> list[GangGrant]:
        """Return the grants that have come for the requests from above."""
        return self._grants_for(self.inherited_requests())

    # What the children say.

    def accept_grants(self, child: ChildRecord, grants: Iterable[GangGrant]) -> None:
        self._grants[child] = {(grant.id, grant.epoch, grant.member.node): grant for grant in grants}

    def forget_grants(self, child: ChildRecord) -> None:
        self._grants.pop(child, None)

    def forget_child(self, child: ChildRecord) -> None:
        self.forget_grants(child)
        self._sent.pop(child, None)

    def accept_audit_reply(self, child: ChildRecord, reply: AuditReply) -> None:
        self._sent[child] = set(reply.gang_requests)
        self.has_unsent_requests = True
        self.accept_grants(child, reply.gang_grants)

    def true_cause(self, id: int, failure: Failure) -> Failure:
        """Return a gang's failure as a loss, if one of its nodes has gone.

        Ranks may notice that one of them has gone before any heartbeat is missed for long.
        """
        gang = self.owned.get(id)
        if gang and failure.cause != "unfit" and not self._has_all_nodes(gang):
            return replace(_MEMBER_LOST, node=failure.node)
        return failure

    # After a restart.

    def forget_all(self) -> None:
        self.owned = {}
        self.requests = {}
        self.has_unsent_requests = True

    def recover(self, reply: AuditReply, now: float) -> None:
        """Take up the requests from above, and the running gangs of its own, that a child tells of."""
        for request in reply.gang_requests:
            if request.owner != self._name:
                self.requests[request] = None
        for block in reply.blocks:
            if block.gang and block.gang.owner == self._name:
                ranks = {member.node: member.ranks for member in block.gang.members}
                self._add(Gang(block, requests_for(block, ranks, self._name), now, "sent"))

    # Its own gangs.

    def avoid_holdings(self, holders: list[Listing]) -> None:
        """Plan no gang on what these actors and services hold, since it would never be granted."""
        self._holders = holders
        self._last_attempt = None

    def _held_for_good(self) -> dict[str, Amounts]:
        """Return what they hold of each node, but for those that are gangs here, whose requests count already."""
        requested = {request.id for request in self.requests}
        return held_on_nodes(listing for listing in self._holders if listing.id not in requested)

    def _fits_beside_holders(self, needs: Needs) -> bool:
        held = held_on_nodes(self._holders)
        nodes = (node for node in self._usable_nodes if not needs.only or node.name in needs.only)
        left = (left_for(needs, node.capacity, held.get(node.name, NOTHING)) for node in nodes if node.capacity)
        return bool(count_slots(needs, Counter(filter(None, left))))

    def _is_shut_out(self, gang: Gang) -> bool:
        """Tell whether an actor or a service that has started meanwhile keeps one of a gang's grants from coming."""
        held = held_on_nodes(self._holders)
        for request in gang.requests:
            capacity = self._child_toward(request.node).subtree.nodes[request.node].capacity
            if capacity and request.node in held:
                left = left_for(request.needs, capacity, held[request.node])
                if not left or not left.slots(request.needs):
                    return True
        return False

    def could_fit(self, needs: Needs) -> bool:
        """Tell whether the nodes that are up could run such a gang, if they were idle."""
        self._survey()
        return self._fits_surveyed(needs)

    def form(self, queue: TaskQueue, shapes: set[Needs], now: float) -> None:
        """Take gangs of these shapes from the queue, as far as there is room, and ask for their reservations."""
        self._survey()
        shapes = {needs for needs in shapes if self._fits_surveyed(needs)}
        if self._holders:
            shapes = set(filter(self._fits_beside_holders, shapes))
        if not shapes or self._last_attempt == (self._surveyed, shapes, queue.version, list(self.requests)):
            return
        nodes = sorted(self._usable_nodes, key=lambda node: self._child_toward(node.name).load.core_share)
        planner = GangPlanner(
            self._name, nodes, self.requests, self.owned.values(), self._backfill, self._held_for_good()
        )
        while gang := planner.take_next(queue, shapes, now):
            self._add(gang)
            first_child = self._child_toward(gang.requests[0].node)
            self._table.put(gang.block.first, gang.block.end, Placement(first_child, gang.block, is_gang=True))
        self._last_attempt = self._surveyed, shapes, queue.version, list(self.requests)

    def review(self, paused: bool, now: float) -> None:
        """Send off the gangs that have all their grants, and drop those that have ended or never will start."""
        for id, gang in list(self.owned.items()):
            placement = self._table.entries.at(id)
            members = self._members(gang)
            if not placement or not placement.child or placement.block.epoch != gang.block.epoch:
                self._drop(gang)
            elif gang.state == "sent":
                if members is None:
                    self._drop(gang)
            elif placement.cancellation or not self._has_all_nodes(gang):
                self._drop(gang)
                self._table.fail(id, id + 1, placement, _MEMBER_LOST)
            elif members and not paused:
                gang.mark_sent()
                placement.child.link.assign(replace(gang.block, gang=members), self._table.contexts)
            elif members is None and self._must_give_way(gang, now):
                self._drop(gang)
                self._table.fail(id, id + 1, placement, _GAVE_WAY)
            elif members is None and self._holders and self._is_shut_out(gang):
                self._drop(gang)
                self._table.fail(id, id + 1, placement, _SHUT_OUT)

    def _must_give_way(self, gang: Gang, now: float) -> bool:
        """Tell whether a gang that lacks some of its grants may be in a deadlock with a group."""
        if now < gang.formed_at + _GIVE_WAY_SECONDS:
            return False
        return any(grant.delays_a_group for grant in self._grants_for(gang.requests))

    def send_requests(self) -> None:
        """Count each child's requests as its load, and tell it its list if that has changed."""
        self.has_unsent_requests = False
        lists: dict[ChildRecord, list[GangRequest]] = {}
        for request in self.requests:
            lists.setdefault(self._child_toward(request.node), []).append(request)
        for child in self._children.values():
            requests = lists.get(child, [])
            if requests != self._counted.get(child, []):
                self._count_as_load(child, requests)
            if child.pending_audit is None and set(requests) != self._sent.get(child, set()):
                self._sent[child] = set(requests)
                child.link.send(GangRequests(requests))

    def _count_as_load(self, child: ChildRecord, requests: list[GangRequest]) -> None:
        demands = []
        for request in requests:
            capacity = child.subtree.nodes[request.node].capacity
            assert capacity
            demands.append(capacity.demand(request.needs))
        child.load.reserve_for_gangs(add_amounts(demands))
        self._counted[child] = requests

    def _add(self, gang: Gang) -> None:
        if earlier := self.owned.get(gang.block.first):
            self._drop(earlier)
        self.owned[gang.block.first] = gang
        self.requests.update(dict.fromkeys(gang.requests))
        self.has_unsent_requests = True

    def _drop(self, gang: Gang) -> None:
        del self.owned[gang.block.first]
        for request in gang.requests:
            del self.requests[request]
        self.has_unsent_requests = True

    def _members(self, gang: Gang) -> GangPlacement | None:
        """Return the gang's members once all have granted their reservations, and for as long as all keep them."""
        grants = self._grants_for(gang.requests)
        if len(grants) < len(gang.requests):
            return None
        return GangPlacement(self._name, tuple(grant.member for grant in grants))

    def _grants_for(self, requests: list[GangRequest]) -> list[GangGrant]:
        found = []
        for request in requests:
            grants = self._grants.get(self._child_toward(request.node), {})
            if grant := grants.get((request.id, request.epoch, request.node)):
                found.append(grant)
        return found

    def _has_all_nodes(self, gang: Gang) -> bool:
        for request in gang.requests:
            child = self._child_toward(request.node)
            if not child.is_ready or child.subtree.nodes[request.node].state != "up":
                return False
        return True

    # The nodes.

    def _child_toward(self, node: str) -> ChildRecord:
        if node not in self._child_of:
            self._child_of = {name: child for child in self._children.values() for name in child.subtree.nodes}
        return self._child_of[node]

    def _survey(self) -> None:
        """List the nodes that gangs can use. A pilot's nodes are left out, since only its own manager combines them."""
        children = [child for child in self._children.values() if child.is_ready and not child.is_dynamic]
        versions = [(child, child.subtree.version) for child in children]
        if versions != self._surveyed or len(self._fits) > _CACHED_SHAPES:
            nodes = (node for child in children for node in child.subtree.nodes.values())
            self._usable_nodes = [node for node in nodes if node.capacity and node.state == "up"]
            self._surveyed = versions
            self._fits = {}

    def _fits_surveyed(self, needs: Needs) -> bool:
        if needs not in self._fits:
            allowed = (node for node in self._usable_nodes if not needs.only or node.name in needs.only)
            self._fits[needs] = bool(count_slots(needs, Counter(node.capacity for node in allowed if node.capacity)))
        return self._fits[needs]
