"""This module works out a task's tail: the seconds that the longest chain of the tasks which wait for it will take."""

from collections.abc import Callable, Sequence
from typing import Protocol

from covey.model.task_spec import Block


class Dependents(Protocol):
    """Tasks that wait together for others. They are told apart by identity."""

    @property
    def block(self) -> Block: ...


class Dependencies(Protocol):
    """The root's knowledge of which tasks wait for which."""

    @property
    def next_id(self) -> int: ...

    def dependants(self, first: int, end: int) -> Sequence[tuple[int, int, Sequence[Dependents]]]:
        """Return, in order, the spans of these tasks that others wait for, each with those others."""


class CriticalPaths:
    """Finds tails, and remembers the lengths of the chains that it has followed."""

    def __init__(self, dependencies: Dependencies, seconds: Callable[[Block], float]) -> None:
        self._dependencies = dependencies
        self._seconds = seconds
        self._lengths: dict[Dependents, float] = {}  # of the longest chain that begins with these tasks
        self._next_id = dependencies.next_id

    @property
    def is_outdated(self) -> bool:
        """Whether tasks have been submitted since the lengths were last forgotten."""
        return self._next_id != self._dependencies.next_id

    def forget(self) -> int:
        """Forget all lengths, and return how many will have to be found again."""
        count = len(self._lengths)
        self._lengths = {}
        self._next_id = self._dependencies.next_id
        return count

    def cut(self, block: Block) -> list[tuple[Block, float]]:
        """Cut a block into the fewest parts whose tasks have one tail, and return each with that tail."""
        parts: list[tuple[int, int, float]] = []  # first id, end and tail

        def extend(end: int, tail: float) -> None:
            first = parts[-1][1] if parts else block.first
            if first < end:
                if parts and parts[-1][2] == tail:
                    first = parts.pop()[0]
                parts.append((first, end, tail))

        for first, end, dependents in self._dependencies.dependants(block.first, block.end):
            extend(first, 0.0)
            extend(end, max(map(self._length, dependents), default=0.0))
        extend(block.end, 0.0)
        return [(block.part(first, end), tail) for first, end, tail in parts]

    def _length(self, start: Dependents) -> float:
        """Return the seconds of the longest chain that begins with these tasks.

        It does without recursion, because a chain may be a million tasks long. Each item is on the stack twice: first
        to find its successors, and then with them, once their lengths are known.
        """
        lengths = self._lengths
        stack: list[tuple[Dependents, list[Dependents] | None]] = [(start, None)]
        while stack:
            tasks, successors = stack.pop()
            if successors is not None:
                longest_after = max([lengths[each] for each in successors], default=0.0)
                lengths[tasks] = self._seconds(tasks.block) + longest_after
            elif tasks not in lengths:
                lengths[tasks] = 0.0  # A cycle, which can never run, at least ends here.
                spans = self._dependencies.dependants(tasks.block.first, tasks.block.end)
                successors = [each for _, _, dependents in spans for each in dependents]
                stack.append((tasks, successors))
                stack += [(each, None) for each in successors if each not in lengths]
        return lengths[start]
