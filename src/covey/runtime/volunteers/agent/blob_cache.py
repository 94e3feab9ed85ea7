"""A volunteer's cache of the values, modules, programs and files that runs have sent it, each named by its hash."""

import os
import time
from contextlib import suppress
from hashlib import file_digest

from covey.runtime.volunteers.protocol import BLOBS, Blob

_KEPT_SECONDS = 30 * 86400


def open_cache(path: str) -> str:
    """Make the cache if need be, delete the blobs that have not been used for 30 days, and return their folder."""
    os.makedirs(path, mode=0o700, exist_ok=True)
    folder = os.path.join(os.path.abspath(path), BLOBS)
    os.makedirs(folder, exist_ok=True)
    for entry in os.scandir(folder):
        with suppress(FileNotFoundError):  # Another `covey join` may be doing the same.
            if entry.stat().st_mtime < time.time() - _KEPT_SECONDS:
                os.unlink(entry)
    return folder


class BlobCache:
    """The blobs in a folder that several processes may share. This process downloads one at a time, into a draft."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._draft = os.path.join(folder, f"{os.urandom(8).hex()}.part")

    def path_of(self, blob: Blob) -> str:
        return os.path.join(self.folder, blob.digest.hex())

    def touch(self, blob: Blob) -> bool:
        """Mark a blob as used now, and return whether it is in the cache."""
        try:
            os.utime(self.path_of(blob))
        except FileNotFoundError:
            return False
        return True

    def append_to_draft(self, data: bytes) -> int:
        """Add a chunk to the draft, and return the draft's size."""
        with open(self._draft, "ab") as file:
            file.write(data)
            return file.tell()

    def keep_draft_as(self, blob: Blob) -> bool:
        """Put the draft into the cache if it has the blob's hash, and return whether it has."""
        with open(self._draft, "rb") as file:
            if file_digest(file, "sha256").digest() != blob.digest:
                return False
        os.replace(self._draft, self.path_of(blob))
        return True

    def discard_draft(self) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._draft)
