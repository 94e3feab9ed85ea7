"""The files and large values that volunteers may fetch from the run, each named by its hash.

A volunteer can fetch only what has been offered to it with a task, so it cannot ask for a file by name.
"""

import os
import stat
from collections.abc import Iterator
from hashlib import file_digest
from typing import NamedTuple

from covey.data.loader import Loader
from covey.data.value_files import ValueWriter
from covey.model.nodes import ROOT
from covey.model.value_refs import StoredValue
from covey.runtime.volunteers.protocol import CHUNK_BYTES, Blob, File, ProtocolViolation
from covey.store.run_directory import RunDir


class RunFiles:
    """The run's values and the hashes of its files. One serves all volunteers, so that nothing is hashed twice."""

    def __init__(self, run: RunDir) -> None:
        self.run = run
        self.loader = Loader(run)
        self.values = ValueWriter(run, ROOT)
        self._blobs: dict[tuple[bytes, int, int], Blob] = {}  # by path, time of change and size

    def blob_of(self, path: bytes) -> Blob:
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            version = (path, status.st_mtime_ns, status.st_size)
            if version not in self._blobs:
                self._blobs[version] = Blob(file_digest(file, "sha256").digest(), status.st_size)
        return self._blobs[version]


class _Extent(NamedTuple):
    """Where a blob's bytes lie."""

    path: bytes
    offset: int
    length: int


class OfferedBlobs:
    """The blobs that one volunteer may fetch."""

    def __init__(self, files: RunFiles) -> None:
        self._files = files
        self._extents: dict[bytes, _Extent] = {}  # by hash

    def offer_value(self, value: StoredValue) -> Blob:
        path = os.fsencode(self._files.run / f"values/{value.file}")
        self._extents[value.digest] = _Extent(path, value.offset, value.length)
        return Blob(value.digest, value.length)

    def offer_files(self, path: bytes, name: bytes) -> Iterator[File]:
        """Offer a file, or all the regular files in a folder, and yield each with the name it gets on the volunteer."""
        mode = os.stat(path).st_mode
        if stat.S_ISDIR(mode):
            for entry in sorted(os.listdir(path)):
                yield from self.offer_files(os.path.join(path, entry), os.path.join(name, entry))
        elif stat.S_ISREG(mode):
            blob = self._files.blob_of(path)
            self._extents[blob.digest] = _Extent(path, 0, blob.size)
            yield File(name, blob, executable=bool(mode & stat.S_IXUSR))

    def read(self, digest: bytes, offset: int) -> bytes:
        """Return the chunk of a blob at this offset. It is empty if the file can no longer be read."""
        extent = self._extents.get(digest)
        if extent is None or not 0 <= offset <= extent.length:
            raise ProtocolViolation("it asks for something that it has not been offered")
        try:
            with open(extent.path, "rb") as file:
                return os.pread(file.fileno(), min(CHUNK_BYTES, extent.length - offset), extent.offset + offset)
        except OSError:
            return b""
