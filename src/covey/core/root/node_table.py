"""The root's list of all nodes that the run has had, as they were last reported."""

from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from covey.model.nodes import Capacity, Node

OUT_OF_SERVICE = ("lost", "sick")
"""The states of a node that has gone, or been quarantined."""

_GONE = frozenset({*OUT_OF_SERVICE, "stopped"})


class NodeTable(Mapping[str, Node]):
    """The nodes by name. Other parts read it as a mapping, and notice changes by its two counters."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self._nodes = {node.name: node for node in nodes}
        self.version = 0  # It grows with every change.
        self.capacity_version = 0  # It grows with each change that may alter which tasks the run could hold.

    def __getitem__(self, name: str) -> Node:
        return self._nodes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._nodes)

    def __len__(self) -> int:
        return len(self._nodes)

    def all(self) -> list[Node]:
        return list(self._nodes.values())

    def capacities(self) -> list[Capacity]:
        """Return the capacity of each launcher, whatever its state."""
        return [node.capacity for node in self._nodes.values() if node.capacity]

    def update(self, nodes: list[Node]) -> None:
        self.version += 1
        for node in nodes:
            known = self._nodes.get(node.name)
            self._nodes[node.name] = node
            if not known or node.ends or known.capacity != node.capacity or {known.state, node.state} & _GONE:
                self.capacity_version += 1

    def stop_all(self) -> None:
        """Mark as stopped the nodes that were in service, since the run is over."""
        self.update([replace(node, state="stopped") for node in self.all() if node.state not in OUT_OF_SERVICE])
