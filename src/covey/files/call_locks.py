"""Keeps two equal cached calls from running at once, in one run or in several that share a catalog.

The second waits for the first, and then finds its result in the catalog. This is the only place where covey locks a
file. The system frees the lock when its holder dies, so none is ever stale.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from covey.files.catalog import Catalog

LOCK_SUFFIX = b".lock"


@contextmanager
def running_alone(catalog: Catalog, key: str) -> Iterator[None]:
    """Wait until no other task has this key, and keep others out. A file system without locks keeps nobody out."""
    with ExitStack() as held:
        with suppress(OSError):
            path = catalog.prepare(key) + LOCK_SUFFIX
            while not _lock(path, held):
                held.close()
        yield


def _lock(path: bytes, held: ExitStack) -> bool:
    """Lock the file at this path until `held` is closed. Return False if the last holder has removed it meanwhile."""
    fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    held.callback(os.close, fd)
    fcntl.flock(fd, fcntl.LOCK_EX)
    held.callback(fcntl.flock, fd, fcntl.LOCK_UN)  # Closing would not do, if the task has forked.
    try:
        if not os.path.samestat(os.fstat(fd), os.stat(path)):
            return False
    except OSError:
        return False
    held.callback(_remove, path)
    return True


def _remove(path: bytes) -> None:
    with suppress(OSError):
        os.unlink(path)
