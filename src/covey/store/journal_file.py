"""The open files behind the readers of journals.

A reader keeps its file open, so that a program can read its results even after the run directory has been removed.
A run gains a journal with every start of a node, though. So the root, which ends with its run, keeps only a few open.
"""

import os
from collections.abc import Callable
from functools import lru_cache
from io import FileIO

from covey.model.errors import RunError
from covey.store.nfs import with_the_rest

_FEW_FILES = 8


class _SharedFile(FileIO):
    """A file that is closed, with no warning, once the last of its users has let go of it."""

    def __init__(self, path: str) -> None:
        """Open it. Every node's journal may be open at once, so the soft limit on files is raised as it draws near."""
        try:
            super().__init__(path)
        except OSError as error:
            raise _unreadable(path, error) from None
        if 2 * self.fileno() > os.sysconf("SC_OPEN_MAX"):
            import resource

            _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))

    def __del__(self) -> None:
        self.close()


class JournalFile:
    """One journal's bytes. Several readers and threads may share it. Raise RunError if it cannot be opened."""

    _open_or_reuse: Callable[[str], _SharedFile] | None = None

    def __init__(self, path: str) -> None:
        self._path = path
        file = self._open()
        self._held = None if JournalFile._open_or_reuse else file

    @classmethod
    def keep_few_open(cls) -> None:
        """Have this process keep open only the journals that it has read last, and open the others again at need."""
        cls._open_or_reuse = lru_cache(_FEW_FILES)(_SharedFile)

    def _open(self) -> _SharedFile:
        return (JournalFile._open_or_reuse or _SharedFile)(self._path)

    def read(self, length: int, offset: int) -> bytes:
        file = self._held or self._open()  # While this name has it, no other thread can have it closed.
        try:
            return with_the_rest(os.pread(file.fileno(), length, offset), file.fileno(), length, offset)
        except OSError as error:
            raise _unreadable(self._path, error) from None

    def size(self) -> int:
        file = self._held or self._open()
        try:
            return os.fstat(file.fileno()).st_size
        except OSError as error:  # Another host has deleted the run.
            raise _unreadable(self._path, error) from None


def _unreadable(path: str, error: OSError) -> RunError:
    return RunError(f"{path} cannot be read: {error.strerror}")
