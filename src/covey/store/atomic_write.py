"""Writes a file so that readers, on any host, see either all of it or none."""

import os

DRAFT_SUFFIX = ".new"
"""Whoever lists a folder should pass over the files whose names end with this."""


def write_atomically(path: str | bytes, data: bytes, *, mode: int = 0o666, sync: bool = False) -> None:
    """Write a draft beside `path`, and rename it to that. The folder must exist.

    Each draft has a name of its own, so several processes may write one path at once, and the last wins.
    `mode` is reduced by the umask. With `sync`, the data is on the disk before it takes the name.
    """
    draft = f"{os.fsdecode(path)}.{os.urandom(8).hex()}{DRAFT_SUFFIX}"
    try:
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    try:
        try:
            rest = memoryview(data)
            while rest:
                rest = rest[os.write(descriptor, rest) :]
            if sync:
                os.fsync(descriptor)
        finally:
            os.close(descriptor)
        os.replace(draft, path)
    except BaseException:
        os.unlink(draft)
        raise
