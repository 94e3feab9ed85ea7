"""A manager's tasks that have several nodes, or whole ones.

- The lowest manager that can hold such a task owns it. It chooses the nodes, has each launcher hold its part, and
  when all have granted theirs, sends the task to the first of them with the team.
- Holds are told as whole lists, and so are grants. Whatever is lost or restarted, the next list mends it.
- Launchers grant holds in the order of their arrival. All holds of a task leave a manager in one turn, so two tasks
  arrive in the same order wherever they meet, and cannot each keep a part that the other waits for.
- A task loses its holds when it ends, or when a member fails. A launcher stops a task whose hold has gone.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator

from covey.core.manager.child import ChildRecord
from covey.core.task_queue import TaskQueue
from covey.model.gangs import count_slots, divide, parts_of
from covey.model.nodes import Amounts, Capacity, Node
from covey.model.task_spec import GPU, Block, GangPlacement, Needs
from covey.model.tree_messages import GangGrant, GangRequest, GangRequests

_Taken = dict[str, Amounts]  # by node


class Gang:
    __slots__ = ("block", "due", "holds", "sent")

    def __init__(self, block: Block, holds: list[GangRequest], now: float, sent: bool) -> None:
        self.block, self.holds, self.sent = block, holds, sent
        self.due = now + (block.template.expected or 0)


class Gangs:
    def __init__(self, name: str, children: dict[str, ChildRecord], backfill: bool = True) -> None:
        self._name, self._children, self._backfill = name, children, backfill
        self.own: dict[int, Gang] = {}
        self.holds: dict[GangRequest, None] = {}  # its own, and those from above, the oldest first
        self.stale = False  # the children's lists may differ from that
        self._ways: dict[str, ChildRecord] = {}
        self._surveyed: list[tuple[ChildRecord, int]] = []  # the children, as they were when the next two were found
        self._nodes: list[Node] = []
        self._fits: dict[Needs, bool] = {}
        self._reserved: dict[ChildRecord, list[GangRequest]] = {}
        self._formed: object = None  # all that `form` depends on, as it was when that last found nothing more

    def child_toward(self, node: str) -> ChildRecord:
        if node not in self._ways:
            self._ways = {name: child for child in self._children.values() for name in child.nodes}
        return self._ways[node]

    # From above.

    def inherit(self, holds: list[GangRequest]) -> None:
        wanted = dict.fromkeys(holds)
        self.holds = {hold: None for hold in self.holds if hold.owner == self._name or hold in wanted} | wanted
        self.stale = True

    def inherited(self) -> list[GangRequest]:
        return [hold for hold in self.holds if hold.owner != self._name]

    def grants(self) -> list[GangGrant]:
        """Of the holds from above."""
        return [grant for hold in self.inherited() if (grant := self._grant(hold))]

    def _grant(self, hold: GangRequest) -> GangGrant | None:
        return self.child_toward(hold.node).grants.get((hold.id, hold.epoch, hold.node))

    # After a restart.

    def forget(self) -> None:
        self.own, self.holds, self.stale = {}, {}, True

    def recover(self, blocks: list[Block], holds: Iterable[GangRequest], now: float) -> None:
        self.holds.update((hold, None) for hold in holds if hold.owner != self._name)
        for block in blocks:
            if block.team and block.team.owner == self._name:
                self._add(block, [(member.node, member.ranks) for member in block.team.members], now, sent=True)

    # Its own.

    def _add(self, block: Block, parts: list[tuple[str, int]], now: float, sent: bool) -> Gang:
        holds = self._holds_for(block, parts)
        if block.first in self.own:
            self.drop(self.own[block.first])
        gang = self.own[block.first] = Gang(block, holds, now, sent)
        self.holds.update(dict.fromkeys(holds))
        self.stale = True
        return gang

    def _holds_for(self, block: Block, parts: list[tuple[str, int]]) -> list[GangRequest]:
        booked = zip(parts, parts_of(block.template.needs, (ranks for _, ranks in parts)), strict=True)
        return [GangRequest(block.first, block.epoch, node, self._name, needs) for (node, _), needs in booked]

    def drop(self, gang: Gang) -> None:
        del self.own[gang.block.first]
        for hold in gang.holds:
            del self.holds[hold]
        self.stale = True

    def team(self, gang: Gang) -> GangPlacement | None:
        """Once every member has granted its part, and for as long as all keep it."""
        members = [grant.member for hold in gang.holds if (grant := self._grant(hold))]
        return GangPlacement(self._name, tuple(members)) if len(members) == len(gang.holds) else None

    def is_whole(self, gang: Gang) -> bool:
        ways = ((self.child_toward(hold.node), hold.node) for hold in gang.holds)
        return all(child.ready and child.nodes[node].state == "up" for child, node in ways)

    def could_hold(self, needs: Needs) -> bool:
        self._survey()
        return self._fit(needs)

    def _survey(self) -> None:
        """A pilot's nodes are its own manager's to combine."""
        children = [(child, child.updates) for child in self._children.values() if child.ready and not child.is_pilot]
        if children != self._surveyed or len(self._fits) > 4096:
            nodes = (node for child, _ in children for node in child.nodes.values())
            self._nodes = [node for node in nodes if node.capacity and node.state == "up"]
            self._surveyed, self._fits = children, {}

    def _fit(self, needs: Needs) -> bool:
        if needs not in self._fits:
            allowed = (node for node in self._nodes if not needs.only or node.name in needs.only)
            self._fits[needs] = bool(count_slots(needs, Counter(node.capacity for node in allowed if node.capacity)))
        return self._fits[needs]

    def form(self, queue: TaskQueue, shapes: set[Needs], now: float) -> Iterator[Gang]:
        """Take tasks of these shapes in order until one has no room, and then those that cannot delay it."""
        self._survey()
        shapes = {needs for needs in shapes if self._fit(needs)}
        if not shapes or self._formed == (self._surveyed, shapes, queue.version, list(self.holds)):
            return
        nodes = sorted(self._nodes, key=lambda node: self.child_toward(node.name).busy)
        taken = self._taken({}, self.holds, 1)
        while found := self._next(queue, shapes, nodes, taken, now):
            gang = self._add(queue.pop(found[0], 1), found[1], now, sent=False)
            taken = self._taken(taken, gang.holds, 1)
            yield gang
        self._formed = self._surveyed, shapes, queue.version, list(self.holds)

    def _next(
        self, queue: TaskQueue, shapes: set[Needs], nodes: list[Node], taken: _Taken, now: float
    ) -> tuple[Needs, list[tuple[str, int]]] | None:
        blocked, start, then = None, now, None
        for needs in (needs for needs in queue.shapes() if needs in shapes):
            parts = _choose(needs, nodes, taken)
            if not blocked:
                if parts:
                    return needs, parts
                if not self._backfill:
                    return None
                blocked = needs
                start, then = self._foresee(needs, nodes, taken, now)
            elif parts:
                template = queue.head(needs).template
                if now + (template.expected or template.timeout or math.inf) <= start:
                    return needs, parts
                holds = self._holds_for(queue.head(needs), parts)
                if then is not None and _choose(blocked, nodes, self._taken(then, holds, 1)):
                    return needs, parts
        return None

    def _foresee(self, needs: Needs, nodes: list[Node], taken: _Taken, now: float) -> tuple[float, _Taken | None]:
        """The earliest that this task could have its room, and what will be taken then, if that is known."""
        known = True
        for gang in sorted(self.own.values(), key=lambda gang: gang.due):
            taken, known = self._taken(taken, gang.holds, -1), known and bool(gang.block.template.expected)
            if _choose(needs, nodes, taken):
                return gang.due, taken if known else None
        return now, None

    def _taken(self, before: _Taken, holds: Iterable[GangRequest], sign: int) -> _Taken:
        taken = before.copy()
        for hold in holds:
            capacity = self.child_toward(hold.node).nodes[hold.node].capacity
            assert capacity
            (cores, gpus, memory), more = taken.get(hold.node, (0, 0, 0)), capacity.demand(hold.needs)
            taken[hold.node] = cores + sign * more[0], gpus + sign * more[1], memory + sign * more[2]
        return taken

    # Downwards.

    def sync(self) -> None:
        """Tell each child its list, if that has changed."""
        self.stale = False
        lists: dict[ChildRecord, list[GangRequest]] = {}
        for hold in self.holds:
            lists.setdefault(self.child_toward(hold.node), []).append(hold)
        for child in self._children.values():
            holds = lists.get(child, [])
            if holds or child.holds or child.reserved[0]:
                if holds != self._reserved.get(child):
                    taken = self._taken({}, holds, 1).values()
                    cores, gpus, memory = (sum(amounts[n] for amounts in taken) for n in range(3))
                    child.reserve((cores, gpus, memory))
                    self._reserved[child] = holds
                if child.audit is None and set(holds) != child.holds:
                    child.holds = set(holds)
                    child.send(GangRequests(holds))


def _choose(needs: Needs, nodes: list[Node], taken: _Taken) -> list[tuple[str, int]] | None:
    """Each member's node and ranks."""
    if needs.avoid:
        nodes = sorted(nodes, key=lambda node: node.name in needs.avoid)
    whole, free = needs.nodes and not needs.spread, []
    for node in nodes:
        capacity = node.capacity
        assert capacity
        cores, gpus, memory = taken.get(node.name, (0, 0, 0))
        if cores and not whole:
            left = max(0, capacity.cores - cores), max(0, (capacity.gpus * GPU - gpus) // GPU)
            capacity = Capacity(*left, max(0, capacity.memory - memory), site=capacity.site)
        free.append(None if (whole and cores) or (needs.only and node.name not in needs.only) else capacity)
    shares = divide(needs, free)
    return [(nodes[at].name, ranks) for at, ranks in shares.items()] if shares else None
