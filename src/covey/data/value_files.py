"""Large arguments and results. They go to a file of their writer's, and a short reference travels in their place."""

import os
import threading
from hashlib import sha256

from covey.model import limits
from covey.model.errors import RunError
from covey.model.value_refs import StoredValue, pack_value
from covey.store.run_directory import RunDir
from covey.stored import stored_name


@stored_name
class Unstorable(RunError):
    """The disk would not take a value, which is no fault of its task."""


class ValueWriter:
    def __init__(self, run: RunDir, folder: str) -> None:
        self._run = run
        self._name = f"{folder}/{os.urandom(8).hex()}"
        self._lock = threading.Lock()
        self._written: dict[bytes, bytes] = {}  # by digest, so that one array passed to many tasks is stored once

    def shrink(self, data: bytes) -> bytes:
        """The data if it is small, and otherwise a reference to it."""
        return data if len(data) <= limits.INLINE_BYTES else self.store(data)

    def store(self, data: bytes) -> bytes:
        digest = sha256(data).digest()
        with self._lock:
            if digest not in self._written:
                if len(self._written) > 1000:
                    self._written.clear()
                path = self._run / f"values/{self._name}"
                try:
                    os.makedirs(os.path.dirname(path), exist_ok=True)
                    with open(path, "ab") as file:
                        offset = file.tell()
                        file.write(data)
                except OSError as error:
                    raise Unstorable(f"cannot write {path}: {error.strerror}") from None
                self._written[digest] = pack_value(StoredValue(self._name, offset, len(data), digest))
            return self._written[digest]


def read_stored(run: RunDir, stored: StoredValue) -> bytes:
    if isinstance(stored, bytes):  # TRANSITIONAL
        stored = __import__("covey.model.value_refs", fromlist=["x"]).parse_value(stored)
    name, offset, length, digest = stored.file, stored.offset, stored.length, stored.digest
    try:
        data = run.read(f"values/{name}", offset, length)
    except OSError as error:
        raise RunError(f"{run / f'values/{name}'} cannot be read: {error.strerror}") from None
    if sha256(data).digest() != digest:
        raise RunError(f"{run / f'values/{name}'} is damaged at offset {offset}: a checksum does not match")
    return data
