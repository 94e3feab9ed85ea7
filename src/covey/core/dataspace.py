"""A group's dataspace as the journal tells it: the values, and each process's checkpoint and log of calls.

The live root and a replay change it through the same two methods, so they cannot come to differ.
"""

from collections import defaultdict

from msgspec import Struct

from covey.model.dataspace_calls import CallPosition
from covey.model.journal_records import CheckpointSaved, DataspaceCallApplied

_ENTRY_BYTES = 200


class DataspaceEntry(Struct, frozen=True, gc=False):
    verb: str
    tag: str
    digest: bytes
    answer: bytes | None  # None: its time ran out

    @property
    def weight(self) -> int:
        return _ENTRY_BYTES + len(self.tag) + len(self.answer or b"")


class CallLog:
    def __init__(self) -> None:
        self.entries: dict[int, DataspaceEntry] = {}  # by number, from `base` + 1 to `end`
        self.base = self.end = 0
        self.weight = 0
        self.saved: CheckpointSaved | None = None
        self._eras = [(0, 0)]  # each with its first number

    def era_at(self, number: int) -> int:
        return next(era for first, era in reversed(self._eras) if first <= number)

    def leads_to(self, position: CallPosition) -> bool:
        """A power cut can take calls from the journal whose answers a copy on another host has had."""
        return position.number <= self.end and position.era == self.era_at(position.number)

    def append(self, entry: DataspaceEntry, era: int) -> None:
        self.end += 1
        self.entries[self.end] = entry
        self.weight += entry.weight
        if era != self._eras[-1][1]:
            self._eras.append((self.end, era))

    def trim(self, needed: int) -> None:
        """Forget the calls up to this number, as far as a checkpoint stands in for them."""
        while self.saved and self.base < min(needed, self.saved.position.number):
            self.base += 1
            self.weight -= self.entries.pop(self.base).weight


class DataspaceState:
    def __init__(self) -> None:
        self.values: dict[str, bytes] = {}
        self.logs: dict[int, CallLog] = defaultdict(CallLog)  # by rank

    def apply(self, record: DataspaceCallApplied) -> None:
        call = record.call
        if call.verb == "put":
            self.values[call.tag], answer = call.value, b""
        elif record.expired:
            answer = None
        else:
            answer = self.values.pop(call.tag) if call.verb == "get" else self.values[call.tag]
        self.logs[record.rank].append(DataspaceEntry(call.verb, call.tag, call.digest, answer), record.era)

    def save(self, record: CheckpointSaved) -> None:
        self.logs[record.position.rank].saved = record
