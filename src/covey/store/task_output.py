"""Finds what tasks have printed in the launchers' journals."""

import struct
import threading
from collections import defaultdict
from collections.abc import Iterator

from covey.model.journal_records import Output
from covey.model.nodes import ROOT
from covey.store.journal import JournalReader
from covey.store.run_directory import RunDir

_TASKS_PER_PAGE = 32
_ENTRY = struct.Struct("<BIQ")  # The task's position in its page, the journal's number, and the frame's offset.


class OutputIndex:
    """An index from tasks to the frames that hold their output. Several threads may use it.

    Building it reads only the frames' heads, and keeps 13 bytes of each. Consecutive tasks share a page of entries,
    since an object for each task would take far more memory.
    """

    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._journal_numbers: dict[str, int] = {}  # By path. Each is a position in `_readers`.
        self._readers: list[JournalReader] = []
        self._pages: dict[int, bytearray] = defaultdict(bytearray)
        self._lock = threading.Lock()

    def refresh(self, node: str | None = None) -> None:
        """Index the output that is new since the last call, on one node or on all."""
        with self._lock:
            for name, path in self._run.journals(node):
                if name == ROOT:
                    continue
                if path not in self._journal_numbers:
                    self._readers.append(JournalReader(path))
                    self._journal_numbers[path] = len(self._readers) - 1
                journal = self._journal_numbers[path]
                for offset, id in self._readers[journal].scan(output=True):
                    page, position = divmod(id, _TASKS_PER_PAGE)
                    self._pages[page] += _ENTRY.pack(position, journal, offset)

    def ids(self) -> Iterator[int]:
        """Yield the tasks that have printed anything, in order."""
        for page in sorted(self._pages):
            yield from sorted({page * _TASKS_PER_PAGE + position for position, _, _ in self._entries(page)})

    def read(self, id: int, epoch: int | None) -> Iterator[Output]:
        """Yield a task's output in one epoch, in the order written. With None, yield all of it, node by node."""
        page, wanted = divmod(id, _TASKS_PER_PAGE)
        for position, journal, offset in self._entries(page):
            if position == wanted:
                for record in self._readers[journal].records(offset):
                    if isinstance(record, Output) and epoch in (None, record.epoch):
                        yield record

    def _entries(self, page: int) -> Iterator[tuple[int, int, int]]:
        snapshot = bytes(self._pages.get(page, b""))  # Another thread may add to the page.
        return _ENTRY.iter_unpack(snapshot)
