"""The copies that one task has run as, and which of them speak for it."""

from collections.abc import Container, Iterable

from covey.model.journal_records import CopyEnded, CopyPlaced, ReplicaResultChosen


class TaskCopies:
    def __init__(self) -> None:
        self.copies: dict[int, CopyPlaced] = {}  # the oldest first
        self.retired: dict[int, CopyEnded] = {}
        self.chosen: Container[int] = ()

    def add(self, record: CopyPlaced | CopyEnded | ReplicaResultChosen) -> None:
        if isinstance(record, CopyPlaced):
            self.copies[record.copy], self.chosen = record, ()
        elif isinstance(record, CopyEnded):
            self.retired[record.copy] = record
        else:
            self.chosen = {copy for copy, _ in record.copies}

    def speakers(self, started: Iterable[CopyPlaced]) -> list[CopyPlaced]:
        """One for each rank, in order: the copy whose outcome was taken, or else the likeliest to become that."""
        best = {copy.rank: copy for copy in sorted(started, key=self._standing) if copy.rank >= 0}
        return [best[rank] for rank in sorted(best)]

    def _standing(self, copy: CopyPlaced) -> tuple[object, ...]:
        if not (retired := self.retired.get(copy.copy)):
            return False, copy.epoch, 2, -copy.copy
        outcome = 3 if retired.value is not None else 1 if retired.failure else 0
        return copy.copy in self.chosen, copy.epoch, outcome, -copy.copy if outcome == 3 else copy.copy
