"""This module is the part of the root's dispatcher that puts the copies of replicated tasks on nodes.

- A task that lacks copies waits in the dispatcher's queue among all others, under a CopyShape. When its turn comes,
  its coordinator says which copies it wants and which nodes they must keep off, and this part chooses the nodes.
- A copy is pinned to its node, so managers and launchers treat it as any other task. The choice is made at the root
  because only the root sees all the copies of a process.
- A node that could start the copy now goes first. A busy one may prefetch it, as it would any other task.
- The copies of groups wait for each other, so no node gets more of them than it can run at once. Like gangs, they
  count only each other as taking room, and a group that lacks room keeps later groups from taking it.
- A copy that waits on a busy node while another could start it is withdrawn. Its task then gets a new one.
"""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import islice
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct
from msgspec.structs import replace

from covey.core.children.record import ChildRecord
from covey.core.manager.load_reports import LoadReports
from covey.core.manager.placement_table import PlacementTable
from covey.core.task_queue import DEPTH, CopyShape, Precedence, TaskQueue, without_copy_shape
from covey.model.nodes import NOTHING, Amounts, Capacity, Node, add_amounts, scale_amounts
from covey.model.task_spec import Block, Failure, Needs, Template
from covey.model.tree_messages import KILLING, WITHDRAWAL, Cancellation

if TYPE_CHECKING:
    from covey.core.policy.routing import Router
    from covey.core.policy.runner import PolicyRunner

OVERSUBSCRIPTION = 32
"""How many processes of a group share one core, where the run will never have a core for each."""

_PREFETCH_FACTOR = 2  # A node may have this many copies for each that it can run.
_REPORT_TIMEOUT = 0.5  # After this, copies are placed without the first load reports, and moved if need be.
_START_SECONDS = 1.0  # A copy may take this long to reach its node and start.


class CopyRequest(Struct, frozen=True):
    """What a coordinator asks of the node for one copy."""

    block: Block  # the replicated task, with the needs of one copy
    scores: Mapping[str, float]  # the nodes that are good enough; higher is better
    sibling_nodes: Collection[str] = ()  # It must keep off these, and keeps off their hosts if it can.
    avoided_nodes: Collection[str] = ()  # It keeps off these if it can.
    oversubscribed: bool = False
    is_essential: bool = False  # A whole group waits for it, so a routing policy cannot put it off.


class NodeChoice(Struct, frozen=True):
    """The node for a copy. The copy is not movable if a routing policy has preferred this node to an idle one."""

    node: str
    is_movable: bool = True


class CopyCoordinator(Protocol):
    """Knows which copies each replicated task should have, and what their outcomes mean."""

    def add_copies(self, block: Block, shape: CopyShape, now: float) -> bool:
        """Place copies of this task, whose turn has come. Tell whether any was placed."""

    def request_for(self, copy_id: int, now: float) -> CopyRequest:
        """Return what would be asked for a copy that took this one's place."""

    def copy_started(self, copy_id: int, now: float) -> None: ...

    def copy_ended(self, copy_id: int, value: bytes | None, failure: Failure | None, now: float) -> None: ...


class _Candidate(Struct, frozen=True):
    """A node that has room for a copy."""

    child: ChildRecord
    node: Node
    idle_slots: int  # how many such copies it could start now
    core_share: float


class _Booking(Struct, frozen=True):
    """The room that a placed copy takes: a group's as amounts, and any other's as a place in its node's order."""

    node: str
    group_amounts: Amounts | None
    precedence: Precedence


def group_slots(capacity: Capacity, needs: Needs, oversubscribed: bool, used: Amounts = NOTHING) -> int:
    """Return how many more copies of a group's processes a node can run at once."""
    if not capacity.slots(needs):
        return 0
    cores, gpus, memory = capacity.amounts
    if oversubscribed:
        cores *= OVERSUBSCRIPTION
    return _count_fitting(capacity.demand(needs), (cores, gpus, memory), used)


