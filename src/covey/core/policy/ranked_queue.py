"""This module holds a queue that is in the order of a policy.

- A task is ranked when the queue is next looked at, by which time those that wait for it have been submitted too.
- When ranks may have changed, they are revised a few in each turn, so that no turn is as long as the queue.
"""

import math
from collections.abc import Callable
from heapq import heapify

from covey.core.task_queue import ENTRY, QueueEntry, TaskQueue
from covey.model.task_spec import Block, Needs

_RANKS_PER_TURN = 512


class RankedQueue(TaskQueue):
    """A TaskQueue whose tasks have ranks."""

    def __init__(self, rank: Callable[[Block], list[tuple[Block, float]]]) -> None:
        """`rank` cuts a block into parts whose tasks have one rank, and gives each with that rank."""
        self._rank = rank
        super().__init__()

    def clear(self) -> None:
        super().clear()
        self._unranked: list[QueueEntry] = []
        self._outdated: list[QueueEntry] = []

    def push(self, block: Block) -> None:
        self._unranked.append(self._push(block, block.first, block.end, math.inf))

    def shapes(self) -> list[Needs]:
        self._rank_new()
        return super().shapes()

    def front(self) -> Needs:
        self._rank_new()
        return super().front()

    def head(self, needs: Needs) -> Block:
        self._rank_new()
        return super().head(needs)

    def peek(self, needs: Needs) -> Block:
        self._rank_new()
        return super().peek(needs)

    def pop(self, needs: Needs, most: int) -> Block:
        self._rank_new()
        return super().pop(needs, most)

    def remove(self, first: int, end: int) -> list[Block]:
        self._rank_new()
        return super().remove(first, end)

    def outdate_ranks(self) -> int:
        """Have every rank revised by later calls of `revise_some`, and return how many there are."""
        self._outdated = []
        for shape in self._heaps.values():
            shape.heap[:] = [item for item in shape.heap if item[ENTRY].first < item[ENTRY].end]
            heapify(shape.heap)
            self._outdated += [item[ENTRY] for item in reversed(shape.heap)]
        return len(self._outdated)

    def revise_some(self) -> bool:
        """Revise one turn's share of the outdated ranks, and tell whether any are left."""
        budget = _RANKS_PER_TURN
        while self._outdated and budget > 0:
            budget -= self._rerank(self._outdated.pop())
        return bool(self._outdated)

    def _rank_new(self) -> None:
        if self._unranked:
            entries = self._unranked
            self._unranked = []
            for entry in entries:
                self._rerank(entry)

    def _rerank(self, entry: QueueEntry) -> int:
        """Ask for an entry's rank anew, and return about how many ranks had to be worked out."""
        if entry.first >= entry.end:
            return 1
        block = entry.block.part(entry.first, entry.end)
        parts = self._rank(block)
        first_part, first_rank = parts[0]
        if len(parts) > 1 or first_rank != entry.rank or first_part.template is not block.template:
            self._replace_entry(entry, [(part, part.first, part.end, rank) for part, rank in parts])
        return block.count if block.args else len(parts)
