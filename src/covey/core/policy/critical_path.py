"""How much work hangs on a task: the longest chain of the tasks that wait for it, in seconds."""

from collections.abc import Callable

from covey.core.dependency_graph import BlockedTasks, Graph
from covey.model.task_spec import Block


class CriticalPaths:
    def __init__(self, graph: Graph, seconds: Callable[[Block], float]) -> None:
        self._graph, self._seconds = graph, seconds
        self._lengths: dict[BlockedTasks, float] = {}  # from the start of a gate's tasks
        self._next_id = graph.next_id

    @property
    def is_outdated(self) -> bool:
        return self._next_id != self._graph.next_id

    def forget(self) -> int:
        """Tell how many lengths will have to be found again."""
        count, self._lengths, self._next_id = len(self._lengths), {}, self._graph.next_id
        return count

    def cut(self, block: Block) -> list[tuple[Block, float]]:
        """The block in parts, each with the tail that its tasks share."""
        spans: list[tuple[int, int, float]] = []
        at = block.first
        for first, end, gates in [*self._graph.gates(block.first, block.end), (block.end, block.end, [])]:
            for low, high, tail in (at, first, 0.0), (first, end, max(map(self._length, gates), default=0.0)):
                if low < high:
                    spans.append((spans.pop()[0] if spans and spans[-1][2] == tail else low, high, tail))
            at = end
        return [(block.part(first, end), tail) for first, end, tail in spans]

    def _length(self, start: BlockedTasks) -> float:
        """Without recursion, because a chain may be a million tasks long."""
        lengths = self._lengths
        stack: list[tuple[BlockedTasks, list[BlockedTasks] | None]] = [(start, None)]
        while stack:
            gate, later = stack.pop()
            if later is not None:
                lengths[gate] = self._seconds(gate.block) + max([lengths[each] for each in later], default=0.0)
            elif gate not in lengths:
                lengths[gate] = 0.0  # A cycle, which can never run, at least ends here.
                later = [each for *_, gates in self._graph.gates(gate.block.first, gate.block.end) for each in gates]
                stack.append((gate, later))
                stack += [(each, None) for each in later if each not in lengths]
        return lengths[start]
