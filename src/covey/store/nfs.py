"""Gets past the caches of NFS, and of other file systems on which a host may not yet see what another has done.

By nfs(5), a host holds its writes back until the file is closed. It believes a file's size and pages until the file is
opened again, and that a name is missing until its folder is opened again. Reading a file that another host has
replaced fails. On a local disk, Lustre or GPFS, these functions cost no more than the plain calls.
"""

import errno
import os
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from io import FileIO
from typing import AnyStr, TypeVar

from covey.system.file_systems import LOCAL_KINDS, kind_of_file_system

_COHERENT_KINDS = LOCAL_KINDS | {b"lustre", b"gpfs"}
_MOST_STALE_READS = 10

T = TypeVar("T")


@lru_cache(1024)
def is_nfs_like(folder: str | bytes) -> bool:
    """Tell whether a folder lies on a file system that is not known to keep its hosts' caches coherent."""
    return kind_of_file_system(folder) not in _COHERENT_KINDS


def forget_misses(folder: AnyStr) -> None:
    """Make this host ask again for names that it has found missing in a folder. That may be one of them itself."""
    try:
        os.close(os.open(folder or ".", os.O_RDONLY | os.O_DIRECTORY))
    except FileNotFoundError:
        if folder:
            forget_misses(os.path.dirname(folder))
            with suppress(OSError):
                os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
    except OSError:
        pass


def forget_attributes(path: AnyStr, top: AnyStr) -> None:
    """Make the next `stat` of a file true. `top` is a folder on the same file system, which stands for many paths."""
    if is_nfs_like(top) and os.path.isfile(path):
        with suppress(OSError):
            os.close(os.open(path, os.O_RDONLY))


def afresh(call: Callable[[AnyStr], T], path: AnyStr, top: AnyStr) -> T:
    """Call a function such as `os.stat` with a path, even one that was missing a moment ago."""
    try:
        return call(path)
    except FileNotFoundError:
        if not is_nfs_like(top):
            raise
    forget_misses(os.path.dirname(path))
    return call(path)


def read_afresh(path: AnyStr, top: AnyStr) -> bytes:
    """Return all of a file. If another host replaces it meanwhile, return the new one."""
    attempts = 1
    while True:
        try:
            with afresh(FileIO, path, top) as file:
                return file.readall()
        except OSError as error:
            if error.errno != errno.ESTALE or attempts == _MOST_STALE_READS:
                raise
        attempts += 1


def with_the_rest(data: bytes, fd: int, length: int, offset: int) -> bytes:
    """Return what a read of `length` bytes at `offset` has given, with any of them that it missed.

    While another thread or process opens a growing file, a read can end where the file ended before.
    """
    if len(data) < length:
        length = min(length, os.fstat(fd).st_size - offset)
        for _ in range(_MOST_STALE_READS):
            if len(data) >= length:
                break
            data += os.pread(fd, length - len(data), offset + len(data))
    return data


def exists_afresh(path: AnyStr, top: AnyStr) -> bool:
    """Tell whether a file or a folder is there now."""
    if not is_nfs_like(top):
        return os.path.exists(path)
    with suppress(OSError):
        afresh(os.stat, path, top)
        forget_attributes(path, top)  # It may have been deleted since this host has seen it.
    return os.path.exists(path)


def delete_files(folder: str, outside: str) -> None:
    """Delete the files below a folder by way of another folder, so that none that is open keeps the first alive.

    NFS only renames such a file to `.nfsXXXX`, in the folder where it is deleted, until it is closed.
    """
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                os.rename(f"{parent}/{name}", moved := f"{outside}/.covey-{os.urandom(8).hex()}")
                os.unlink(moved)


def show_writes(fd: int) -> None:
    """Let other hosts see what was written to a file that stays open. Unlike a sync, this waits for no local disk."""
    os.close(os.dup(fd))
