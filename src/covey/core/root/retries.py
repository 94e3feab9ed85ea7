"""What becomes of a failed attempt, and which nodes are to blame."""

from collections import Counter

from msgspec.structs import replace

from covey.model.nodes import LOSSES, Node
from covey.model.task_spec import Failure, Needs, Template

STRIKES = 3
"""A node is sick once this many tasks have succeeded elsewhere, each after it was one of as many failures in a row."""

_NODES_FAULT = ("exit", "crash", "exception", "timeout", "stalled", "output")


class Retries:
    def __init__(self, nodes: dict[str, Node]) -> None:
        self._nodes = nodes
        self._charges: dict[int, list[tuple[str, int]]] = {}  # where a task failed, and in how long a streak
        self._losses: Counter[int] = Counter()
        self._strikes: Counter[str] = Counter()
        self.sick: set[str] = set()

    def after_loss(self, id: int) -> bool:
        """A running task went down with its node, which costs no retry. Tell whether it may run again."""
        self._losses[id] += 1
        return self._losses[id] < LOSSES

    def after_failure(self, id: int, template: Template, failure: Failure, streak: int) -> Needs | None:
        """What the next attempt needs, if there is to be one."""
        charges = self._charges.setdefault(id, [])
        charges.append((failure.node, streak if failure.cause in _NODES_FAULT else 0))
        if sum(node not in self.sick for node, _ in charges) > template.retries:
            return None
        needs = template.needs
        launchers = [node for node in self._nodes.values() if node.capacity]
        if failure.cause == "memory":
            # A task that spans nodes takes more of them. If there are too few, it is then unfit, and says why.
            return self.with_more_memory(needs) or replace(needs, memory=2 * needs.memory)
        return replace(needs, avoid=(failure.node,)) if len(launchers) > 1 else needs

    def with_more_memory(self, needs: Needs) -> Needs | None:
        """Return the needs with twice the memory, or all that a node has. Return None if no one node fits the task."""
        capacities = (node.capacity for node in self._nodes.values() if node.capacity)
        most = max((each.memory for each in capacities if each.slots(needs)), default=0) // (needs.ranks or 1)
        return replace(needs, memory=min(2 * needs.memory, most)) if most else None

    def forget(self, first: int, end: int, succeeded: bool) -> list[str]:
        """These tasks have ended. Give the nodes that this shows to be sick."""
        if not self._charges and not self._losses:
            return []
        few = end - first < len(self._charges) + len(self._losses)
        ids = range(first, end) if few else [id for id in (*self._charges, *self._losses) if first <= id < end]
        found = []
        for id in ids:
            self._losses.pop(id, None)
            charges = self._charges.pop(id, None)
            # The last attempt avoided the node of the one before it, so success there speaks against that node.
            if succeeded and charges and charges[-1][1] >= STRIKES and (name := charges[-1][0]) not in self.sick:
                self._strikes[name] += 1
                if self._strikes[name] >= STRIKES and self._dispensable(name):
                    self.sick.add(name)
                    found.append(name)
        return found

    def _dispensable(self, name: str) -> bool:
        """Whether a healthy node can run all that this one could."""
        own = self._nodes[name].capacity
        others = (n for n in self._nodes.values() if n.state == "up" and n.name != name and n.name not in self.sick)
        return own is not None and any(
            node.capacity and all(a >= b for a, b in zip(node.capacity.amounts, own.amounts, strict=True))
            for node in others
        )
