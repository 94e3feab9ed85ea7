"""This module chooses, in the root's dispatcher, the node for a copy of a replicated task.

- A node that could start the copy now goes first, by the dispatcher's own count of what each node has. A busy one may
  prefetch the copy, as it would any other task. The more copies it has ended lately, the more it may prefetch.
- The run's routing policy, if it has one, picks the child. Among that child's nodes, the best score wins.
- The copies of groups wait for each other, so no node gets more of them than it can run at once. Like gangs, they
  count only each other as taking room, and a group that lacks room keeps later groups from taking it.
"""

import math
from bisect import bisect_left, insort
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from operator import attrgetter
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from covey.core.children.record import ChildRecord
from covey.core.children.subtree import START_SECONDS
from covey.core.task_queue import Precedence
from covey.model.nodes import NOTHING, Amounts, Capacity, Node, add_amounts, scale_amounts
from covey.model.task_spec import Block, Needs

if TYPE_CHECKING:
    from covey.core.policy.routing import Router

OVERSUBSCRIPTION = 32
"""How many processes of a group share one core, where the run will never have a core for each."""

_PREFETCH_FACTOR = 2  # A node may have this many copies for each that it can run.
_WINDOW_SECONDS = 0.25  # Or else it may have about as many waiting as it gets through in this time.
_CACHED_SHAPES = 256
_DRAWBACKS = attrgetter("drawbacks")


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
    room: int = 1  # for so many such copies, each of another task


class _Option(Struct, frozen=True):
    """A node that is up and could run copies of some shape, with what is worth working out only once."""

    name: str
    host: str
    child: ChildRecord
    total: Amounts
    demand: Amounts  # of one copy
    slots: int
    latest_end: float


class _Candidate(Struct, frozen=True):
    """A node that has room for a copy."""

    option: _Option
    idle_slots: int  # how many such copies it could start now
    drawbacks: tuple[bool, float, float]  # whether it is busy, its score negated, and how much of it is taken


class _Ranking(Struct, frozen=True):
    """The nodes that have had room for copies of one kind in this round."""

    candidates: list[_Candidate]  # The best comes first. Any may have been given tasks since it was put in its place.
    hosts: set[str]


class _Booking(Struct, frozen=True):
    """The room that a placed copy takes: a group's as amounts, and any other's as a place in its node's order."""

    node: str
    group_amounts: Amounts | None
    precedence: Precedence


