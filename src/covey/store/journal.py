"""Writes and reads journal files, which are a header followed by checksummed frames. docs/journal.md specifies them.

A frame holds either one piece of a task's output, or a list of other records. Its head tells which, so that a reader
can skip what it does not want.
"""

import os
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from zlib import crc32

import msgspec

from covey.model.errors import RunError
from covey.model.journal_records import Output, Record, Submitted
from covey.store.format_1 import decode_records, to_stored
from covey.store.frames import (
    FIELDS,
    HEAD_BYTES,
    READABLE_VERSIONS,
    UINT32,
    VERSION,
    pack_frame,
    with_checksum,
)
from covey.store.journal_file import JournalFile
from covey.store.journal_index import SEGMENT_BYTES, Frame, IndexWriter, Segmenter
from covey.store.nfs import is_nfs_like, show_writes

_MAGIC = b"covey-j\n"
_RECORDS_PER_FRAME = 4096
_READ_BYTES = 1 << 20
_READ_AHEAD_BYTES = 1 << 15
_HEAD = struct.Struct(FIELDS.format + "I")
_LAST_BYTES = 8  # A frame that ends with so many zeros has most likely been cut short.
_PAGE_BYTES = 4096
_encode = msgspec.msgpack.Encoder().encode


_HEADER = with_checksum(_MAGIC + UINT32.pack(VERSION))


