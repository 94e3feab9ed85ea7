"""A node's journal while it runs: written before anything is reported, and synced in the background."""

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

SYNC = 5.0
"""Seconds between syncs, which is what a power cut can cost."""


class NodeJournal:
    def __init__(self, run: RunDir, node: str, number: int, on_failure: Callable[[str], object]) -> None:
        self._run, self._node, self._on_failure = run, node, on_failure
        self._writer = JournalWriter(run / f"journal/{node}.{number}")
        self._unsynced = ["run.json", "key", "nodes", "journal", "."]
        self._sizes: dict[str, int] = {}
        self.failure = ""
        self._stamped = 0.0
        self._closing = threading.Event()
        threading.Thread(target=self._keep_syncing, daemon=True).start()

    def write(self, action: Write) -> None:
        if time.time() - self._stamped > 0.1:
            self.stamp()
        if not self.failure:
            self._writer.append(action.record)

    def stamp(self, capacity: Capacity | None = None) -> None:
        self._stamped = time.time()
        if not self.failure:
            self._writer.append(Clock(self._stamped, capacity))

    def flush(self) -> bool:
        """Tell whether the journal holds all that was written, so that it may be reported."""
        if not self.failure:
            try:
                self._writer.flush()
            except OSError as error:
                self.failure = f"cannot write {error.filename}: {error.strerror}"
                self._on_failure(self.failure)
        return not self.failure

    def sync(self) -> None:
        """Large values go first, so that no record on the disk names one that is not."""
        names, self._unsynced = self._unsynced, []
        folder = f"values/{self._node}"
        with suppress(OSError):  # It is made with the first large value.
            for entry in os.scandir(self._run / folder):
                if self._sizes.get(entry.name) != (size := entry.stat().st_size):
                    self._sizes[entry.name] = size
                    names += [f"{folder}/{entry.name}", folder, "values"]
        self._run.sync(*dict.fromkeys(names))
        self._writer.sync()

    def _keep_syncing(self) -> None:
        while not self._closing.wait(SYNC):
            self.sync()
        self.sync()
        self._writer.close()

    def close(self) -> None:
        """For a node that ends while its process goes on."""
        self.stamp()
        self.flush()
        self._closing.set()
