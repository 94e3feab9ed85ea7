"""This module counts how much work one child has been given, and so how much more it can take.

A parent counts what it has handed down and has not seen end, whether that runs or waits. It knows the totals of a
subtree, and the tasks that are pinned to one node. How the rest is spread over the nodes of a manager, it knows only
while it has asked for reports (see manager/load_reports.py).
"""

import math

from covey.core.children.subtree import Subtree
from covey.model.nodes import NOTHING, Amounts, add_amounts, scale_amounts
from covey.model.task_spec import Needs


class ChildLoad:
    """The tasks and the gangs' reservations that a child has, as cores, GPUs and memory in use."""

    def __init__(self, subtree: Subtree, is_launcher: bool) -> None:
        self.assigned: dict[Needs, int] = {}  # how many tasks of each shape
        self.released: dict[Needs, int] = {}  # the same for those that have released their cores, and are no load
        self.priorities: dict[Needs, tuple[float, float]] = {}  # the lowest and the highest that those may have
        self.prefetch_target = 0  # how many tasks it would like, beyond those that fill its cores twice
        self._subtree = subtree
        self._is_launcher = is_launcher
        self._used = NOTHING
        self._reserved = NOTHING  # the part of that which is for gangs
        self._pinned: dict[str, Amounts] = {}  # the part of it that must run on each node
        self._reported: dict[str, Amounts] = {}  # what else each node has, as its manager says

    # Counting.

    def add(self, needs: Needs, count: int) -> None:
        """Count tasks as assigned, or with a negative count as no longer assigned."""
        assigned = self.assigned[needs] = self.assigned.get(needs, 0) + count
        if not assigned:
            del self.assigned[needs]
            self.priorities.pop(needs, None)
        # This runs twice for each block, so the sum is spelled out.
        demand = self._subtree.fit(needs).demand
        cores, gpus, memory = self._used
        self._used = cores + demand[0] * count, gpus + demand[1] * count, memory + demand[2] * count
        if needs.only and len(needs.only) == 1:
            node = needs.only[0]
            self._pinned[node] = add_amounts((self._pinned.get(node, NOTHING), scale_amounts(demand, count)))

    def add_released(self, needs: Needs, count: int) -> None:
        self.released[needs] = self.released.get(needs, 0) + count
        if not self.released[needs]:
            del self.released[needs]

    def note_priority(self, needs: Needs, priority: float) -> None:
        lowest, highest = self.priorities.get(needs, (priority, priority))
        self.priorities[needs] = min(lowest, priority), max(highest, priority)

    def reserve_for_gangs(self, amounts: Amounts) -> None:
        """Count this much as reserved, in place of what was."""
        self._used = add_amounts((self._used, amounts, scale_amounts(self._reserved, -1)))
        self._reserved = amounts

    def recount(self) -> None:
        """Add everything up anew, since what a task takes depends on the nodes, and those have changed."""
        assigned, priorities = self.assigned, self.priorities
        self.assigned = {}
        self._pinned = {}
        self._used = self._reserved
        for needs, count in assigned.items():
            self.add(needs, count)
        self.priorities = priorities

    def set_prefetch_target(self, count: int) -> None:
        self.prefetch_target = count

    def note_report(self, loads: dict[str, Amounts]) -> None:
        self._reported.update(loads)

    def forget_reports(self) -> None:
        self._reported.clear()

    # The whole subtree.

    @property
    def core_share(self) -> float:
        """The cores in use, relative to those that it has."""
        return self._used[0] / (self._subtree.total[0] or 1)

    @property
    def free(self) -> Amounts:
        cores, gpus, memory = (
            max(0, total - used) for total, used in zip(self._subtree.total, self._used, strict=True)
        )
        return cores, gpus, memory

    def idle_slots(self, needs: Needs) -> int:
        """Return how many more such tasks it could start now, as far as the totals tell."""
        idle = self._subtree.slots(needs) - self.assigned.get(needs, 0)
        if idle <= 0:
            return 0
        for need, used, total in zip(self._subtree.fit(needs).demand, self._used, self._subtree.total, strict=True):
            if need:
                idle = min(idle, (total - used) // need)
        return max(idle, 0)

    def waiting(self, needs: Needs) -> int:
        """Return how many of its tasks of this shape cannot be running."""
        fit = self._subtree.fit(needs)
        assigned = self.assigned.get(needs, 0)
        waiting = assigned - fit.slots
        for need, used, total in zip(fit.demand, self._used, self._subtree.total, strict=True):
            if need:
                waiting = max(waiting, math.ceil((used - total) / need))
        return max(0, min(assigned, waiting))

    def has_room_for_long_lived(self, needs: Needs) -> bool:
        """Tell whether one more such actor or service fits beside those that it has, as far as the totals tell."""
        fit = self._subtree.fit
        held = [scale_amounts(fit(each).demand, count) for each, count in self.assigned.items() if each.role]
        columns = zip(fit(needs).demand, add_amounts(held), self._subtree.total, strict=True)
        return all(need + taken <= total for need, taken, total in columns)

    def has_unpinned_backlog(self) -> bool:
        """Tell whether it has more tasks than it can run, without those that are pinned to a node."""
        pinned = add_amounts(self._pinned.values())
        columns = zip(self._used, pinned, self._subtree.total, strict=True)
        return any(used - on_one_node > total for used, on_one_node, total in columns)

    def utilisation(self, needs: Needs) -> float:
        """Return its load relative to its size, in the busiest resource that these tasks use."""
        highest = 0.0
        for need, used, total in zip(self._subtree.fit(needs).demand, self._used, self._subtree.total, strict=True):
            if need and total and used > highest * total:
                highest = used / total
        return highest

    # One node.

    def knows_each_node(self) -> bool:
        """Tell whether `used_on` can be relied on for all the launchers that are up."""
        if self._is_launcher or self.unpinned_use() == NOTHING:
            return True
        launchers = (node for node in self._subtree.nodes.values() if node.capacity and node.state == "up")
        return all(node.name in self._reported for node in launchers)

    def used_on(self, node: str) -> Amounts:
        """Return what the tasks that run or wait on this node take. It may be more than the node has."""
        if self._is_launcher:
            return self._used
        return add_amounts((self._pinned.get(node, NOTHING), self._reported.get(node, NOTHING)))

    def unpinned_use(self) -> Amounts:
        """Return what the tasks that are not pinned take, up to all that there is."""
        columns = zip(self._used, add_amounts(self._pinned.values()), self._subtree.total, strict=True)
        cores, gpus, memory = (min(used - pinned, total) for used, pinned, total in columns)
        return cores, gpus, memory
