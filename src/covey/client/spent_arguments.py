"""Frees the page cache that large arguments take, once their tasks have ended. The run directory still has them.

A stream of large arguments would otherwise fill the memory of the program's machine, or of its job. And the next
argument is written several times as fast into pages that have just been freed as into ones that have long been unused.
"""

import os
import threading
from collections import deque
from contextlib import suppress
from queue import SimpleQueue

from covey.model.value_refs import Extent, SplitValue, parse_value
from covey.store.run_directory import RunDir

_LEAST_BYTES = 1 << 20
_REMEMBERED_EXTENTS = 10_000
_TIMES_ADVISED = 4


class SpentArguments:
    """Follows the extents in one session's arguments. One that several calls have taken is left in memory."""

    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._is_shared: dict[Extent, bool] = {}
        self._spent: SimpleQueue[Extent | None] = SimpleQueue()
        self._is_closed = False
        with suppress(RuntimeError):  # Python is exiting.
            threading.Thread(target=self._free_pages, name="covey page cache", daemon=True).start()

    def note_packed(self, arguments: bytes) -> None:
        """Note that a new call has these arguments, which have been stored."""
        if len(self._is_shared) > _REMEMBERED_EXTENTS:
            self._is_shared.clear()
        for extent in _large_extents(arguments):
            self._is_shared[extent] = extent in self._is_shared

    def note_ended(self, arguments: bytes) -> None:
        """Note that the task with these arguments has ended."""
        for extent in _large_extents(arguments):
            self._spent.put(extent)

    def close(self) -> None:
        self._is_closed = True
        self._spent.put(None)

    def _free_pages(self) -> None:
        """Advise Linux of each spent extent, from a thread because that may wait for the disk.

        The first advice only starts writing the pages to the disk. So it is repeated with the next few extents.
        """
        latest: deque[Extent] = deque(maxlen=_TIMES_ADVISED)
        while (spent := self._spent.get()) and not self._is_closed:
            latest.append(spent)
            for extent in latest:
                if self._is_shared.get(extent):
                    continue
                with suppress(OSError), self._run.open(f"values/{extent.file}") as file:
                    os.posix_fadvise(file.fileno(), extent.offset, extent.length, os.POSIX_FADV_DONTNEED)


def _large_extents(arguments: bytes) -> list[Extent]:
    value = parse_value(arguments)
    if not isinstance(value, SplitValue):
        return []
    parts = (*value.pieces, *value.buffers)
    return [part for part in parts if isinstance(part, Extent) and part.length >= _LEAST_BYTES]
