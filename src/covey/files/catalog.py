"""The catalog of what covey has made, which outlives runs. docs/reference/files.md specifies it.

A record is a file that one process writes under a name of its own and then renames, so there are no locks, and any
task can look one up. A record that cannot be read is as good as none: the work is done again.
"""

import hashlib
import os
import shutil
import stat
from contextlib import suppress

import msgspec

VERSION = 1
HOME = b".covey/catalog"
_REMEMBERED_BYTES = 1 << 20  # Smaller files are hashed anew, which is as quick and cannot be fooled.


class FileLocation(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    sha256: str
    path: bytes = b""
    url: str = ""
    foreign: bool = False  # it was there before its task, so covey may not remove it
    sources: tuple[bytes, ...] = ()  # where an input came from


class CatalogRecord(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    plan: int = 0  # in which the task last ran
    since: int = 0  # the plan in which it last changed
    command: str = ""  # none while it runs; its outputs then have no digests, and are those that it may leave partial
    installed: tuple[str, str] | None = None
    inputs: dict[bytes, str] = {}
    outputs: dict[bytes, FileLocation] = {}
    version: str = ""  # of a remote source, in its server's words; or of an unfinished task's command and inputs
    result: bytes = b""


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(CatalogRecord).decode


def key_of(*parts: object) -> str:
    return hashlib.sha256(_encode(parts)).hexdigest()[:32]


def subworkflow_key(key: str) -> str:
    """Of the record of the inputs that a sub-workflow found by itself."""
    return key_of("inner inputs", key)


class Catalog:
    def __init__(self, folder: bytes) -> None:
        self.folder = folder
        self._home = b"%s/v%d" % (folder, VERSION)

    @classmethod
    def beside(cls, cwd: bytes) -> "Catalog":
        return cls(os.path.join(cwd, HOME))

    @property
    def exists(self) -> bool:
        return os.path.isdir(self._home)

    def create(self) -> None:
        os.makedirs(self.folder, 0o700, exist_ok=True)  # Results are pickles, and URLs may hold passwords.
        os.makedirs(self._home, exist_ok=True)

    def get(self, key: str) -> CatalogRecord | None:
        try:
            with open(self.path(key), "rb", buffering=0) as file:
                return _decode(file.read())
        except (OSError, ValueError):
            return None

    def put(self, key: str, record: CatalogRecord) -> None:
        path = self.path(key)
        partial = b"%s.%s" % (path, os.urandom(8).hex().encode())
        if not os.path.isdir(os.path.dirname(path)):
            self.create()
            os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(partial, "wb") as file:
            file.write(_encode(record))
        os.replace(partial, path)

    def note(self, key: str, record: CatalogRecord) -> None:
        """Add to a set of records, which many tasks may do at once."""
        self.put(f"{key}.set/{key_of(record)}", record)

    def notes(self, key: str) -> list[CatalogRecord]:
        try:
            names = sorted(os.listdir(self.path(f"{key}.set")))
        except OSError:
            return []
        return list(filter(None, (self.get(f"{key}.set/{name.decode()}") for name in names)))

    def take_notes(self, key: str) -> list[CatalogRecord]:
        found = self.notes(key)
        shutil.rmtree(self.path(f"{key}.set"), ignore_errors=True)
        return found

    def digest(self, path: bytes) -> str | None:
        """The SHA-256 of a file, or of a folder's names and contents. None if there is nothing to read."""
        try:
            status = os.stat(path)
            if stat.S_ISDIR(status.st_mode):
                return self._digest_folder(path)
            if not stat.S_ISREG(status.st_mode):  # Reading a pipe would empty it.
                return hashlib.sha256().hexdigest()
            if status.st_size < _REMEMBERED_BYTES:
                with open(path, "rb", buffering=0) as file:
                    return hashlib.sha256(file.read()).hexdigest()
            key, version = key_of("digest", path), f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
            if (known := self.get(key)) and known.version == version:
                return known.command
            with open(path, "rb", buffering=0) as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
        except OSError:
            return None
        if self.exists:
            with suppress(OSError):
                self.put(key, CatalogRecord(command=digest, version=version))
        return digest

    def _digest_folder(self, path: bytes) -> str:
        total = hashlib.sha256()
        for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
            if entry.name != b".covey":
                loops = entry.is_symlink() and entry.is_dir()
                total.update(_encode((entry.name, os.readlink(entry.path) if loops else self.digest(entry.path))))
        return total.hexdigest()

    def path(self, key: str) -> bytes:
        return b"%s/%s/%s" % (self._home, key[:2].encode(), key[2:].encode())