class NodeChooser:
    """Finds room for copies, and counts the room that the placed ones take."""

    def __init__(self, children: Mapping[str, ChildRecord], router: "Router | None") -> None:
        self._children = children
        self._router = router
        self._launchers: dict[str, tuple[ChildRecord, Node]] | None = None  # by name, each with the child above it
        self._options: dict[Needs, dict[str, _Option]] = {}
        self._bookings: dict[int, _Booking] = {}  # by copy
        self._group_use: dict[str, Amounts] = {}  # by node, as is the next
        self._precedences: dict[str, list[Precedence]] = {}  # sorted
        self._a_group_lacks_room = False  # in this round
        self._precedence: Precedence = (0, 0, 0, 0)  # of the task whose turn it is, as is the next
        self._forbids_prefetch = False
        self._full_nodes: dict[int, set[str]] = {}  # by the cores of a copy; it holds for the rest of the round
        self._rankings: dict[object, _Ranking] = {}  # by kind of copy; so do these
        self._successes: dict[str, tuple[float, float]] = {}  # by node, a count that decays, and when it held

    def nodes_changed(self) -> None:
        self._launchers = None
        self._options.clear()
        self._forget_loads()

    def begin_round(self) -> None:
        """Note that the dispatcher goes through its queue from the front again."""
        self._a_group_lacks_room = False
        self._forget_loads()

    def begin_turn(self, precedence: Precedence, forbids_prefetch: bool) -> None:
        """Note whose turn it is. The requests that follow are for that task."""
        if precedence < self._precedence:  # A node that was full for a later task may have room for this one.
            self._forget_loads()
        self._precedence = precedence
        self._forbids_prefetch = forbids_prefetch

    def _forget_loads(self) -> None:
        self._full_nodes.clear()
        self._rankings.clear()

    # The room that copies take.

    @property
    def node_count(self) -> int:
        return len(self._survey()) or 1

    @property
    def has_copies(self) -> bool:
        return bool(self._bookings)

    def book(self, copies: Block, node: str) -> None:
        amounts = None
        if copies.template.group_size:  # A group's copies come one by one.
            needs = copies.template.needs
            amounts = needs.cores, needs.gpus, needs.memory
            self._group_use[node] = add_amounts((self._group_use.get(node, NOTHING), amounts))
        else:
            precedences = self._precedences.setdefault(node, [])
            position = bisect_left(precedences, self._precedence)
            precedences[position:position] = [self._precedence] * copies.count
        self._bookings.update(dict.fromkeys(range(copies.first, copies.end), _Booking(node, amounts, self._precedence)))

    def release(self, copy_id: int) -> None:
        booking = self._bookings.pop(copy_id)
        self._forget_loads()
        if booking.group_amounts:
            freed = scale_amounts(booking.group_amounts, -1)
            self._group_use[booking.node] = add_amounts((self._group_use[booking.node], freed))
        else:
            precedences = self._precedences[booking.node]
            del precedences[bisect_left(precedences, booking.precedence)]

    def node_of(self, copy_id: int) -> str | None:
        booking = self._bookings.get(copy_id)
        return booking.node if booking else None

    def note_successes(self, node: str, count: int, now: float) -> None:
        self._successes[node] = self._recent_successes(node, now) + count, now

    def _recent_successes(self, node: str, now: float) -> float:
        """Return about how many copies a node has ended in the last window."""
        count, since = self._successes.get(node, (0.0, now))
        return count * math.exp((since - now) / _WINDOW_SECONDS)

    # Choosing, in a task's turn.

    def has_room(self, request: CopyRequest, now: float) -> bool:
        return bool(self._candidates(request, request.scores, now))

    def could_use(self, request: CopyRequest, name: str, now: float) -> bool:
        """Tell whether the copy could go to this node, if the node had room."""
        return bool(self._eligible(request, [name], now))

    def claim_room_for_group(self, request: CopyRequest, size: int, now: float) -> bool:
        """Tell whether each process of a new group can have a copy. If not, no later group starts in this round."""
        if self._a_group_lacks_room:
            return False
        candidates = self._candidates(request, request.scores, now)
        has_room = sum(self._group_room(each.option, request) for each in candidates) >= size
        # Where tasks keep their order at the root, a group too must wait there until a node could start it.
        is_due = any(each.idle_slots or self._may_prefetch(each.option.child) for each in candidates)
        self._a_group_lacks_room = not (has_room and is_due)
        return has_room and is_due

    def choose(self, request: CopyRequest, now: float) -> NodeChoice | None:
        """Return the best node that has room, in the child that the routing policy picks, if the run has one."""
        candidates = self._candidates(request, request.scores, now) if self._router else self._shortlist(request, now)
        if not candidates:
            return None
        best = self._best(candidates, request)
        if not self._router:
            return NodeChoice(best.option.name, room=self._room_for_cohort(best, request, now))
        child = self._ask_router(self._router, request, candidates, now)
        if child is None:
            return NodeChoice(best.option.name) if request.is_essential else None
        chosen = self._best([each for each in candidates if each.option.child is child], request)
        return NodeChoice(chosen.option.name, is_movable=bool(chosen.idle_slots) or not best.idle_slots)

    def _ask_router(
        self, router: "Router", request: CopyRequest, candidates: list[_Candidate], now: float
    ) -> ChildRecord | None:
        able = {option.child for option in self._eligible(request, request.scores, now)}
        idle_slots: dict[ChildRecord, int] = {}
        for each in candidates:
            idle_slots[each.option.child] = idle_slots.get(each.option.child, 0) + each.idle_slots
        return router.choose_for_copy(request.block, able, idle_slots, now)

    def _best(self, candidates: list[_Candidate], request: CopyRequest) -> _Candidate:
        if len(candidates) == 1:
            return candidates[0]
        sibling_hosts = self._hosts_of(request.sibling_nodes)

        def drawbacks(candidate: _Candidate) -> tuple[bool, bool, int, object]:
            option = candidate.option
            is_avoided = option.name in request.avoided_nodes
            return is_avoided, not candidate.idle_slots, sibling_hosts.count(option.host), candidate.drawbacks

        return min(candidates, key=drawbacks)

    def _hosts_of(self, names: Iterable[str]) -> list[str]:
        launchers = self._survey()
        return [launchers[name][1].host for name in names if name in launchers]

    def _shortlist(self, request: CopyRequest, now: float) -> list[_Candidate]:
        """Return some nodes that have room, and the best among them. Not every copy must look at every node."""
        ranking = self._ranking_for(request, now)
        sibling_hosts = self._hosts_of(request.sibling_nodes)
        fewest = (
            min(map(sibling_hosts.count, ranking.hosts), default=0) if len(ranking.hosts) <= len(sibling_hosts) else 0
        )
        ranked = ranking.candidates
        shortlist = []
        position = 0
        while position < len(ranked):
            option = ranked[position].option
            candidate = self._as_candidate(option, request, now)
            if candidate is None or candidate.drawbacks != ranked[position].drawbacks:
                del ranked[position]
                if candidate:
                    insort(ranked, candidate, lo=position, key=_DRAWBACKS)
                continue
            position += 1
            if option.name not in request.sibling_nodes:
                shortlist.append(candidate)
                if option.name not in request.avoided_nodes and sibling_hosts.count(option.host) <= fewest:
                    break
        return shortlist

    def _ranking_for(self, request: CopyRequest, now: float) -> _Ranking:
        template = request.block.template
        # The nodes that reach one threshold are among those that reach a lower one, so their number tells which.
        kind = template.needs, template.replication, template.least_seconds, len(request.scores)
        key = kind, request.oversubscribed, self._forbids_prefetch
        if key not in self._rankings:
            candidates = self._candidates(replace(request, sibling_nodes=()), request.scores, now)
            self._rankings[key] = _Ranking(
                sorted(candidates, key=_DRAWBACKS), {each.option.host for each in candidates}
            )
        return self._rankings[key]

    def _room_for_cohort(self, candidate: _Candidate, request: CopyRequest, now: float) -> int:
        """Return how many such copies a node may be given at once. That is one, unless its last ones were quick."""
        option = candidate.option
        if request.block.template.group_size or not self._may_prefetch(option.child):
            return 1
        quick = int(self._recent_successes(option.name, now)) - option.slots
        return max(1, min(quick, self._prefetch_room(option, option.slots, now)))

    # Which nodes have room.

    def idle_room(
        self, request: CopyRequest, names: Iterable[str], promised: Mapping[str, int], now: float
    ) -> dict[str, int]:
        """Return how many such copies each of these nodes would take, for those that could start more than promised."""
        good = [name for name in names if name in request.scores]
        return {
            each.option.name: each.idle_slots + self._room_for_cohort(each, request, now) - 1
            for each in self._candidates(replace(request, sibling_nodes=()), good, now)
            if each.idle_slots > promised[each.option.name]
        }

    def idle_cores(self) -> dict[str, int]:
        """Return each node's cores less those that its tasks ask for."""
        return {
            name: node.capacity.cores - child.load.used_on(name)[0]
            for name, (child, node) in self._survey().items()
            if node.capacity
        }

    def is_overloaded(self, name: str, needs: Needs | None = None) -> bool:
        """Tell whether some task must be waiting on this node: for anything, or else for something among `needs`."""
        if name not in self._survey():
            return False
        child, node = self._survey()[name]
        assert node.capacity
        demand = node.capacity.demand(needs) if needs else (1, 1, 1)
        amounts = zip(demand, child.load.used_on(name), node.capacity.amounts, strict=True)
        return any(wanted and used > total for wanted, used, total in amounts)

    def child_above(self, name: str) -> ChildRecord:
        child, _ = self._survey()[name]
        return child

    def _candidates(self, request: CopyRequest, names: Iterable[str], now: float) -> list[_Candidate]:
        """Return those of these nodes that could start the copy now, or may prefetch it."""
        is_of_group = request.block.template.group_size > 0
        full_nodes: set[str] = set()
        if not is_of_group:
            needs = request.block.template.needs
            full_nodes = self._full_nodes.setdefault(needs.cores * (needs.ranks or 1), full_nodes)
            names = [name for name in names if name not in full_nodes]
        candidates = []
        for option in self._eligible(request, names, now):
            if candidate := self._as_candidate(option, request, now):
                candidates.append(candidate)
            elif not is_of_group and self._lacks_cores(option, now):
                full_nodes.add(option.name)
        return candidates

    def _as_candidate(self, option: _Option, request: CopyRequest, now: float) -> _Candidate | None:
        used = option.child.load.used_on(option.name)
        idle_slots = _count_fitting(option.demand, option.total, used)
        if request.block.template.group_size:
            if not self._group_room(option, request):
                return None
        elif not idle_slots and not (
            self._prefetch_room(option, option.slots, now) and self._may_prefetch(option.child)
        ):
            return None
        if request.oversubscribed:  # Such copies release their cores, so the load does not show them.
            used = self._group_use.get(option.name, NOTHING)
        score = round(request.scores[option.name], 1)  # Smaller differences are within the error of measurement.
        return _Candidate(option, idle_slots, (not idle_slots, -score, used[0] / option.total[0]))

    def _eligible(self, request: CopyRequest, names: Iterable[str], now: float) -> list[_Option]:
        """Return those of these nodes that could run the copy if they were idle."""
        template = request.block.template
        options = self._options_for(template.needs)
        earliest_end = now + template.least_seconds
        allowed = [options[name] for name in names if name in options and name not in request.sibling_nodes]
        return [option for option in allowed if option.child.is_ready and earliest_end < option.latest_end]

    def _group_room(self, option: _Option, request: CopyRequest) -> int:
        total = _room_for_groups(option.total, request.oversubscribed)
        return _count_fitting(option.demand, total, self._group_use.get(option.name, NOTHING))

    def _lacks_cores(self, option: _Option, now: float) -> bool:
        """Tell whether a node has no room for a copy with this many cores, whatever else the copy needs."""
        cores, total = option.demand[0], option.total[0]
        used, _, _ = option.child.load.used_on(option.name)
        return used + cores > total and not self._prefetch_room(option, total // cores, now)

    def _prefetch_room(self, option: _Option, slots: int, now: float) -> int:
        """Return how many more copies a busy node may have. A task does not wait for those that it outranks."""
        ahead = bisect_left(self._precedences.get(option.name, ()), self._precedence)
        limit = max(_PREFETCH_FACTOR * slots, slots + int(self._recent_successes(option.name, now)))
        return max(0, limit - ahead)

    def _may_prefetch(self, child: ChildRecord) -> bool:
        # Where other tasks wait below the root, a copy must wait there too, or it would come after them all.
        return not self._forbids_prefetch or child.load.has_unpinned_backlog()

    def _options_for(self, needs: Needs) -> dict[str, _Option]:
        options = self._options.get(needs)
        if options is None:
            if len(self._options) > _CACHED_SHAPES:
                self._options.clear()
            options = self._options[needs] = {}
            for name, (child, node) in self._survey().items():
                capacity = node.capacity
                if capacity and node.state == "up" and (slots := copy_slots(node, needs, oversubscribed=False)):
                    demand = capacity.demand(needs)
                    options[name] = _Option(name, node.host, child, capacity.amounts, demand, slots, latest_end(node))
        return options

    def _survey(self) -> dict[str, tuple[ChildRecord, Node]]:
        if self._launchers is None:
            self._launchers = {
                name: (child, node)
                for child in self._children.values()
                for name, node in child.subtree.nodes.items()
                if node.capacity
            }
        return self._launchers


def copy_slots(node: Node, needs: Needs, oversubscribed: bool) -> int:
    """Return how many copies with these needs a node can run at once."""
    capacity = node.capacity
    if not capacity or (needs.only and node.name not in needs.only):
        return 0
    return _slots_of(capacity, needs, oversubscribed)


@lru_cache(maxsize=_CACHED_SHAPES)  # Most nodes are alike.
def _slots_of(capacity: Capacity, needs: Needs, oversubscribed: bool) -> int:
    if not capacity.slots(needs):
        return 0
    return _count_fitting(capacity.demand(needs), _room_for_groups(capacity.amounts, oversubscribed), NOTHING)


def latest_end(node: Node) -> float:
    """Return by when a copy would have to end if it started at once, for this node to have the time for it."""
    return math.inf if node.ends is None else node.ends - START_SECONDS


def _room_for_groups(total: Amounts, oversubscribed: bool) -> Amounts:
    cores, gpus, memory = total
    return (cores * OVERSUBSCRIPTION, gpus, memory) if oversubscribed else total


def _count_fitting(demand: Amounts, total: Amounts, used: Amounts) -> int:
    """Return how many times a demand fits in what is not used. Every demand has cores."""
    count = (total[0] - used[0]) // demand[0]
    for resource in (1, 2):
        if demand[resource]:
            count = min(count, (total[resource] - used[resource]) // demand[resource])
    return count if count > 0 else 0
