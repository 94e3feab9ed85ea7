"""Tasks that wait, grouped by resource shape. No step costs more than the logarithm of their number."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from heapq import heappop, heappush

from covey.model.id_ranges import RangeMap
from covey.model.task_spec import Block, Needs

DEPTH = 64
"""How many shapes are looked at in one pass."""

_Key = tuple[
    float, int, float, int, int, "QueueEntry"
]  # Flat tuples compare twice as fast. The serial breaks every tie.


class QueueEntry:
    """The ids `first` to `end` of a block. Removed from its heap only when it comes up, empty."""

    __slots__ = ("block", "end", "first", "rank")

    def __init__(self, block: Block, first: int, end: int, rank: float) -> None:
        self.block, self.first, self.end, self.rank = block, first, end, rank


class _Group:
    __slots__ = ("count", "heap", "key")

    def __init__(self) -> None:
        self.heap: list[_Key] = []
        self.count = 0
        self.key: _Key | None = None  # under which it stands in the queue's order


class TaskQueue:
    """Higher priority goes first, then the more deeply nested task, then the higher rank, then the lower id.

    Ranks are all the same unless the run has an order policy: see ranking.py.
    """

    def __init__(self) -> None:
        self._serial = 0
        self.clear()

    def clear(self) -> None:
        self._groups: dict[Needs, _Group] = {}
        self._order: list[tuple[_Key, Needs]] = []
        self._index: RangeMap[QueueEntry] = RangeMap()

    def __len__(self) -> int:
        return self._index.size

    def __iter__(self) -> Iterator[Block]:
        return (entry.block.part(first, end) for first, end, entry in self._index)

    @property
    def version(self) -> tuple[int, int]:
        """Differs after any change."""
        return self._serial, self._index.size

    def count(self, needs: Needs) -> int:
        group = self._groups.get(needs)
        return group.count if group else 0

    def shapes(self) -> list[Needs]:
        """The shapes whose tasks are next, in order."""
        return [needs for _, needs in self._order[:DEPTH]]

    def front(self) -> Needs:
        return self._order[0][1]

    def head(self, needs: Needs) -> Block:
        """The block that the next task of this shape is from."""
        return self._groups[needs].heap[0][5].block

    def push(self, block: Block) -> None:
        self._push(block, block.first, block.first + block.count, 0.0)

    def peek(self, needs: Needs) -> Block:
        """What `pop` would give at most."""
        entry = self._groups[needs].heap[0][5]
        return entry.block.part(entry.first, entry.end)

    def pop(self, needs: Needs, most: int) -> Block:
        """Up to `most` of the next tasks of this shape, from one block."""
        group = self._groups[needs]
        entry = group.heap[0][5]
        first, end = entry.first, min(entry.end, entry.first + most)
        entry.first = end
        group.count -= end - first
        self._index.take(first, end)
        if end == entry.end:
            self._settle(needs, group)
        return entry.block.part(first, end)

    def pop_blocks(self, needs: Needs, most: int) -> list[Block]:
        blocks = []
        while most > 0 and needs in self._groups:
            blocks.append(self.pop(needs, most))
            most -= blocks[-1].count
        return blocks

    def remove(self, first: int, end: int) -> list[Block]:
        removed = []
        for low, high, entry in self._index.take(first, end):
            block, start, rest = entry.block, entry.first, entry.end
            needs = block.template.needs
            group = self._groups[needs]
            group.count -= rest - start
            entry.first = rest
            for span in (start, low), (high, rest):
                if span[0] < span[1]:
                    self._index.take(*span)
                    self._push(block, *span, entry.rank)
            self._settle(needs, group)
            removed.append(block.part(low, high))
        return removed

    def _push(self, block: Block, first: int, end: int, rank: float) -> QueueEntry:
        template = block.template
        group = self._groups.get(template.needs)
        if group is None:
            group = self._groups[template.needs] = _Group()
        self._serial += 1
        entry = QueueEntry(block, first, end, rank)
        # By `end`, which stays as tasks are popped: one that comes back must pass what is left of its block.
        key = (-template.priority, -template.level, -rank, end, self._serial, entry)
        heappush(group.heap, key)
        group.count += end - first
        self._index.put(first, end, entry)
        if group.key is None or key < group.key:
            self._settle(template.needs, group)
        return entry

    def _settle(self, needs: Needs, group: _Group) -> None:
        """Drop spent entries from the top of a group, and move it to its place among the others."""
        heap = group.heap
        while heap and heap[0][5].first >= heap[0][5].end:
            heappop(heap)
        if group.key is not None:
            del self._order[bisect_left(self._order, (group.key,))]
        if heap:
            group.key = heap[0]
            insort(self._order, (group.key, needs))
        else:
            del self._groups[needs]
