"""Keeps a run's journals open, each with its index, for any number of readers that want only some tasks."""

import threading
from contextlib import suppress
from zlib import crc32

from covey.store.journal import JournalReader
from covey.store.journal_index import (
    ENTRY_BYTES,
    INDEX_SUFFIX,
    SEGMENT_BYTES,
    EntryMaker,
    JournalIndex,
    Segmenter,
    end_of_segment,
    whole_entries,
)
from covey.store.run_directory import RunDir

_BYTES_WORTH_AN_ENTRY = 4096  # Fewer than this at the end of a journal are read by every reader.


class IndexedJournal:
    """One open journal. Several threads may use it, each with a reader of its own."""

    def __init__(self, node: str, path: str) -> None:
        self.node = node
        self.path = path
        self._first_reader = JournalReader(path)
        self._index = JournalIndex()
        self._bytes_read = 0  # Of the index file.
        self._checksum = 0  # Of those bytes.
        self._was_asked = False
        self._lock = threading.Lock()

    def reader(self) -> JournalReader:
        """Return a new reader, at the journal's start."""
        return self._first_reader.another()

    def freeze(self) -> None:
        """Hide from the readers made from now on whatever is written after this moment."""
        self._first_reader.freeze()

    def index(self) -> JournalIndex:
        """Return the index, which covers all of the journal but its last segment.

        If it is asked for again, that segment is likely to be read again too, and so gets an entry as well.
        """
        with self._lock:
            size = self._first_reader.size()
            if size > SEGMENT_BYTES and size - self._index.end > _BYTES_WORTH_AN_ENTRY:
                self._read_index_file()
            if size - self._index.end > (_BYTES_WORTH_AN_ENTRY if self._was_asked else 2 * SEGMENT_BYTES):
                self._index_the_rest()
            self._was_asked = True
        return self._index

    def _read_index_file(self) -> None:
        try:
            with open(self.path + INDEX_SUFFIX, "rb") as file:
                file.seek(self._bytes_read)
                entries = whole_entries(file.read(), self._checksum)
        except FileNotFoundError:
            return
        # After a power cut, or during an upload, the index may be ahead of its journal.
        length = len(entries)
        while length and not self._first_reader.is_written_up_to(end_of_segment(entries, length)):
            length -= ENTRY_BYTES
        entries = entries[:length]
        self._bytes_read += length
        self._checksum = crc32(entries, self._checksum)
        self._index.extend(entries)

    def _index_the_rest(self) -> None:
        """Make the entries that the file lacks: the last one, or all of them if an earlier release wrote the run."""
        reader = self.reader()
        reader.skip_to(self._index.end)
        maker = EntryMaker(self._index.clock)
        segments = Segmenter()
        for frame in reader.frames():
            segments.add(frame)
            if segments.full:
                self._index.extend(maker.entries_for(segments.full.pop()))
        if segments.open:
            self._index.extend(maker.entries_for(segments.open))


class IndexedJournals:
    """All the journals of a run. Outside the root, they stay readable even if the run directory is removed."""

    def __init__(self, run: RunDir) -> None:
        self.run = run
        self._journals: dict[str, IndexedJournal] = {}  # By path, in the order of `RunDir.journals`.
        self._is_frozen = False

    def list(self) -> list[IndexedJournal]:
        """Open any that are new, and return all, with the root's first."""
        if not self._is_frozen:
            with suppress(FileNotFoundError):
                known = self._journals
                self._journals = {
                    path: known.get(path) or IndexedJournal(node, path) for node, path in self.run.journals()
                }
        return [*self._journals.values()]

    def freeze(self) -> None:
        """Keep to what the journals hold now."""
        for journal in self.list():
            journal.freeze()
        self._is_frozen = True
