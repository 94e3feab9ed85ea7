"""The index of a journal, which says in which parts of it the records and the output of a task may be.

A journal is cut into segments of whole frames. Each has an entry of a fixed size, with a few spans that cover all ids
in it. If those cover many other ids too, as when a root hears from many nodes at once, a Bloom filter of the ids
follows. The journal's writer appends these entries to a file beside it. That file only spares work: a reader checks
it, and makes the entries that it lacks from the journal itself.
"""

import os
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from heapq import nlargest
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple
from zlib import crc32

from msgspec import Struct

from covey.model import journal_records as records
from covey.model.id_ranges import RangeMap, merge_spans
from covey.model.journal_records import Record
from covey.model.task_spec import COPIES, Span

if TYPE_CHECKING:
    from covey.store.journal_summary import SummaryMaker

INDEX_SUFFIX = ".index"

SEGMENT_BYTES = 1 << 15
"""A segment ends once it has this many bytes of records, which a reader decodes in a few milliseconds."""

_OUTPUT_FRAME_BYTES = 64  # A reader passes over the payload of such a frame, however long it is.

THE_RUN: Span = (0, 1)
"""No task has the id 0. It stands for the records about the whole run: contexts, pilots and a node's capacity."""

# An entry is a row of 64-bit words. A segment that has fewer spans repeats its last, and one that has none has zeros.
_SPANS = 8
_START, _END, _CLOCK, _FIRST_ID = range(4)
_END_ID = _FIRST_ID + 2 * _SPANS - 1
_CHECKSUM = _END_ID + 1  # It covers the whole file up to itself, so that a reader need check only the last.
_WORDS = _CHECKSUM + 1
_WORD_BYTES = 8
ENTRY_BYTES = _WORDS * _WORD_BYTES

# A filter is kept in further rows, which start where they end. Their first and last ids are 0, and the words between
# those hold its bits. It has two bits for each page of ids.
_FILTER_ROWS = 8
_FILTER_WORDS_PER_ROW = 2 * _SPANS - 2
_FILTER_BITS = _FILTER_ROWS * _FILTER_WORDS_PER_ROW * 64
_IDS_PER_PAGE = 64
_MOST_FILTERED_PAGES = 1500  # More would set most of the bits.
_MOST_SOUGHT_PAGES = 200
_ODD_MULTIPLIER = 0x9E3779B97F4A7C15

_MICROSECONDS = 1e6
_SPANS_OF_A_SEARCH = 4

_OF_A_SPAN = frozenset({records.Finished, records.Ended, records.Requeued, records.Updated, records.OptionsChanged})
_OF_ONE_TASK = frozenset(
    {
        records.Began,
        records.NoteTaken,
        records.DataspaceCallApplied,
        records.CheckpointSaved,
        records.ReplicaResultChosen,
    }
)
_OF_THE_RUN = frozenset({records.ContextDefined, records.PilotStateChanged, records.PilotTemplateChanged})


class Frame(Struct, gc=False):
    """Where a frame is in its journal, with either its records or the task whose output it holds."""

    start: int
    end: int
    records: list[Record]
    task: int = 0


class Segment(NamedTuple):
    """Consecutive frames of a journal, with the time of the last `Clock` before them, or 0."""

    start: int
    end: int
    clock: float


def spans_of(record: Record) -> tuple[Span, ...]:
    """Return the ids under which a record is found. A kind that is not listed here is seen only by a whole reading."""
    kind = type(record)
    if kind in _OF_A_SPAN:
        return ((record.first, record.end),)  # type: ignore[union-attr, return-value]
    if kind in _OF_ONE_TASK:
        return ((record.id, record.id + 1),)  # type: ignore[union-attr]
    if type(record) is records.Clock:
        return (THE_RUN,) if record.capacity else ()
    if type(record) is records.Submitted:
        return ((record.first, record.first + sum([each.count for each in record.submissions])),)
    if type(record) is records.CopyPlaced:
        return (record.id, record.id + 1), (record.copy, record.copy + 1)
    if type(record) is records.CopyEnded:
        return ((record.copy, record.copy + 1),)
    return (THE_RUN,) if kind in _OF_THE_RUN else ()


def cover(spans: Iterable[Span], most: int) -> list[Span]:
    """Return at most so many spans that hold all of these ids, and as few others as they can."""
    merged = merge_spans(spans)
    if len(merged) <= most:
        return merged
    widest_gaps = sorted(nlargest(most - 1, range(1, len(merged)), key=lambda at: merged[at][0] - merged[at - 1][1]))
    return [
        (merged[low][0], merged[high - 1][1]) for low, high in zip([0, *widest_gaps], [*widest_gaps, 0], strict=True)
    ]


