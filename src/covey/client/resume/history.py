"""The calls of a run's earlier drivers, as the journals have them when a new driver starts.

- Each earlier call is used at most once, and equal calls in the order in which they were made.
- A task that has replaced another has no place of its own in that order. It is found through the other.
"""

import re
import threading
from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import chain, compress, repeat
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from covey.files.fingerprints import DIGEST_BYTES
from covey.model.calls import Calls
from covey.model.id_ranges import RangeMap
from covey.model.journal_records import Ended
from covey.model.task_spec import Needs, Span, Template
from covey.store.run_directory import RunDir

if TYPE_CHECKING:
    from covey.client.resume.past_results import PastResults

V = TypeVar("V")

_split_digests = re.compile(b".{%d}" % DIGEST_BYTES, re.DOTALL).findall
_USED_STRETCH = re.compile(b"\x01+")


class PastSubmission(NamedTuple):
    """Consecutive tasks that an earlier driver has submitted together."""

    first: int
    end: int
    name: str
    calls: Calls
    indices: range | None  # The items of a map over a range.


def name_of_work(template: Template) -> str:
    """Return what messages call the work of a template."""
    if template.needs.role == "actor" and template.name:
        return template.name
    return getattr(template.work, "name", "a command")


class PastCalls:
    """The earlier calls of one kind that have not been used yet. Several threads may take them."""

    def __init__(self, submissions: list[PastSubmission], used: bytearray) -> None:
        self._used = used
        self._ranges: list[tuple[range, int]] = []  # Each has the items of a map, and the id of the first.
        self._ids: dict[bytes, int] = {}  # By the digest of the arguments.
        self._repeated: dict[bytes, deque[int]] = {}  # Calls that were made more than once are here instead.
        digests: list[bytes] = []
        ids: list[int] = []
        for each in submissions:
            if used.find(0, each.first, each.end) < 0:
                continue
            if each.indices is None:
                self._list_calls(each, digests, ids)
            elif not each.calls.replaced:
                self._ranges.append((each.indices, each.first))
        self._ids = dict(zip(digests, ids, strict=True))
        if len(self._ids) < len(ids):
            self._set_repeated_apart(digests, ids)

    @staticmethod
    def _list_calls(submission: PastSubmission, digests: list[bytes], ids: list[int]) -> None:
        has_own_place = bytearray(b"\1") * (submission.end - submission.first)
        for offset, count, _ in submission.calls.replaced:
            has_own_place[offset : offset + count] = bytes(count)
        digests += compress(_split_digests(submission.calls.arguments), has_own_place)
        ids += compress(range(submission.first, submission.end), has_own_place)

    def _set_repeated_apart(self, digests: list[bytes], ids: list[int]) -> None:
        for digest, id in zip(digests, ids, strict=True):
            if digest in self._repeated:
                self._repeated[digest].append(id)
            elif self._ids[digest] != id:
                del self._ids[digest]
                self._repeated[digest] = deque([id])

    def take(self, digest: bytes) -> int:
        """Return the id of the first unused call with these arguments, which is then used, or 0 if there is none."""
        return self._use(self._ids.pop(digest, 0), digest)

    def take_all(self, digests: list[bytes]) -> list[int]:
        """Return what `take` would for each. If they are consecutive tasks, that needs no loop in Python."""
        ids = list(map(self._ids.pop, digests, repeat(0)))
        first, end = ids[0], ids[0] + len(ids)
        if first and ids == list(range(first, end)) and self._used.find(1, first, end) < 0:
            self._used[first:end] = b"\1" * len(ids)
            return ids
        return list(map(self._use, ids, digests))

    def _use(self, id: int, digest: bytes) -> int:
        try:
            while not id or self._used[id]:
                id = self._repeated[digest].popleft()
        except LookupError:
            return 0
        self._used[id] = 1
        return id

    def take_range(self, indices: range) -> tuple[int, int]:
        """Return the first id and the count of the earlier tasks for the first of these items, which are then used.

        If the first item had no task, the id is 0, and the count is that of the items before one that may have had.
        """
        count_unknown = len(indices)
        for past, first in self._ranges:
            if past.step != indices.step:
                continue
            if indices[0] not in past:
                if past[0] in indices:
                    count_unknown = min(count_unknown, indices.index(past[0]))
                continue
            id = first + past.index(indices[0])
            end = min(first + len(past), id + len(indices))
            if self._used[id]:
                unused = self._used.find(0, id, end)
                count_unknown = min(count_unknown, (end if unused < 0 else unused) - id)
                continue
            used = self._used.find(1, id, end)
            count = (end if used < 0 else used) - id
            self._used[id : id + count] = b"\1" * count
            return id, count
        return 0, count_unknown