class CopyPlacer:
    """Chooses nodes for copies. It also stands between the placement table and the root, which never sees a copy."""

    def __init__(
        self,
        coordinator: CopyCoordinator,
        children: Mapping[str, ChildRecord],
        queue: TaskQueue,
        table: PlacementTable,
        load_reports: LoadReports,
        policies: "PolicyRunner | None",
        router: "Router | None",
        clock: Callable[[], float],
    ) -> None:
        self.wants_round = False  # Something has changed that may let a waiting task have a copy.
        self._coordinator = coordinator
        self._children = children
        self._queue = queue
        self._table = table
        self._root = table.listener
        self._load_reports = load_reports
        self._policies = policies
        self._router = router
        self._clock = clock
        self._child_of: dict[str, ChildRecord] = {}  # by node
        self._bookings: dict[int, _Booking] = {}  # by copy
        self._group_use: dict[str, Amounts] = {}  # by node, as are the next two
        self._precedences: dict[str, list[Precedence]] = {}  # sorted
        self._movable: dict[str, dict[int, None]] = {}  # the copies that are not known to have started
        self._withdrawing: dict[int, str] = {}  # by copy, the idle node for whose sake it is withdrawn
        self._await_loads_until = 0.0
        self._a_group_lacks_room = False  # in this round
        self._precedence: Precedence = (0, 0, 0, 0)  # of the task whose turn it is, as is the next
        self._forbids_prefetch = False

    # The queue.

    def enqueue(self, block: Block, shape: CopyShape) -> None:
        """Let tasks wait for the copies that the shape tells of."""
        self._queue.push(replace(block, template=replace(block.template, needs=shape)))
        self.wants_round = True

    def dequeue(self, first: int, end: int) -> None:
        self._queue.remove(first, end)

    def waiting(self) -> Iterator[tuple[CopyShape, Block]]:
        """Yield each shape of replicated tasks that is next in the queue, with its first block."""
        for shape in self._queue.shapes():
            if type(shape) is CopyShape:
                yield shape, without_copy_shape(self._queue.peek(shape))

    def drop_waiting(self, shape: CopyShape) -> list[Block]:
        return [without_copy_shape(block) for block in self._queue.pop_blocks(shape, self._queue.count(shape))]

    def nodes_changed(self) -> None:
        self._child_of.clear()
        self.wants_round = True

    # From the distributor.

    def begin_round(self) -> None:
        self.wants_round = False
        self._a_group_lacks_room = False
        if not self._child_of:
            self._child_of = {name: child for child in self._children.values() for name in child.subtree.nodes}

    def awaits_loads(self, now: float) -> bool:
        """Tell whether it is not yet known which nodes are idle. The managers are asked, if they have not been."""
        if not self._load_reports.are_on:
            self._load_reports.switch(True)
            self._await_loads_until = now + _REPORT_TIMEOUT
        if now < self._await_loads_until and all(child.load.knows_each_node() for child in self._ready_children()):
            self._await_loads_until = now
        return now < self._await_loads_until

    def serve_next(self, shape: CopyShape, now: float) -> bool:
        """Give the first task of this shape its turn, and tell whether it got any copy."""
        head = self._queue.peek(shape)
        self._precedence = self._queue.precedence(shape)
        policies = self._policies
        self._forbids_prefetch = bool(
            policies and policies.forbids_prefetch(self._queue, shape, self._children.values())
        )
        return self._coordinator.add_copies(without_copy_shape(head.part(head.first, head.first + 1)), shape, now)

    def review_load_reports(self) -> None:
        """Have the nodes' loads reported while there are copies, and no longer."""
        if self._bookings and not self._load_reports.are_on:  # They are an earlier root's.
            self._load_reports.switch(True)
        elif self._load_reports.are_on and not self._bookings and not any(self.waiting()):
            self._load_reports.switch(False)

    def _ready_children(self) -> list[ChildRecord]:
        return [child for child in self._children.values() if child.is_ready]

    # Choosing nodes, in a task's turn.

    def has_room(self, request: CopyRequest, now: float) -> bool:
        return any(self._candidates(request, request.scores, now))

    def could_use(self, name: str, template: Template) -> bool:
        """Tell whether a copy could go to this node now, if the node had room."""
        child = self._child_of.get(name)
        return child is not None and child.is_ready and can_run(child.subtree.nodes[name], template, self._clock())

    def claim_room_for_group(self, request: CopyRequest, size: int, now: float) -> bool:
        """Tell whether each process of a new group can have a copy. If not, no later group starts in this round."""
        if self._a_group_lacks_room:
            return False
        candidates = list(self._candidates(request, request.scores, now))
        has_room = sum(self._group_room(each.node, request) for each in candidates) >= size
        # Where tasks keep their order at the root, a group too must wait there until a node could start it.
        is_due = any(each.idle_slots or self._may_prefetch(each.child) for each in candidates)
        self._a_group_lacks_room = not (has_room and is_due)
        return has_room and is_due

    def choose_node(self, request: CopyRequest, now: float) -> NodeChoice | None:
        """Return the best node that has room, in the child that the routing policy picks, if the run has one."""
        candidates = list(self._candidates(request, request.scores, now))
        if not candidates:
            return None
        best = self._best(candidates, request)
        if not self._router:
            return NodeChoice(best.node.name)
        child = self._ask_router(self._router, request, candidates, now)
        if child is None:
            return NodeChoice(best.node.name) if request.is_essential else None
        chosen = self._best([each for each in candidates if each.child is child], request)
        return NodeChoice(chosen.node.name, is_movable=bool(chosen.idle_slots) or not best.idle_slots)

    def _ask_router(
        self, router: "Router", request: CopyRequest, candidates: list[_Candidate], now: float
    ) -> ChildRecord | None:
        able = {child for child, _ in self._eligible(request, request.scores, now)}
        idle_slots: dict[ChildRecord, int] = {}
        for each in candidates:
            idle_slots[each.child] = idle_slots.get(each.child, 0) + each.idle_slots
        return router.choose_for_copy(request.block, able, idle_slots, now)

    def _best(self, candidates: list[_Candidate], request: CopyRequest) -> _Candidate:
        if len(candidates) == 1:
            return candidates[0]
        siblings = [name for name in request.sibling_nodes if name in self._child_of]
        sibling_hosts = [self._child_of[name].subtree.nodes[name].host for name in siblings]

        def drawbacks(candidate: _Candidate) -> tuple[bool, bool, int, float, float]:
            name = candidate.node.name
            return (
                name in request.avoided_nodes,
                not candidate.idle_slots,
                sibling_hosts.count(candidate.node.host),
                -round(request.scores[name], 1),  # Hosts that differ by less than measurements do are filled evenly.
                self._group_core_share(candidate.node) if request.oversubscribed else candidate.core_share,
            )

        return min(candidates, key=drawbacks)

    def _eligible(self, request: CopyRequest, names: Collection[str], now: float) -> Iterator[tuple[ChildRecord, Node]]:
        """Yield those of these nodes that could run the copy if they were idle, each with its child of the root."""
        template = request.block.template
        for name in names:
            child = self._child_of.get(name)
            if child and child.is_ready and name not in request.sibling_nodes:
                node = child.subtree.nodes[name]
                if node.state == "up" and can_run(node, template, now):
                    yield child, node

    def _candidates(self, request: CopyRequest, names: Collection[str], now: float) -> Iterator[_Candidate]:
        """Yield those of these nodes that could start the copy now, or may prefetch it."""
        template = request.block.template
        for child, node in self._eligible(request, names, now):
            assert node.capacity
            used = child.load.used_on(node.name)
            idle_slots = _count_fitting(node.capacity.demand(template.needs), node.capacity.amounts, used)
            if _is_of_group(template):
                has_room = self._group_room(node, request) > 0
            else:
                has_room = idle_slots > 0 or self._has_prefetch_room(child, node, template.needs)
            if has_room:
                yield _Candidate(child, node, idle_slots, used[0] / node.capacity.cores)

    def _group_room(self, node: Node, request: CopyRequest) -> int:
        assert node.capacity
        used = self._group_use.get(node.name, NOTHING)
        return group_slots(node.capacity, request.block.template.needs, request.oversubscribed, used)

    def _group_core_share(self, node: Node) -> float:
        """Return how full of groups a node is. Oversubscribed copies release their cores, so its load does not tell."""
        assert node.capacity
        return self._group_use.get(node.name, NOTHING)[0] / node.capacity.cores

    def _has_prefetch_room(self, child: ChildRecord, node: Node, needs: Needs) -> bool:
        """Only the copies that go before this one count, or a task would have to wait for those that it outranks."""
        assert node.capacity
        ahead = bisect_left(self._precedences.get(node.name, ()), self._precedence)
        return ahead < _PREFETCH_FACTOR * node.capacity.slots(needs) and self._may_prefetch(child)

    def _may_prefetch(self, child: ChildRecord) -> bool:
        """Where other tasks wait below the root, a copy must wait there too, or it would come after them all."""
        return not self._forbids_prefetch or child.load.has_unpinned_backlog()

    # Placed copies.

    def assign(self, block: Block, choice: NodeChoice) -> None:
        """Hand down a copy that is pinned to the chosen node."""
        self.adopt(block, choice)
        self._table.assign(self._child_of[choice.node], block)

    def adopt(self, block: Block, choice: NodeChoice) -> None:
        """Count the room that a copy takes. An earlier root may have handed it down."""
        name = choice.node
        amounts = None
        if _is_of_group(block.template):
            needs = block.template.needs
            amounts = needs.cores, needs.gpus, needs.memory
            self._group_use[name] = add_amounts((self._group_use.get(name, NOTHING), amounts))
        else:
            insort(self._precedences.setdefault(name, []), self._precedence)
        self._bookings[block.first] = _Booking(name, amounts, self._precedence)
        if choice.is_movable:
            self._movable.setdefault(name, {})[block.first] = None

    def forget(self, copy_id: int) -> None:
        """Free the room of a copy that has ended, or is about to be killed."""
        self._pin(copy_id)
        booking = self._bookings.pop(copy_id, None)
        if booking is None:
            return
        self.wants_round = True
        if booking.group_amounts:
            freed = scale_amounts(booking.group_amounts, -1)
            self._group_use[booking.node] = add_amounts((self._group_use[booking.node], freed))
        else:
            precedences = self._precedences[booking.node]
            del precedences[bisect_left(precedences, booking.precedence)]

    def kill(self, copy_ids: list[int]) -> None:
        self._table.cancel([(id, id + 1) for id in copy_ids], KILLING)

    def release_cores(self, copy_ids: list[int]) -> None:
        self._table.release_cores([(id, id + 1) for id in copy_ids])
        self.wants_round = True

    def _pin(self, copy_id: int) -> None:
        """Note that a copy will not be moved."""
        self._withdrawing.pop(copy_id, None)
        booking = self._bookings.get(copy_id)
        if booking and booking.node in self._movable:
            self._movable[booking.node].pop(copy_id, None)
            if not self._movable[booking.node]:
                del self._movable[booking.node]

    # Taking copies back.

    def take_back(self, now: float) -> None:
        """Withdraw the copies that wait on a busy node while another could start them."""
        if not self._movable or (self._router and not self._router.takes_back):
            return
        idle_nodes = [name for name in self._child_of if self._has_idle_core(name)]
        if not idle_nodes:
            return
        promised = Counter(self._withdrawing.values())
        for name in [name for name in self._movable if self._is_overloaded(name)]:
            # The newest copies are the likeliest to be waiting. One that has started ignores its withdrawal.
            for copy_id in list(islice(reversed(self._movable[name]), DEPTH)):
                target = self._idle_node_for(copy_id, idle_nodes, promised, now)
                if target:
                    self._pin(copy_id)
                    self._withdrawing[copy_id] = target
                    promised[target] += 1
                    self._table.cancel([(copy_id, copy_id + 1)], WITHDRAWAL)

    def _idle_node_for(self, copy_id: int, idle_nodes: list[str], promised: Counter[str], now: float) -> str | None:
        request = self._coordinator.request_for(copy_id, now)
        if request.oversubscribed:
            return None
        good = [name for name in idle_nodes if name in request.scores and name not in request.avoided_nodes]
        for candidate in self._candidates(request, good, now):
            if candidate.idle_slots > promised[candidate.node.name]:
                return candidate.node.name
        return None

    def _has_idle_core(self, name: str) -> bool:
        child = self._child_of[name]
        capacity = child.subtree.nodes[name].capacity
        return capacity is not None and child.load.used_on(name)[0] < capacity.cores

    def _is_overloaded(self, name: str) -> bool:
        child = self._child_of.get(name)
        capacity = child.subtree.nodes[name].capacity if child else None
        if not child or not capacity:
            return False
        return any(used > total for used, total in zip(child.load.used_on(name), capacity.amounts, strict=True))

    # From the placement table.

    def started(self, block: Block, first: int, end: int) -> None:
        if block.template.origin:
            self._pin(first)
            self._coordinator.copy_started(first, self._clock())
        else:
            self._root.started(block, first, end)

    def done(self, block: Block, first: int, end: int, values: list[bytes] | None) -> None:
        if block.template.origin:
            self._coordinator.copy_ended(first, values[0] if values else b"", None, self._clock())
        else:
            self._root.done(block, first, end, values)

    def failed(
        self, block: Block, first: int, end: int, failure: Failure, cancellation: Cancellation | None, streak: int
    ) -> None:
        shape = block.template.needs
        if block.template.origin:
            self._coordinator.copy_ended(first, None, failure, self._clock())
        # A task that has had copies is its coordinator's to end, even if it was cancelled while it waited for more.
        elif type(shape) is not CopyShape or shape.stage == "new":
            self._root.failed(without_copy_shape(block), first, end, failure, cancellation, streak)


def can_run(node: Node, template: Template, now: float) -> bool:
    """Tell whether a node is allowed and large enough for a copy, and has the time left for it."""
    needs = template.needs
    if not node.capacity or (needs.only and node.name not in needs.only):
        return False
    if node.ends is not None and now + template.least_seconds + _START_SECONDS >= node.ends:
        return False
    return node.capacity.slots(needs) > 0


def _is_of_group(template: Template) -> bool:
    return template.copies is not None and template.copies.size > 0


def _count_fitting(demand: Amounts, total: Amounts, used: Amounts) -> int:
    """Return how many times a demand fits in what is not used. Every demand has cores."""
    count = (total[0] - used[0]) // demand[0]
    for resource in (1, 2):
        if demand[resource]:
            count = min(count, (total[resource] - used[resource]) // demand[resource])
    return max(count, 0)
