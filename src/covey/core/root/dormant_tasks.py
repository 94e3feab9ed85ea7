"""The PENDING tasks of a resumed run that do not start unless its driver asks for them again.

The driver's code may have changed, and the old code should then not run at all.
"""

from covey.model.id_ranges import RangeMap
from covey.model.task_spec import Block, Span, Submission


class DormantTasks:
    """Holds blocks with the submissions that name their dependencies."""

    def __init__(self) -> None:
        self._held: RangeMap[tuple[Block, Submission]] = RangeMap()

    def __len__(self) -> int:
        return self._held.size

    def add(self, block: Block, submission: Submission) -> None:
        self._held.put(block.first, block.end, (block, submission))

    def spans(self) -> list[Span]:
        return [(first, end) for first, end, _ in self._held]

    def find(self, first: int, end: int) -> list[tuple[Block, Submission]]:
        return [(block.part(low, high), submission) for low, high, (block, submission) in self._held.get(first, end)]

    def remove(self, first: int, end: int) -> list[tuple[Block, Submission]]:
        """Remove and return what `find` would return."""
        found = self.find(first, end)
        self._held.take(first, end)
        return found
