"""What tasks have printed, found in the launchers' journals."""

import struct
import threading
from collections import defaultdict
from collections.abc import Iterator

from covey.model.journal_records import Output
from covey.model.nodes import ROOT
from covey.store.journal import JournalReader
from covey.store.run_directory import RunDir

_PAGE = 32  # tasks
_ENTRY = struct.Struct("<BIQ")  # the task's place in its page, the journal's number, the frame's offset


class Outputs:
    """An index from tasks to frames. Building it reads only the frames' heads, and keeps 13 bytes of each."""

    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._numbers: dict[str, int] = {}  # by path
        self._readers: list[JournalReader] = []
        self._pages: dict[int, bytearray] = defaultdict(bytearray)
        self._lock = threading.Lock()

    def refresh(self, node: str | None = None) -> None:
        """Take in what is new, on one node or on all."""
        with self._lock:
            for name, path in self._run.journals(node):
                if name == ROOT:
                    continue
                if path not in self._numbers:
                    self._readers.append(JournalReader(path))
                    self._numbers[path] = len(self._numbers)
                number = self._numbers[path]
                for offset, id in self._readers[number].scan(output=True):
                    self._pages[id // _PAGE] += _ENTRY.pack(id % _PAGE, number, offset)

    def ids(self) -> Iterator[int]:
        """The tasks that have printed anything, in order."""
        for page in sorted(self._pages):
            yield from sorted({page * _PAGE + place for place, _, _ in self._entries(page)})

    def read(self, id: int, epoch: int | None) -> Iterator[Output]:
        """The output of the attempt in this epoch, in the order written; or of all attempts, node by node."""
        page, wanted = divmod(id, _PAGE)
        for place, number, offset in self._entries(page):
            if place == wanted:
                for record in self._readers[number].records(offset):
                    if isinstance(record, Output) and epoch in (None, record.epoch):
                        yield record

    def _entries(self, page: int) -> Iterator[tuple[int, int, int]]:
        return _ENTRY.iter_unpack(bytes(self._pages.get(page, b"")))  # a copy, since another thread may add to it
