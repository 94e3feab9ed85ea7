"""This module works out what actors and services leave of each child's nodes, since they never give it back.

A parent otherwise knows only the totals of a subtree. By those, a task may seem to fit where it could never start.
"""

from collections import Counter

from covey.core.children.record import ChildRecord
from covey.core.manager.placement_table import PlacementTable
from covey.model.gangs import count_slots
from covey.model.nodes import NOTHING, Amounts
from covey.model.task_notes import Listing, held_on_nodes, left_for
from covey.model.task_spec import Needs

_CACHED_ANSWERS = 16384


class HeldRoom:
    """Answers from the listings. `held` is empty in most runs, and callers test that first."""

    def __init__(self, table: PlacementTable) -> None:
        self.held: dict[str, Amounts] = {}  # by node
        self._table = table
        self._unstarted: list[int] = []
        self._shut_out: dict[tuple[ChildRecord, int, Needs], bool] = {}  # The number is the version of the subtree.

    def update(self, listings: list[Listing]) -> None:
        """Take the present listings of all actors and services."""
        self.held = held_on_nodes(listings)
        self._unstarted = [listing.id for listing in listings if not listing.held and not listing.has_ended]
        self._shut_out.clear()

    def shuts_out(self, child: ChildRecord, needs: Needs) -> bool:
        """Tell whether this child's nodes could run such a task only if some actor or service there had ended."""
        key = child, child.subtree.version, needs
        if key not in self._shut_out:
            if len(self._shut_out) > _CACHED_ANSWERS:
                self._shut_out.clear()
            self._shut_out[key] = self._lacks_room(child, needs)
        return self._shut_out[key]

    def _lacks_room(self, child: ChildRecord, needs: Needs) -> bool:
        nodes = child.subtree.nodes
        if needs.only or self.held.keys().isdisjoint(nodes):
            return False
        capacities = ((name, node.capacity) for name, node in nodes.items() if node.capacity and node.state == "up")
        left = (left_for(needs, capacity, self.held.get(name, NOTHING)) for name, capacity in capacities)
        return not count_slots(needs, Counter(filter(None, left)))

    def may_wait_in(self, child: ChildRecord, needs: Needs) -> bool:
        """Tell whether the child may have an unstarted task of this shape, which it has been given."""
        if not needs.role:
            return True
        placements = map(self._table.entries.at, self._unstarted)
        return any(each and each.child is child and each.block.template.needs == needs for each in placements)
