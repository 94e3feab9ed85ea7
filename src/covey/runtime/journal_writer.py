"""The journal of a live node, which is written before anything is reported, and synced to disk in the background."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from covey.core.events import Write
from covey.model.journal_records import Clock
from covey.model.nodes import Capacity
from covey.store.journal import JournalWriter
from covey.store.run_directory import RunDir

_SYNC_INTERVAL = 5.0
"""The seconds between syncs, which is what a power cut can cost."""

_CLOCK_INTERVAL = 0.1
"""Every record is written within this many seconds of the `Clock` before it."""


class NodeJournal:
    """Writes the journal of one incarnation of a node.

    After the first write that fails, `failure` says why, `on_failure` is told once, and nothing more is written.
    """

    def __init__(self, run: RunDir, node: str, incarnation: int, on_failure: Callable[[str], object]) -> None:
        self._run = run
        self._node = node
        self._on_failure = on_failure
        self.failure = ""
        self._writer = JournalWriter(run / f"journal/{node}.{incarnation}")
        self._last_clock = 0.0
        self._unsynced = ["run.json", "key", "nodes", "journal", "."]
        self._synced_sizes: dict[str, int] = {}  # by the name of each file of large values
        self._closing = threading.Event()
        threading.Thread(target=self._keep_syncing, daemon=True).start()

    def write(self, action: Write) -> None:
        """Add a record to those that the next `flush` writes."""
        if not 0 <= time.time() - self._last_clock <= _CLOCK_INTERVAL:
            self.write_clock()
        if not self.failure:
            self._writer.append(action.record)

    def write_clock(self, capacity: Capacity | None = None) -> None:
        """Record that the node is alive now. A launcher gives its capacity the first time."""
        self._last_clock = time.time()
        if not self.failure:
            self._writer.append(Clock(self._last_clock, capacity))

    def flush(self) -> bool:
        """Write the waiting records, and return whether the file holds them all, so that they may be reported."""
        if self._writer.needs_flush and not self.failure:
            try:
                self._writer.flush()
            except OSError as error:
                self.failure = f"cannot write {error.filename}: {error.strerror}"
                self._on_failure(self.failure)
        return not self.failure

    def finish(self) -> None:
        """Write the last records, and complete the journal's index."""
        if self.flush():
            self._writer.finish_index()

    def sync(self) -> None:
        """Put the journal on the disk. Large values go first, so that no record there names one that is not."""
        names = self._unsynced
        self._unsynced = []
        folder = f"values/{self._node}"
        with suppress(OSError):  # The folder is made with the first large value.
            for entry in os.scandir(self._run / folder):
                size = entry.stat().st_size
                if size != self._synced_sizes.get(entry.name):
                    self._synced_sizes[entry.name] = size
                    names += [f"{folder}/{entry.name}", folder, "values"]
        self._run.sync(*dict.fromkeys(names))
        self._writer.sync()

    def close(self) -> None:
        """Have the background thread sync the file once more and close it, for a node whose process goes on."""
        self._closing.set()

    def _keep_syncing(self) -> None:
        while not self._closing.wait(_SYNC_INTERVAL):
            self.sync()
        self.sync()
        self._writer.close()
