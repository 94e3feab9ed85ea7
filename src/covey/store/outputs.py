"""What tasks have printed, found in the launchers' journals."""

import threading
from collections.abc import Iterator

from covey.model.nodes import ROOT
from covey.model.records import Output
from covey.store.journal import JournalReader
from covey.store.rundir import RunDir


class Outputs:
    """An index from tasks to frames. Building it reads only the frames' heads."""

    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._readers: dict[str, JournalReader] = {}
        self._frames: dict[int, list[tuple[JournalReader, int]]] = {}
        self._lock = threading.Lock()

    def refresh(self, node: str | None = None, only: set[int] | None = None) -> None:
        """Take in what is new, on one node or on all."""
        with self._lock:
            for name, path in self._run.journals(node):
                if name != ROOT:
                    reader = self._readers[path] = self._readers.get(path) or JournalReader(path)
                    for offset, id in reader.scan(output=True):
                        if only is None or id in only:
                            self._frames.setdefault(id, []).append((reader, offset))

    def ids(self) -> list[int]:
        return sorted(self._frames)

    def read(self, id: int, epoch: int | None) -> Iterator[Output]:
        """The output of the attempt in this epoch, or of all attempts, in the order written."""
        for reader, offset in self._frames.get(id, ()):
            for record in reader.records(offset):
                if isinstance(record, Output) and epoch in (None, record.epoch):
                    yield record
