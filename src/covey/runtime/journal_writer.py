"""The journal of a live node, which is written before anything is reported, and synced to disk in the background."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from zlib import crc32

from covey.core.events import Write
from covey.model.journal_records import Clock, Record
from covey.model.nodes import ROOT, Capacity
from covey.store.journal import JournalWriter
from covey.store.node_folders import place_of
from covey.store.run_directory import RunDir

SYNC_SECONDS = 5.0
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
        name = f"journal/{place_of(node)}.{incarnation}"
        folder = os.path.dirname(name)
        if folder != "journal":
            os.makedirs(run / folder, exist_ok=True)
        self._writer = JournalWriter(run / name)
        self._last_clock = 0.0
        self._unsynced = ["run.json", "key", "nodes", "journal", "."] if node == ROOT else [folder, "journal"]
        self._synced_sizes: dict[str, int] = {}  # by the name of each file of large values
        self._closing = threading.Event()
        threading.Thread(target=self._keep_syncing, daemon=True).start()

    def write(self, action: Write) -> None:
        """Add a record to those that the next `flush` writes."""
        if not 0 <= time.time() - self._last_clock <= _CLOCK_INTERVAL:
            self.write_clock()
        if not self.failure:
            self._append(action.record)

    def write_clock(self, capacity: Capacity | None = None) -> None:
        """Record that the node is alive now. A launcher gives its capacity the first time."""
        self._last_clock = time.time()
        if not self.failure:
            self._append(Clock(self._last_clock, capacity))

    def when_written(self, callback: Callable[[], object]) -> None:
        """Call back, in order, once the file holds all records so far. If the journal fails, that is never."""
        if self.flush():
            callback()

    def end_turn(self) -> None:
        """See to it that the waiting records are written soon. Call this after every turn."""
        self.flush()

    def flush(self) -> bool:
        """Write the waiting records, and return whether the file holds them all, so that they may be reported."""
        if self._writer.needs_flush and not self.failure:
            try:
                self._writer.flush()
            except OSError as error:
                self._fail(error)
        return not self.failure

    def show(self) -> None:
        """Let readers on other hosts see what has been written. On NFS, this waits for the server."""
        self._writer.show()

    def finish(self) -> None:
        """Write the last records, and complete the journal's index."""
        if self.flush():
            self._writer.finish_index()

    def sync(self) -> None:
        """Put the journal on the disk. Large values go first, so that no record there names one that is not."""
        names = self._unsynced
        self._unsynced = []
        folder = f"values/{place_of(self._node)}"
        with suppress(OSError):  # The folder is made with the first large value.
            for entry in os.scandir(self._run / folder):
                size = entry.stat().st_size
                if size != self._synced_sizes.get(entry.name):
                    self._synced_sizes[entry.name] = size
                    names += [f"{folder}/{entry.name}", folder, os.path.dirname(folder), "values"]
        self._run.sync(*dict.fromkeys(names))
        self._writer.sync()

    def close(self) -> None:
        """Have the background thread sync the file once more and close it, for a node whose process goes on."""
        self._closing.set()

    def _append(self, record: Record) -> None:
        self._writer.append(record)

    def _fail(self, error: OSError) -> None:
        self.failure = f"cannot write {error.filename}: {error.strerror}"
        self._on_failure(self.failure)

    def _keep_syncing(self) -> None:
        # Nodes that have started together must not all sync together. The first few keep to the whole interval.
        is_one_of_many = place_of(self._node) != self._node
        pause = SYNC_SECONDS * (crc32(self._node[::-1].encode()) / (1 << 32) if is_one_of_many else 1)
        while not self._closing.wait(pause):
            self.sync()
            pause = SYNC_SECONDS
        self.sync()
        self._writer.close()
