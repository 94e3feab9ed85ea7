"""Writes large files at the least cost, and tells a disk of this host's own from a network's file system."""

import os
from collections.abc import Iterable
from functools import cache
from typing import Any

LOCAL_KINDS = frozenset({b"ext2", b"ext3", b"ext4", b"xfs", b"btrfs", b"f2fs", b"zfs", b"tmpfs", b"overlay"})
_WORTH_RESERVING_BYTES = 512 << 10
_FALLOC_FL_KEEP_SIZE = 1


def is_on_local_disk(path: str) -> bool:
    """Return whether a folder lies on a file system that is known to be local."""
    return kind_of_file_system(path) in LOCAL_KINDS


def kind_of_file_system(path: str | bytes) -> bytes:
    """Return the kernel's name for the kind of file system that a folder lies on, such as `ext4` or `nfs4`."""
    folder = os.path.join(os.fsencode(os.path.realpath(path)), b"")
    innermost, kind = b"", b""
    with open("/proc/self/mounts", "rb") as mounts:
        for line in mounts:
            _, escaped, its_kind, *_ = line.split(b" ")
            mount_point = os.path.join(escaped.replace(b"\\040", b" "), b"")
            if folder.startswith(mount_point) and len(mount_point) >= len(innermost):
                innermost, kind = mount_point, its_kind
    return kind


def write_chunks(fd: int, chunks: Iterable[bytes | bytearray | memoryview], offset: int) -> None:
    """Write at an offset. A full file system gives an OSError here, where a write to a mapping would give SIGBUS."""
    for chunk in chunks:
        rest = memoryview(chunk)
        while rest:
            written = os.pwrite(fd, rest, offset)
            offset += written
            rest = rest[written:]


def reserve(fd: int, offset: int, length: int) -> None:
    """Allocate blocks ahead of a large write, which halves its time on ext4. The file's size stays as it is.

    It is only a hint, so a failure is ignored. `os.posix_fallocate` would change the size, and write zeros over NFS.
    """
    if length >= _WORTH_RESERVING_BYTES:
        _libc().fallocate(fd, _FALLOC_FL_KEEP_SIZE, offset, length)


@cache
def _libc() -> Any:
    from ctypes import CDLL, c_int, c_long

    libc = CDLL(None)
    libc.fallocate.argtypes = [c_int, c_int, c_long, c_long]
    return libc
