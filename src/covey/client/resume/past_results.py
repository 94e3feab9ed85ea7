"""Reads the results of earlier drivers' tasks a record at a time, since a driver mostly asks for them in order."""

from functools import lru_cache
from threading import RLock

from covey.model.journal_records import Finished
from covey.store.journal import JournalReader
from covey.store.run_reader import RunReader

Stretch = tuple[int, int, list[bytes]]
"""The first id and the end of some tasks that have succeeded, and their results."""

_REMEMBERED_FRAMES = 16


class PastResults:
    """The results that a reader of the journals knows of. `lock` guards that reader."""

    def __init__(self, reader: RunReader, lock: RLock) -> None:
        self._reader = reader
        self._lock = lock
        self._records_in = lru_cache(_REMEMBERED_FRAMES)(_records_in)

    def stretch_from(self, id: int) -> Stretch | None:
        """Return the results of this task and of some that follow it, or None unless it is known to have succeeded."""
        with self._lock:
            ended = self._reader.state.ended.at(id)
            if not ended or ended.failure:
                return None
            attempts = self._reader.attempt_of(id)
            if attempts and attempts.epoch == ended.epoch:
                record = self._records_in(attempts.journal, attempts.offset).get((ended.epoch, attempts.first))
                if record and record.values:
                    _, end, _ = self._reader.state.ended.get(id, record.end)[0]
                    return id, end, record.values[id - record.first : end - record.first]
            value = self._reader.value(id)
            return None if value is None else (id, id + 1, [value])


def _records_in(journal: JournalReader, offset: int) -> dict[tuple[int, int], Finished]:
    """Return the records of attempts in a frame, by their epoch and first id."""
    return {(record.epoch, record.first): record for record in journal.records(offset) if type(record) is Finished}
