"""A queue in the order of a policy.

- A task is ranked when the queue is next looked at, by which time those that wait for it have been submitted too.
- When ranks may have changed, they are revised a few in each turn, so that no turn is as long as the queue.
"""

import math
from collections.abc import Callable
from heapq import heapify

from covey.core.task_queue import QueueEntry, TaskQueue
from covey.model.task_spec import Block, Needs

_STEP = 512  # ranks that are revised in one turn


class RankedQueue(TaskQueue):
    def __init__(self, rank: Callable[[Block], list[tuple[Block, float]]]) -> None:
        """`rank` cuts a block into parts whose tasks have one rank."""
        self._rank = rank
        super().__init__()

    def clear(self) -> None:
        super().clear()
        self._new: list[QueueEntry] = []
        self._stale: list[QueueEntry] = []

    def push(self, block: Block) -> None:
        self._new.append(self._push(block, block.first, block.end, math.inf))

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

    def outdate(self) -> int:
        """Have every rank revised, and tell how many there are."""
        self._stale = []
        for group in self._groups.values():
            group.heap[:] = [item for item in group.heap if item[5].first < item[5].end]
            heapify(group.heap)
            self._stale += [item[5] for item in reversed(group.heap)]
        return len(self._stale)

    def revise(self) -> bool:
        """Tell whether any are left to do."""
        left = _STEP
        while self._stale and left > 0:
            left -= self._rerank(self._stale.pop())
        return bool(self._stale)

    def _rank_new(self) -> None:
        if self._new:
            new, self._new = self._new, []
            for entry in new:
                self._rerank(entry)

    def _rerank(self, entry: QueueEntry) -> int:
        """Give about how much work that was."""
        if entry.first >= entry.end:
            return 1
        block = entry.block.part(entry.first, entry.end)
        parts = self._rank(block)
        if len(parts) > 1 or parts[0][1] != entry.rank or parts[0][0].template is not block.template:
            group = self._groups[block.template.needs]
            self._index.take(block.first, block.end)
            group.count -= block.count
            entry.first = entry.end
            for part, rank in parts:
                self._push(part, part.first, part.end, rank)
            self._settle(block.template.needs, group)
        return block.count if block.args else len(parts)
