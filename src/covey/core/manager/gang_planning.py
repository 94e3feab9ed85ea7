"""This module chooses which gang goes next, and on which nodes.

Only other gangs, actors and services count as taking room. Ordinary tasks do not, since a launcher grants a reservation
before it starts any more of those.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from covey.core.task_queue import TaskQueue
from covey.model.gangs import divide, parts_of
from covey.model.nodes import NOTHING, Amounts, Capacity, Node, add_amounts, scale_amounts
from covey.model.task_spec import GPU, Block, Needs
from covey.model.tree_messages import GangRequest

_Reserved = dict[str, Amounts]
"""What gangs take on each node."""

_Ranks = dict[str, int]
"""The node of each member of a gang, in order, with its number of ranks."""


class Gang:
    """A gang at the manager that owns it. It is "reserving" until all its grants have come, and then "sent"."""

    __slots__ = ("block", "expected_end", "formed_at", "requests", "state")

    def __init__(
        self, block: Block, requests: list[GangRequest], now: float, state: Literal["reserving", "sent"]
    ) -> None:
        self.block = block
        self.requests = requests
        self.state = state
        self.formed_at = now
        self.expected_end = now + (block.template.expected or 0)

    def mark_sent(self) -> None:
        self.state = "sent"


def requests_for(block: Block, ranks: _Ranks, owner: str) -> list[GangRequest]:
    """Return what the launcher of each member is asked to reserve."""
    parts = parts_of(block.template.needs, ranks.values())
    return [GangRequest(block.first, block.epoch, node, owner, part) for node, part in zip(ranks, parts, strict=True)]


class _Blocked(Struct):
    """The first gang in the queue that has no room, which later ones must not delay."""

    needs: Needs
    earliest_start: float
    reserved_then: _Reserved | None  # None if that depends on gangs whose lengths are not known


class GangPlanner:
    """For one turn, takes gangs from a queue in order until one has no room, and then those that cannot delay it."""

    def __init__(
        self,
        owner: str,
        nodes: list[Node],
        requests: Collection[GangRequest],
        owned: Collection[Gang],
        backfill: bool,
        held: _Reserved,
    ) -> None:
        """The earlier a node is listed, the more it is preferred. `owned` must come to include each gang taken.

        `held` is what actors and services have of each node.
        """
        self._owner = owner
        self._capacities = {node.name: node.capacity for node in nodes if node.capacity}
        self._owned = owned
        self._backfill = backfill
        self._reserved = self._with(held, requests, 1)
        self._gangs_on = Counter(request.node for request in requests)

    def take_next(self, queue: TaskQueue, shapes: set[Needs], now: float) -> Gang | None:
        """Remove from the queue the next gang of these shapes that may have its nodes now."""
        blocked = None
        for needs in queue.shapes():
            if needs not in shapes:
                continue
            ranks = self._choose_nodes(needs, self._reserved)
            if ranks and (blocked is None or self._may_pass(queue.head(needs), ranks, blocked, now)):
                block = queue.pop(needs, 1)
                gang = Gang(block, requests_for(block, ranks, self._owner), now, "reserving")
                self._reserved = self._with(self._reserved, gang.requests, 1)
                self._gangs_on.update(ranks.keys())
                return gang
            if blocked is None:
                if not self._backfill:
                    return None
                blocked = self._foresee(needs, now)
        return None

    def _may_pass(self, block: Block, ranks: _Ranks, blocked: _Blocked, now: float) -> bool:
        """Tell whether a gang ends before the blocked one could start, or leaves it enough nodes."""
        template = block.template
        if now + (template.expected or template.timeout or math.inf) <= blocked.earliest_start:
            return True
        if blocked.reserved_then is None:
            return False
        reserved = self._with(blocked.reserved_then, requests_for(block, ranks, self._owner), 1)
        return self._choose_nodes(blocked.needs, reserved) is not None

    def _foresee(self, needs: Needs, now: float) -> _Blocked:
        """Work out when a gang could have its room, if the running ones end as expected."""
        reserved = self._reserved
        lengths_are_known = True
        for gang in sorted(self._owned, key=lambda gang: gang.expected_end):
            reserved = self._with(reserved, gang.requests, -1)
            if not gang.block.template.expected:
                lengths_are_known = False
            if self._choose_nodes(needs, reserved):
                return _Blocked(needs, gang.expected_end, reserved if lengths_are_known else None)
        return _Blocked(needs, now, None)

    def _with(self, before: _Reserved, requests: Iterable[GangRequest], sign: Literal[1, -1]) -> _Reserved:
        """Return the reservations with these requests added, or taken away."""
        reserved = before.copy()
        for request in requests:
            if capacity := self._capacities.get(request.node):
                change = scale_amounts(capacity.demand(request.needs), sign)
                reserved[request.node] = add_amounts((reserved.get(request.node, NOTHING), change))
        return reserved

    def _choose_nodes(self, needs: Needs, reserved: _Reserved) -> _Ranks | None:
        names = list(self._capacities)
        if needs.avoid:
            names.sort(key=lambda name: name in needs.avoid)
        free = [self._free_part(name, needs, reserved.get(name, NOTHING)) for name in names]
        shares = divide(needs, free)
        if not shares:
            return None
        return {names[position]: ranks for position, ranks in shares.items()}

    def _free_part(self, name: str, needs: Needs, reserved: Amounts) -> Capacity | None:
        """Return what such a gang could have of this node."""
        if needs.only and name not in needs.only:
            return None
        capacity = self._capacities[name]
        cores, gpus, memory = reserved
        if not cores:
            return capacity
        if needs.nodes and not needs.spread:  # It needs whole nodes.
            return None
        if needs.ranks and 0 < capacity.gangs <= self._gangs_on[name]:
            return None
        return replace(
            capacity,
            cores=max(0, capacity.cores - cores),
            gpus=max(0, (capacity.gpus * GPU - gpus) // GPU),
            memory=max(0, capacity.memory - memory),
        )
