"""The journal's file format: a header, then checksummed frames. docs/journal.md is its specification."""

import os
import struct
from collections.abc import Iterator
from typing import BinaryIO
from zlib import crc32

import msgspec

from covey.model.errors import RunError
from covey.model.journal_records import Output, Record, Submitted
from covey.store.format_1 import decode_records, to_stored

VERSION = 1
_MAGIC = b"covey-j\n"
_FIELDS = struct.Struct("<IQI")  # the payload's length, the task whose output it is or 0, the payload's checksum
_CHECK = struct.Struct("<I")
_HEAD = _FIELDS.size + _CHECK.size
_FRAME_RECORDS = 4096
_encode = msgspec.msgpack.Encoder().encode


def _checked(data: bytes) -> bytes:
    return data + _CHECK.pack(crc32(data))


_HEADER = _checked(_MAGIC + _CHECK.pack(VERSION))


def pack_frame(payload: bytes, task: int = 0) -> bytes:
    return _checked(_FIELDS.pack(len(payload), task, crc32(payload))) + payload


def unpack_frame(data: bytes) -> bytes | None:
    """The payload of the frame that `data` begins with, if it is whole."""
    payload = data[_HEAD : _HEAD + _FIELDS.unpack_from(data)[0]] if len(data) >= _HEAD else b""
    return payload if data.startswith(pack_frame(payload)) else None


class JournalWriter:
    """The one writer of a new file."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        self._frames = [_HEADER]
        self._records: list[Record] = []
        self._unsynced = False
        self._error: OSError | None = None

    def append(self, record: Record) -> None:
        if isinstance(record, Output):
            self._frames.append(pack_frame(_encode([record]), record.id))
        elif type(record) is Submitted:
            self._records.append(to_stored(record))
        else:
            self._records.append(record)

    def flush(self) -> None:
        """Hand all that was appended to the operating system, in one write. After a failure, fail for good."""
        if self._error:
            raise self._error
        if self._records:
            records, self._records = self._records, []
            for at in range(0, len(records), _FRAME_RECORDS):
                self._frames.append(pack_frame(_encode(records[at : at + _FRAME_RECORDS])))
        if self._frames:
            data = memoryview(b"".join(self._frames))
            self._frames.clear()
            try:
                while data:
                    data = data[os.write(self._fd, data) :]
            except OSError as error:
                self._error = OSError(error.errno, error.strerror, self.path)
                raise self._error from None
            self._unsynced = True

    def sync(self) -> None:
        """Put what was flushed on the disk. May be called from another thread."""
        if self._unsynced:
            self._unsynced = False
            try:
                os.fdatasync(self._fd)
            except OSError as error:  # NFS reports a full disk only now.
                self._error = OSError(error.errno, error.strerror, self.path)

    def close(self) -> None:
        os.close(self._fd)


class JournalReader:
    """Reads a file that may still be growing. It keeps the file open, so it outlives the run directory."""

    def __init__(self, path: str) -> None:
        self.path = path
        try:
            self._file: BinaryIO = open(path, "rb")  # noqa: SIM115
        except OSError as error:
            raise RunError(f"{path} cannot be read: {error.strerror}") from None
        self._at = 0

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def scan(self, *, output: bool) -> Iterator[tuple[int, int]]:
        """The offset and task of each frame that is new since the last scan: of output, or of the other records."""
        size = os.fstat(self._file.fileno()).st_size
        if size < len(_HEADER) or not (self._at or self._read_header()):
            return
        while self._at + _HEAD <= size:
            offset = self._at
            self._file.seek(offset)
            head = self._file.read(_HEAD)
            if head != _checked(head[: _FIELDS.size]):
                self._require_tail(offset, offset + _HEAD)
                return
            length, task, _ = _FIELDS.unpack_from(head)
            if offset + _HEAD + length > size:
                return
            self._at += _HEAD + length
            if bool(task) == output:
                yield offset, task

    def advance(self) -> Iterator[tuple[int, list[Record]]]:
        """`scan` for all but output, with each frame's `records`, at no system call for each."""
        read, seek = self._file.read, self._file.seek
        for offset, _ in self.scan(output=False):
            seek(offset)
            frame = read(self._at - offset)
            payload = frame[_HEAD:]
            whole = crc32(payload) == _FIELDS.unpack_from(frame)[2]
            yield offset, self._decode(offset, payload) if whole else self.records(offset)

    def records(self, offset: int) -> list[Record]:
        """Those in a frame that `scan` has found. A torn last frame has none."""
        head = os.pread(self._file.fileno(), _HEAD, offset)
        length, _, checksum = _FIELDS.unpack_from(head)
        payload = os.pread(self._file.fileno(), length, offset + _HEAD)
        if crc32(payload) != checksum:
            self._require_tail(offset, offset + _HEAD + length)
            return []
        return self._decode(offset, payload)

    def _decode(self, offset: int, payload: bytes) -> list[Record]:
        try:
            return decode_records(payload)
        except msgspec.DecodeError as error:
            raise RunError(f"{self.path}: the frame at offset {offset} cannot be read: {error}") from None

    def _read_header(self) -> bool:
        header = os.pread(self._file.fileno(), len(_HEADER), 0)
        if header == _HEADER:
            self._at = len(_HEADER)
        elif header.startswith(_MAGIC) and header == _checked(header[: -_CHECK.size]):
            (version,) = _CHECK.unpack_from(header, len(_MAGIC))
            raise RunError(f"{self.path} is in format {version}, and this covey reads format {VERSION}; upgrade covey")
        else:
            self._require_tail(0, len(_HEADER))
        return bool(self._at)

    def _require_tail(self, offset: int, end: int) -> None:
        """A bad frame is a write that was cut short if only zeros follow it. Anything else is damage."""
        while data := os.pread(self._file.fileno(), 1 << 20, end):
            if data.count(0) < len(data):
                raise RunError(f"{self.path} is damaged at offset {offset}: a checksum does not match")
            end += len(data)
