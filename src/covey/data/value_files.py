"""Writes and reads each `StoredValue`, which goes whole to its writer's file while a reference travels instead."""

import os
import threading

from covey.model import limits
from covey.model.errors import RunError
from covey.model.value_refs import StoredValue, pack_value
from covey.store.node_folders import place_of
from covey.store.run_directory import RunDir
from covey.stored import stored_name

_REMEMBERED_VALUES = 1000


@stored_name
class Unstorable(RunError):
    """The disk would not take a value, which is no fault of its task."""


@stored_name
class ValueLost(RunError):
    """A value is no longer where its reference says, or is damaged there."""


class InputLost(RunError):
    """A task cannot start because the result of another, which travelled as `value`, is lost."""

    def __init__(self, reason: str, value: bytes) -> None:
        super().__init__(reason)
        self.value = value


class ValueWriter:
    """Appends values to one new file in a folder under the run's `values/`. Several threads may use it."""

    def __init__(self, run: RunDir, folder: str) -> None:
        self._run = run
        self._file = f"{place_of(folder)}/{os.urandom(8).hex()}"
        self._lock = threading.Lock()
        # These go by digest, so that an array that is passed to many tasks is stored once.
        self._references: dict[bytes, bytes] = {}

    def shrink(self, data: bytes) -> bytes:
        """Return a value as it is if it is small, and otherwise store it and return a reference to it."""
        return data if len(data) <= limits.INLINE_BYTES else self.store(data)

    def store(self, data: bytes) -> bytes:
        """Store a value, and return a reference to it. Raise Unstorable if it cannot be written."""
        digest = _digest(data)
        with self._lock:
            if digest not in self._references:
                if len(self._references) > _REMEMBERED_VALUES:
                    self._references.clear()
                offset = self._append(data)
                self._references[digest] = pack_value(StoredValue(self._file, offset, len(data), digest))
            return self._references[digest]

    def _append(self, data: bytes) -> int:
        """Write at the end of the file, and return the offset."""
        path = self._run / f"values/{self._file}"
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "ab") as file:
                offset = file.tell()
                file.write(data)
        except OSError as error:
            raise Unstorable(f"cannot write {path}: {error.strerror}") from None
        return offset


def read_stored(run: RunDir, stored: StoredValue) -> bytes:
    """Return the value that a reference names. Raise ValueLost if it cannot be read, or is damaged."""
    name = f"values/{stored.file}"
    try:
        data = run.read(name, stored.offset, stored.length)
    except OSError as error:
        raise ValueLost(f"{run / name} cannot be read: {error.strerror}") from None
    if _digest(data) != stored.digest:
        raise ValueLost(f"{run / name} is damaged at offset {stored.offset}: a checksum does not match")
    return data


def _digest(data: bytes) -> bytes:
    from hashlib import sha256  # It loads OpenSSL, which a worker with only small values can do without.

    return sha256(data).digest()
