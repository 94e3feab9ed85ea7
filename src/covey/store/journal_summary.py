"""The summary of a journal, from which a whole run is read without a step for each of its long tasks.

Such a task has several records, and most say only that it began, succeeded and was accepted. For each segment of a
journal, the summary has those facts as columns of numbers, and points to the frames that hold anything else. Like the
index, it only spares work: a reader takes from the journal whatever the summary does not cover.
"""

import struct
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from zlib import crc32

import msgspec

from covey.model.base_struct import Data
from covey.model.id_ranges import merge_spans
from covey.model.journal_records import Began, Clock, Ended, Finished, Record
from covey.model.task_spec import COPIES, Span

SUMMARY_SUFFIX = ".summary"

_HEAD = struct.Struct("<II")  # The length and the checksum of the MessagePack that follows.
_encode = msgspec.msgpack.Encoder().encode


class SuccessColumns(Data):
    """Successful attempts, each at one task on one node, in the order of their ids. Each column is an array."""

    epoch: int
    attempt: int
    ids: bytes
    starts: bytes
    ends: bytes
    cpu_seconds: bytes = b""  # This and the next are empty if the attempts were not metered.
    peaks: bytes = b""


class SegmentSummary(Data):
    """What one segment of a journal holds."""

    end: int
    clock: float  # The time of its last `Clock`.
    frames: list[tuple[int, float]]  # These must be read. Each has its offset, and the time of the `Clock` before it.
    accepted: list[tuple[int, bytes, bytes]]  # In its other frames: an epoch, and the firsts and ends of successes.
    successes: list[SuccessColumns]
    running: msgspec.Raw  # The `Began` records of all attempts that have not finished by its end.

    def running_attempts(self) -> list[Began]:
        return msgspec.msgpack.decode(self.running, type=list[Began])


class SummaryMaker:
    """Summarises the segments of one journal, in order."""

    def __init__(self) -> None:
        self._clock = 0.0
        self._running: dict[tuple[int, int], Began] = {}  # By id and epoch.

    def summarise(self, frames: Iterable[tuple[int, list[Record]]], end: int) -> bytes:
        """Return what the summary's file gets for a segment, given the offset and the records of each frame."""
        to_read = []
        accepted: dict[int, list[Span]] = defaultdict(list)
        successes: dict[tuple[int, int, bool], list[Finished]] = defaultdict(list)
        for offset, records in frames:
            is_routine = all(map(self._is_routine, records))
            if not is_routine:
                to_read.append((offset, self._clock))
            for record in records:
                if type(record) is Clock:
                    self._clock = record.time
                elif type(record) is Began:
                    self._running[record.id, record.epoch] = record
                elif type(record) is Finished:
                    self._running.pop((record.first, record.epoch), None)
                    if is_routine:
                        successes[record.epoch, record.attempt, bool(record.usage and record.usage[0])].append(record)
                elif is_routine and type(record) is Ended:
                    accepted[record.epoch].append((record.first, record.end))
        summary = SegmentSummary(
            end,
            self._clock,
            to_read,
            [(epoch, *_span_columns(spans)) for epoch, spans in accepted.items()],
            [_success_columns(records, is_metered) for (_, _, is_metered), records in successes.items()],
            msgspec.Raw(_encode(list(self._running.values()))),
        )
        payload = _encode(summary)
        return _HEAD.pack(len(payload), crc32(payload)) + payload

    def _is_routine(self, record: Record) -> bool:
        if type(record) is Finished:
            is_plain = not record.failure and not record.gang and record.first < COPIES
            return is_plain and len(record.ends) == 1 and record.start <= record.ends[0]
        if type(record) is Clock:
            return not record.capacity and 0 < self._clock <= record.time
        return type(record) is Began or (type(record) is Ended and not record.failure)


def _span_columns(spans: list[Span]) -> tuple[bytes, bytes]:
    firsts, ends = zip(*merge_spans(spans), strict=True)
    return array("q", firsts).tobytes(), array("q", ends).tobytes()


def _success_columns(records: list[Finished], is_metered: bool) -> SuccessColumns:
    records.sort(key=lambda record: record.first)
    usages = [record.usage[0] for record in records if record.usage and record.usage[0]] if is_metered else []
    return SuccessColumns(
        records[0].epoch,
        records[0].attempt,
        array("q", [record.first for record in records]).tobytes(),
        array("d", [record.start for record in records]).tobytes(),
        array("d", [record.ends[0] for record in records]).tobytes(),
        array("d", [cpu_seconds for cpu_seconds, _ in usages]).tobytes(),
        array("q", [peak for _, peak in usages]).tobytes(),
    )


def read_summaries(journal_path: str) -> Iterator[SegmentSummary]:
    """Yield the summaries of a journal's segments in order, as far as they are whole."""
    try:
        file = open(journal_path + SUMMARY_SUFFIX, "rb")  # noqa: SIM115
    except FileNotFoundError:
        return
    with file:
        while len(head := file.read(_HEAD.size)) == _HEAD.size:
            length, checksum = _HEAD.unpack(head)
            payload = file.read(length)
            if not length or crc32(payload) != checksum:
                return
            yield msgspec.msgpack.decode(payload, type=SegmentSummary)
