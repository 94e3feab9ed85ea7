"""Stores the large values and output files that a volunteer sends, until one of its messages claims them."""

import os
from collections import deque
from contextlib import suppress
from hashlib import sha256

from covey.model import limits
from covey.model.value_refs import StoredValue, is_plain, pack_value
from covey.runtime.volunteers.protocol import UPLOADED, ProtocolViolation
from covey.store.node_folders import place_of
from covey.store.run_directory import RunDir

_MAX_UNCLAIMED = 4096


class _PartialUpload:
    """The file that is being received. The run chooses its name, and works out its hash."""

    def __init__(self, run: RunDir, node: str) -> None:
        self.name = f"{place_of(node)}/{os.urandom(8).hex()}"
        os.makedirs(run / f"values/{place_of(node)}", exist_ok=True)
        self._file = open(run / f"values/{self.name}", "xb")  # noqa: SIM115
        self._hash = sha256()

    def write(self, data: bytes) -> None:
        self._file.write(data)
        self._hash.update(data)

    def finish(self) -> StoredValue:
        size = self._file.tell()
        self._file.close()
        return StoredValue(self.name, 0, size, self._hash.digest())

    def close(self) -> None:
        with suppress(OSError):  # The disk may be full, and the file is not wanted.
            self._file.close()


class Uploads:
    """One volunteer's uploads, in order. Each is a file of its own among the node's values."""

    def __init__(self, run: RunDir, node: str) -> None:
        self._run = run
        self._node = node
        self._partial: _PartialUpload | None = None
        self._unclaimed: deque[StoredValue] = deque()
        self._unclaimed_bytes = 0

    def add(self, data: bytes, last: bool) -> None:
        """Store the next chunk."""
        self._unclaimed_bytes += len(data)
        if self._unclaimed_bytes > limits.UPLOAD_BYTES or len(self._unclaimed) >= _MAX_UNCLAIMED:
            raise ProtocolViolation(f"it sends more than {limits.UPLOAD_BYTES:,} bytes at once, which is the limit")
        if self._partial is None:
            self._partial = _PartialUpload(self._run, self._node)
        self._partial.write(data)
        if last:
            self._unclaimed.append(self._partial.finish())
            self._partial = None

    def claim(self) -> StoredValue:
        """Return the oldest complete upload, whose file is the caller's from now on."""
        if not self._unclaimed:
            raise ProtocolViolation("it names a value that it has not sent")
        upload = self._unclaimed.popleft()
        self._unclaimed_bytes -= upload.length
        return upload

    def accept_value(self, data: bytes) -> bytes:
        """Return a value that the volunteer has reported, as it is to be journalled. It must be plain data."""
        if data == UPLOADED:
            upload = self.claim()
            is_acceptable = is_plain(self._run.read(f"values/{upload.file}", 0, 1))
            data = pack_value(upload)
        else:
            is_acceptable = is_plain(data) and len(data) <= limits.INLINE_BYTES
        if not is_acceptable:
            raise ProtocolViolation("it sends a value that is not plain data")
        return data

    def close(self) -> None:
        """Delete what has not been claimed."""
        names = [upload.file for upload in self._unclaimed]
        if self._partial:
            self._partial.close()
            names.append(self._partial.name)
        for name in names:
            with suppress(OSError):
                os.unlink(self._run / f"values/{name}")
