"""What the journals say of the copies of one replicated task, and which of them stand for it in listings and logs."""

from collections.abc import Container, Iterable

from covey.model.journal_records import CopyEnded, CopyPlaced, ReplicaResultChosen

# How well a copy stands for its process, from the worst to the best.
_DROPPED, _FAILED, _UNENDED, _SUCCEEDED = range(4)


class TaskCopies:
    """The copies that one task has run as. Each collection goes by the copies' ids."""

    def __init__(self) -> None:
        self.copies: dict[int, CopyPlaced] = {}  # The oldest comes first.
        self.ended: dict[int, CopyEnded] = {}
        self.chosen: Container[int] = ()  # Those whose outcome became the task's.

    def add(self, record: CopyPlaced | CopyEnded | ReplicaResultChosen) -> None:
        """Take in the next of the task's records."""
        if isinstance(record, CopyPlaced):
            self.copies[record.copy] = record
            self.chosen = ()  # The task is running again, so an earlier choice is void.
        elif isinstance(record, CopyEnded):
            self.ended[record.copy] = record
        else:
            self.chosen = {copy for copy, _node in record.copies}

    def representatives(self, started: Iterable[CopyPlaced]) -> list[CopyPlaced]:
        """Return one of these for each rank, in order: the copy whose outcome was taken, or else the likeliest."""
        best: dict[int, CopyPlaced] = {}
        for copy in sorted(started, key=self._preference):
            if copy.rank >= 0:  # A spare has no rank.
                best[copy.rank] = copy
        return [best[rank] for rank in sorted(best)]

    def _preference(self, copy: CopyPlaced) -> tuple[bool, int, int, int]:
        """Return a key by which the best representative sorts last.

        Among copies that run or have succeeded, the oldest is best. Among the others, the newest is.
        """
        ended = self.ended.get(copy.copy)
        if not ended:
            return False, copy.epoch, _UNENDED, -copy.copy
        is_chosen = copy.copy in self.chosen
        if ended.value is not None:
            return is_chosen, copy.epoch, _SUCCEEDED, -copy.copy
        return is_chosen, copy.epoch, _FAILED if ended.failure else _DROPPED, copy.copy
