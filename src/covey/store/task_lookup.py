"""Looks up single tasks in a run's journals, in a time and a memory that do not grow with the run."""

import threading
from collections import deque

from covey.model.task_spec import Span
from covey.store.indexed_journals import IndexedJournals
from covey.store.run_reader import RunReader

_FEWEST_TASKS = 64
_MOST_TASKS = 8192
_REMEMBERED_READERS = 8


class TaskLookup:
    """Reads a task together with its neighbours, and more of them each time that the caller goes on in order.

    Several threads may use it.
    """

    def __init__(self, journals: IndexedJournals) -> None:
        self._journals = journals
        self._readers: deque[tuple[Span, RunReader]] = deque(maxlen=_REMEMBERED_READERS)  # The newest comes first.
        self._lock = threading.Lock()

    def reader(self, id: int) -> RunReader:
        """Return a reader that knows this task, and has read its end if it has ended."""
        with self._lock:
            for (first, end), reader in self._readers:
                if first <= id < end:
                    ended = reader.state.ended.at(id)
                    if ended is None or ended.failure:  # A task that has failed may have been run again since.
                        reader.refresh()
                    return reader
            span = self._span_around(id)
            reader = RunReader(self._journals, only=[span], proving=False)
            self._readers.appendleft((span, reader))
            return reader

    def _span_around(self, id: int) -> Span:
        for (first, end), _ in self._readers:
            count = min(2 * (end - first), _MOST_TASKS)
            if end <= id < end + count:
                return end, end + count
            if max(1, first - count) <= id < first:
                return max(1, first - count), first
        first = id - (id - 1) % _FEWEST_TASKS
        return first, first + _FEWEST_TASKS