def _count_pages(spans: list[Span]) -> int:
    return sum((end - 1) // _IDS_PER_PAGE - first // _IDS_PER_PAGE + 1 for first, end in spans)


def _pages_of(spans: list[Span]) -> set[int]:
    return {page for first, end in spans for page in range(first // _IDS_PER_PAGE, (end - 1) // _IDS_PER_PAGE + 1)}


def _bits_of(page: int) -> list[tuple[int, int]]:
    """Return a page's bits in a filter, each as the position of its word among those of the rows, and its mask."""
    mixed = (page + 1) * _ODD_MULTIPLIER
    bits = []
    for shift in (24, 44):
        word, bit = divmod((mixed >> shift & 0xFFFFF) % _FILTER_BITS, 64)
        row, column = divmod(word, _FILTER_WORDS_PER_ROW)
        bits.append((row * _WORDS + _FIRST_ID + 1 + column, 1 << bit))
    return bits


class EntryMaker:
    """Turns the frames of a journal, in order, into entries."""

    def __init__(self, clock: float = 0.0) -> None:
        self._clock = clock
        self._checksum = 0

    def entries_for(self, frames: list[Frame]) -> bytes:
        """Return an entry for these frames, or several if some are about the whole run, which then stand alone."""
        entries = []
        start = frames[0].start
        spans: list[Span] = []
        for frame in frames:
            own = [(frame.task, frame.task + 1)] if frame.task else []
            clock = self._clock
            for record in frame.records:
                own += spans_of(record)
                if type(record) is records.Clock:
                    clock = record.time
            if THE_RUN in own:
                if start < frame.start:
                    entries.append(self._entry(start, frame.start, spans))
                self._clock = clock
                entries.append(self._entry(frame.start, frame.end, own))
                start, spans = frame.end, []
            else:
                self._clock = clock
                spans += own
        if start < frames[-1].end:
            entries.append(self._entry(start, frames[-1].end, spans))
        return b"".join(entries)

    def _entry(self, start: int, end: int, spans: list[Span]) -> bytes:
        exact = merge_spans(spans)
        covering = cover(exact, _SPANS) or [(0, 0)]
        padded = covering + covering[-1:] * (_SPANS - len(covering))
        clock = round(self._clock * _MICROSECONDS)
        entry = self._with_checksum(array("Q", [start, end, clock, *chain.from_iterable(padded)]))
        if len(exact) <= _SPANS or _count_pages(exact) > _MOST_FILTERED_PAGES:
            return entry
        pages = _pages_of(exact)
        if _count_pages(covering) <= 4 * len(pages):
            return entry
        rows = array("Q", [end, end, clock, *[0] * (_WORDS - _FIRST_ID)]) * _FILTER_ROWS
        for page in pages:
            for word, mask in _bits_of(page):
                rows[word] |= mask
        return entry + b"".join(self._with_checksum(rows[at : at + _CHECKSUM]) for at in range(0, len(rows), _WORDS))

    def _with_checksum(self, words: "array[int]") -> bytes:
        fields = words.tobytes()
        checksum = crc32(fields, self._checksum)
        last_word = array("Q", [checksum]).tobytes()
        self._checksum = crc32(last_word, checksum)
        return fields + last_word


def whole_entries(data: bytes, checksum: int) -> bytes:
    """Return those entries at the start of `data` that are as they were written. `checksum` is of all before them."""

    def are_whole(start: int, end: int, before: int) -> bool:
        last_word = end - _WORD_BYTES
        return array("Q", data[last_word:end])[0] == crc32(memoryview(data)[start:last_word], before)

    length = len(data) - len(data) % ENTRY_BYTES
    if length and not are_whole(0, length, checksum):
        for start in range(0, length, ENTRY_BYTES):
            if not are_whole(start, start + ENTRY_BYTES, checksum):
                return data[:start]
            checksum = crc32(data[start : start + ENTRY_BYTES], checksum)
    return data[:length]


def end_of_segment(entries: bytes, length: int) -> int:
    """Return where the last segment ends that the first `length` bytes of these entries describe."""
    return array("Q", entries[length - ENTRY_BYTES : length])[_END]


class Segmenter:
    """Gathers frames until they make up a segment."""

    def __init__(self) -> None:
        self.full: list[list[Frame]] = []  # The caller takes these away.
        self.open: list[Frame] = []
        self._weight = 0

    def end_segment(self) -> None:
        self.full.append(self.open)
        self.open = []
        self._weight = 0

    def add(self, frame: Frame) -> None:
        self.open.append(frame)
        self._weight += _OUTPUT_FRAME_BYTES if frame.task else frame.end - frame.start
        if self._weight >= SEGMENT_BYTES:
            self.end_segment()


class IndexWriter:
    """Appends to a journal's index and its summary as its segments are written. A short journal gets neither."""

    def __init__(self, journal_path: str) -> None:
        self._journal_path = journal_path
        self._maker = EntryMaker()
        self._summary_maker: SummaryMaker | None = None
        self._has_failed = False

    def add(self, segments: list[list[Frame]]) -> None:
        """Add segments that are in the journal. If that cannot be written, both files end there."""
        if self._has_failed:
            return
        from covey.store.journal_summary import SUMMARY_SUFFIX, SummaryMaker

        maker = self._summary_maker = self._summary_maker or SummaryMaker()
        summaries = [
            maker.summarise(((frame.start, frame.records) for frame in each), each[-1].end) for each in segments
        ]
        try:
            _append_to(self._journal_path + INDEX_SUFFIX, b"".join(map(self._maker.entries_for, segments)))
            _append_to(self._journal_path + SUMMARY_SUFFIX, b"".join(summaries))
        except OSError:
            self._has_failed = True


def _append_to(path: str, data: bytes) -> None:
    """Add to the end of a file that only its owner may read, and make it if need be."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab") as file:
        file.write(data)


class JournalIndex:
    """The entries of one journal, in order. Together they cover it up to `end`."""

    def __init__(self) -> None:
        self.end = 0
        self.clock = 0.0  # The time of the last `Clock` before that.
        self._words = array("Q")

    def extend(self, entries: bytes) -> None:
        """Add entries, but none whose segment has been covered already."""
        words = array("Q", entries)
        words = words[bisect_right(words[_END::_WORDS], self.end) * _WORDS :]
        if words:
            words[_START] = max(words[_START], self.end)
            self._words += words
            self.end = words[_END - _WORDS]
            self.clock = words[_CLOCK - _WORDS] / _MICROSECONDS

    def find(self, wanted: RangeMap[None], after: int = 0) -> Iterator[Segment]:
        """Yield in order the segments that end after an offset, and that may hold any of these ids."""
        if after >= self.end:
            return
        words = self._words
        skipped = self._count_up_to(after) * _WORDS
        lows, highs = words[skipped + _FIRST_ID :: _WORDS], words[skipped + _END_ID :: _WORDS]
        spans = [(first, end) for first, end, _ in wanted]
        candidates: set[int] = set()
        for first, end in cover(spans, _SPANS_OF_A_SEARCH):
            hulls = zip(range(skipped, len(words), _WORDS), lows, highs, strict=False)
            candidates.update([at for at, low, high in hulls if low < end and first < high])
        sought = list(map(_bits_of, _pages_of(spans))) if _count_pages(spans) <= _MOST_SOUGHT_PAGES else []
        for at in sorted(candidates):
            if sought and self._filter_rules_out(at, sought):
                continue
            if any(wanted.get(*span) for span in self._spans_at(at)):
                clock = words[at - _WORDS + _CLOCK] / _MICROSECONDS if at else 0.0
                yield Segment(max(after, words[at + _START]), words[at + _END], clock)

    def _filter_rules_out(self, at: int, sought: list[list[tuple[int, int]]]) -> bool:
        """Return whether the entry here has a whole filter, in which none of these pages has both of its bits."""
        words = self._words
        last_row = at + _FILTER_ROWS * _WORDS
        if last_row >= len(words) or words[last_row + _END] != words[at + _END]:
            return False
        at += _WORDS
        for (first_word, first_mask), (second_word, second_mask) in sought:
            if words[at + first_word] & first_mask and words[at + second_word] & second_mask:
                return False
        return True

    def end_of_task_ids(self, offset: int) -> int:
        """Return the id after the highest in the segments up to an offset, leaving out the ids of copies."""
        count = self._count_up_to(offset)
        highest = max(self._words[_END_ID : count * _WORDS : _WORDS], default=0)
        if highest <= COPIES:
            return highest
        entries = (at for at in range(0, count * _WORDS, _WORDS) if self._words[at + _END_ID])
        return max((end for at in entries for _, end in self._spans_at(at) if end <= COPIES), default=0)

    def _count_up_to(self, offset: int) -> int:
        """Return how many segments end at or before an offset."""
        return bisect_right(range(_END, len(self._words), _WORDS), offset, key=self._words.__getitem__)

    def _spans_at(self, at: int) -> set[Span]:
        ids = self._words[at + _FIRST_ID : at + _CHECKSUM]
        return set(zip(ids[::2], ids[1::2], strict=True))