class History:
    """Answers a driver's questions about the tasks below `next_id`. Several threads may use it."""

    def __init__(self, run: RunDir, next_id: int) -> None:
        self.next_id = next_id
        self.used = bytearray(next_id)  # This has a 1 for each task whose call this driver has made.
        self.keys: dict[str, int] = {}
        self.parts: dict[bytes, dict[str, bytes]] = {}  # What each kind is made of, by the kind's first digest.
        self.by_name: dict[str, list[PastSubmission]] = defaultdict(list)
        self.writers: dict[bytes, list[int]] = defaultdict(list)  # The tasks that have each path as an output.
        self.overwritten: set[int] = set()  # A driver that did not ask for these tasks has written their outputs anew.
        self.late_inputs: set[bytes] = set()  # These did not exist yet when a call listed them.
        self.long_lived: dict[int, Needs] = {}  # These tasks are actors or services.
        self.results: PastResults | None = None
        self._submissions: RangeMap[PastSubmission] = RangeMap()
        self._by_kind: dict[bytes, list[PastSubmission]] = defaultdict(list)
        self._indexed: dict[bytes, PastCalls] = {}
        self._shifts: RangeMap[int] = RangeMap()  # The tasks that took the places of these have ids higher by so much.
        self.lock = threading.RLock()
        if next_id > 1:
            self._read(run)

    def _read(self, run: RunDir) -> None:
        from covey.client.resume.past_results import PastResults
        from covey.store.run_reader import RunReader

        self._reader = RunReader(run, proving=False)
        self.results = PastResults(self._reader, self.lock)
        for first, _, (block, submission) in self._reader.state.submitted.get(1, self.next_id):
            if first != block.first:  # An update has split the submission.
                continue
            if block.template.needs.role:
                self.long_lived[first] = block.template.needs
            if block.template.key:
                self.keys[block.template.key] = first
            if calls := submission.calls:
                start, step = submission.index or (0, 1)
                indices = range(start, start + step * block.count, step) if submission.index else None
                self._add(PastSubmission(first, block.end, name_of_work(block.template), calls, indices))
                if not block.template.key:
                    self._by_kind[calls.kind].append(self.by_name[name_of_work(block.template)][-1])

    def _add(self, submission: PastSubmission) -> None:
        first, end, name, calls, _ = submission
        self._submissions.put(first, end, submission)
        self.by_name[name].append(submission)
        if calls.parts is not None:
            self.parts[calls.kind[:DIGEST_BYTES]] = calls.parts
        for path in calls.outputs:
            self.writers[path].append(first)
        self.overwritten.update(calls.overwrites)
        self.late_inputs.update(calls.late_inputs)
        for offset, count, earlier in calls.replaced:
            self._shifts.assign(earlier, earlier + count, first + offset - earlier)

    def refresh(self) -> None:
        """Read which tasks have ended since."""
        with self.lock:
            self._reader.refresh()

    # Finding calls.

    def calls_of(self, kind: bytes) -> PastCalls | None:
        """Return the earlier calls of a kind, if there were any."""
        with self.lock:
            if kind in self._by_kind:
                self._indexed[kind] = PastCalls(self._by_kind.pop(kind), self.used)
            return self._indexed.get(kind)

    def latest(self, first: int, end: int) -> list[Span]:
        """Return the tasks that stand for these calls now, in the order of the calls. They are then used too."""
        found = []
        for low, high, shift in _cover(self._shifts, first, end):
            if shift is None:
                self.used[low:high] = b"\1" * (high - low)
                found.append((low, high))
            else:
                found += self.latest(low + shift, high + shift)
        return found

    def any_was_replaced(self, first: int, end: int) -> bool:
        return bool(self._shifts.get(first, end))

    def used_spans(self) -> list[Span]:
        return [match.span() for match in _USED_STRETCH.finditer(self.used)]

    def unused(self, spans: list[Span]) -> list[Span]:
        """Return the parts of these spans whose calls this driver has not made."""
        found = []
        for first, end in spans:
            while (first := self.used.find(0, first, end)) >= 0:
                stop = self.used.find(1, first, end)
                found.append((first, end if stop < 0 else stop))
                _, first = found[-1]
        return found

    # Questions about tasks.

    def submission_of(self, id: int) -> PastSubmission | None:
        return self._submissions.at(id)

    def outcomes(self, first: int, end: int) -> Iterator[tuple[int, int, Ended | None, PastSubmission | None]]:
        """Yield these tasks as spans that each have one outcome, or none yet, and are of one submission."""
        with self.lock:
            parts = _cover(self._reader.state.ended, first, end)
        for start, stop, ended in parts:
            for low, high, submission in _cover(self._submissions, start, stop):
                yield low, high, ended, submission

    def unended(self, spans: list[Span] | None = None) -> list[Span]:
        """Return those of these tasks, or of all, that were waiting or running when the journals were last read."""
        if self.next_id == 1:
            return []
        with self.lock:
            gaps = self._reader.state.ended.gaps
            return list(chain.from_iterable(gaps(*span) for span in ([(1, self.next_id)] if spans is None else spans)))

    def has_succeeded(self, id: int) -> bool:
        [(_, _, ended, _)] = self.outcomes(id, id + 1)
        return ended is not None and not ended.failure

    def any_is_running(self, first: int, end: int) -> bool:
        with self.lock:
            return bool(self._reader.state.running.get(first, end))


def _cover(values: RangeMap[V], first: int, end: int) -> list[tuple[int, int, V | None]]:
    """Return all ids between two as spans in order, each with its value, or with None if it has none."""
    parts = [*values.get(first, end), *((low, high, None) for low, high in values.gaps(first, end))]
    return sorted(parts, key=lambda part: part[0])