class JournalWriter:
    """Creates a journal, and is its only writer. Records wait in memory until `flush`."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        self._frames = [_HEADER]
        self._records: list[Record] = []
        self._size = len(_HEADER)  # This includes the frames that wait.
        self._index = IndexWriter(path)
        self._segments = Segmenter()
        self._unsynced = False
        self._unshown = False
        self._error: OSError | None = None
        self.needs_flush = True  # The next `flush` has something to write, or a new failure to raise.

    def append(self, record: Record) -> None:
        """Add a record. Within one flush, output is written before all other records."""
        self.needs_flush = True
        if type(record) is Output:
            self._add_frame(pack_frame(_encode([record]), record.id), [], record.id)
        elif type(record) is Submitted:
            self._records.append(to_stored(record))
        else:
            self._records.append(record)

    def flush(self) -> None:
        """Hand all that was appended to the operating system, in one write.

        After one failure, every flush fails, so that nothing is written behind a torn frame.
        """
        self.needs_flush = False
        if self._error:
            raise self._error
        records, self._records = self._records, []
        if len(records) > _RECORDS_PER_FRAME:
            for start in range(0, len(records), _RECORDS_PER_FRAME):
                part = records[start : start + _RECORDS_PER_FRAME]
                self._add_frame(pack_frame(_encode(part)), part, 0)
        elif records:
            self._add_frame(pack_frame(_encode(records)), records, 0)
        if self._frames:
            data = b"".join(self._frames)
            self._frames.clear()
            try:
                written = os.write(self._fd, data)
                while written < len(data):
                    written += os.write(self._fd, memoryview(data)[written:])
            except OSError as error:
                self._error = OSError(error.errno, error.strerror, self.path)
                raise self._error from None
            self._unsynced = self._unshown = True
            if self._segments.full:
                self._extend_index()

    def show(self) -> None:
        """Let readers on other hosts see what was flushed. A failure is raised by the next flush."""
        if self._unshown:
            self._unshown = False
            self._try(show_writes)

    def finish_index(self) -> None:
        """Index the last frames too, after the last flush, so that no reader has to go through them."""
        if self._segments.open and self._size > SEGMENT_BYTES and not self._error and not self._frames:
            self._segments.end_segment()
            self._extend_index()

    def _extend_index(self) -> None:
        self.show()  # A reader that has the index passes over what it covers.
        self._index.add(self._segments.full)
        self._segments.full.clear()

    def _add_frame(self, data: bytes, records: list[Record], task: int) -> None:
        start = self._size
        self._size += len(data)
        self._frames.append(data)
        self._segments.add(Frame(start, self._size, records, task))

    def sync(self) -> None:
        """Put what was flushed on the disk. Another thread may call this. A failure is raised by the next flush."""
        if self._unsynced:
            self._unsynced = False
            self._try(os.fdatasync)

    def _try(self, call: Callable[[int], None]) -> None:
        try:
            call(self._fd)
        except OSError as error:  # NFS reports a full disk only now.
            self._error = OSError(error.errno, error.strerror, self.path)
            self.needs_flush = True

    @property
    def has_failed(self) -> bool:
        return bool(self._error)

    def close(self) -> None:
        os.close(self._fd)


class JournalReader:
    """Reads a journal that may still be growing. See journal_file.py for how long the file stays open."""

    def __init__(self, path: str, file: JournalFile | None = None) -> None:
        self.path = path
        self._file = file or JournalFile(path)
        self.position = 0  # Where the next frame begins. It is 0 until the header has been read.
        self._frozen_size: int | None = None
        self._is_on_nfs = is_nfs_like(os.path.dirname(path))

    def another(self) -> "JournalReader":
        """Return a reader of the same open file, which goes on by itself from the start."""
        reader = JournalReader(self.path, self._file)
        reader._frozen_size = self._frozen_size
        return reader

    def size(self) -> int:
        if self._frozen_size is not None:
            return self._frozen_size
        if self._is_on_nfs:
            with suppress(OSError):  # Only this renews the size and the pages that the open file has too.
                os.close(os.open(self.path, os.O_RDONLY))
        return self._file.size()

    def freeze(self) -> None:
        """Take the journal to end where it does now."""
        self._frozen_size = self.size()

    def is_written_up_to(self, end: int) -> bool:
        """Return whether the frame that ends here seems to have reached the disk."""
        last = self._file.read(_LAST_BYTES, end - _LAST_BYTES)
        return len(last) == _LAST_BYTES and any(last) and (self._frozen_size is None or end <= self._frozen_size)

    def skip_to(self, offset: int) -> None:
        """Go on from the start of a frame, or with 0 from the start of the journal."""
        if offset and not self.position:
            self._read_header()
        self.position = offset

    def scan_output(self, end: int | None = None) -> Iterator[tuple[int, int]]:
        """Yield the offset and the task of each new frame of output, up to the offset `end`.

        This and `advance` each skip the other's frames for good, so use one reader for one of them.
        """
        for offset, task, _ in self._walk(end, payloads=False):
            if task:
                yield offset, task

    def advance(self, end: int | None = None) -> Iterator[tuple[int, list[Record]]]:
        """Yield the offset and the records of each new frame that is not output, up to the offset `end`."""
        for offset, task, payload in self._walk(end, payloads=True):
            if not task:
                yield offset, self._decode(offset, payload)

    def frames(self) -> Iterator[Frame]:
        """Yield every new frame, as an index wants it."""
        for offset, task, payload in self._walk(None, payloads=True):
            yield Frame(offset, self.position, [] if task else self._decode(offset, payload), task)

    def _walk(self, end: int | None, payloads: bool) -> Iterator[tuple[int, int, bytes]]:
        """Yield the offset and the task of each new frame, and with `payloads` that of one which is not output.

        It stops before a frame that is not whole, where the next call tries again.
        """
        size = self.size() if end is None else end
        if size < len(_HEADER) or not (self.position or self._read_header()):
            return
        data = b""
        data_offset = self.position
        while self.position + HEAD_BYTES <= size:
            offset = self.position
            at = offset - data_offset
            if at + HEAD_BYTES > len(data):
                data, data_offset, at = self._file.read(_READ_AHEAD_BYTES, offset), offset, 0
                if len(data) < HEAD_BYTES:
                    return
            length, task, of_payload, of_head = _HEAD.unpack_from(data, at)
            if crc32(data[at : at + FIELDS.size]) != of_head:
                self._require_torn_tail(offset, data[at : at + HEAD_BYTES])
                return
            if offset + HEAD_BYTES + length > size:
                return
            payload: bytes | None = b""
            if payloads and not task:
                payload = data[at + HEAD_BYTES : at + HEAD_BYTES + length]
                if len(payload) < length or crc32(payload) != of_payload:
                    payload = self._payload(offset)
            if payload is None:
                return
            self.position += HEAD_BYTES + length
            yield offset, task, payload

    def records(self, offset: int) -> list[Record]:
        """Return the records in the frame at this offset. One that is torn, or still on its way, has none."""
        payload = self._payload(offset)
        return [] if payload is None else self._decode(offset, payload)

    def _payload(self, offset: int) -> bytes | None:
        head = self._file.read(HEAD_BYTES, offset)
        if len(head) < HEAD_BYTES:
            return None
        length, _, checksum = FIELDS.unpack_from(head)
        payload = self._file.read(length, offset + HEAD_BYTES)
        if crc32(payload) == checksum:
            return payload
        self._require_torn_tail(offset, head + payload)
        return None

    def _decode(self, offset: int, payload: bytes) -> list[Record]:
        try:
            return decode_records(payload)
        except msgspec.DecodeError as error:
            raise RunError(f"{self.path}: the frame at offset {offset} cannot be read: {error}") from None

    def _read_header(self) -> bool:
        """Check the header, and return False if its write was cut short."""
        header = self._file.read(len(_HEADER), 0)
        if header == _HEADER:
            self.position = len(_HEADER)
        elif header.startswith(_MAGIC) and header == with_checksum(header[: -UINT32.size]):
            (version,) = UINT32.unpack_from(header, len(_MAGIC))
            if version not in READABLE_VERSIONS:
                raise RunError(
                    f"{self.path} is in format {version}, and this covey reads format {VERSION}; upgrade covey"
                )
            self.position = len(_HEADER)
        else:
            self._require_torn_tail(0, header)
        return bool(self.position)

    def _require_torn_tail(self, offset: int, bad: bytes) -> None:
        """Raise RunError unless these bytes of a frame are bad because their write is under way, or was cut short."""
        end = offset + len(bad)
        while (data := self._file.read(_READ_BYTES, end)) and data.count(0) == len(data):
            end += len(data)
        if not data:
            return
        again = self._file.read(len(bad) + -(offset + len(bad)) % _PAGE_BYTES, offset)
        if again.startswith(bad) and not (self._is_on_nfs and _has_hole(again, offset, len(bad))):
            raise RunError(f"{self.path} is damaged at offset {offset}: a checksum does not match")


def _has_hole(data: bytes, offset: int, length: int) -> bool:
    """Tell whether zeros reach from within the first `length` bytes of some data to the end of a page.

    NFS sends the pages of a write in any order, so later ones may be there before earlier ones, or without them.
    """
    page_ends = range(_PAGE_BYTES - offset % _PAGE_BYTES, len(data) + 1, _PAGE_BYTES)
    return any(not any(data[max(0, min(end - _LAST_BYTES, length - 1)) : end]) for end in page_ends)
