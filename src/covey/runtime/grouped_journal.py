"""The journal of a launcher that has a process to itself, and may be one of thousands on a shared file system.

A thread does the writing, so that a slow file system holds up no task. It writes when a report waits for the journal,
and otherwise at most once in `GROUP_SECONDS`. Whatever piles up during one write goes into the next.
A record counts as written only once readers on other hosts can see it.
"""

import threading
from collections import deque
from collections.abc import Callable
from time import monotonic

from covey.model.journal_records import Output, Record
from covey.runtime.journal_writer import NodeJournal
from covey.store.run_directory import RunDir
from covey.system.loop import Loop, Timer

GROUP_SECONDS = 1 / 3
"""A record that no report waits for is written within so many seconds, and at once after so long a pause."""

_GROUP_BYTES = 1 << 20  # So much output is written without delay.
_MOST_WAITING_BYTES = 32 << 20  # With more output than this unwritten, the launcher waits, and so do its tasks.


class GroupedJournal(NodeJournal):
    """A `NodeJournal` that writes in the background. Records are counted from the first that it was given."""

    def __init__(
        self, loop: Loop, run: RunDir, node: str, incarnation: int, on_failure: Callable[[str], object]
    ) -> None:
        super().__init__(run, node, incarnation, on_failure)
        self._loop = loop
        self._count = 0
        self._records: list[Record] = []  # These have not been handed to the thread.
        self._output_bytes = 0  # Among them.
        self._next_write = 0.0
        self._timer: Timer | None = None
        self._waiting: deque[tuple[int, Callable[[], object]]] = deque()  # Each needs so many records written.

        # The thread shares these.
        self._changed = threading.Condition()
        self._handed_over: list[Record] = []
        self._handed_over_bytes = 0
        self._written = 0
        self._error: OSError | None = None
        threading.Thread(target=self._keep_writing, daemon=True).start()

    def when_written(self, callback: Callable[[], object]) -> None:
        self._waiting.append((self._count, callback))
        self._hand_over()

    def end_turn(self) -> None:
        if self._records:
            delay = self._next_write - monotonic()
            if delay <= 0 or self._output_bytes > _GROUP_BYTES:
                self._hand_over()
            elif not self._timer:
                self._timer = self._loop.later(delay, self._hand_over)
        if self._handed_over_bytes > _MOST_WAITING_BYTES or self._writer.has_failed:
            self.flush()
        self._call_back()

    def flush(self) -> bool:
        self._hand_over()
        with self._changed:
            self._changed.wait_for(lambda: self._written == self._count or self._error)
        self._call_back()
        return not self._error and super().flush()  # The thread is idle now. This finds a sync that has failed.

    def _append(self, record: Record) -> None:
        self._count += 1
        self._records.append(record)
        if type(record) is Output:
            self._output_bytes += len(record.data)

    def _hand_over(self) -> None:
        if not self._records:
            return
        if self._timer:
            self._timer.cancel()
            self._timer = None
        self._next_write = monotonic() + GROUP_SECONDS
        with self._changed:
            self._handed_over += self._records
            self._handed_over_bytes += self._output_bytes
            self._changed.notify_all()
        self._records = []
        self._output_bytes = 0

    def _call_back(self) -> None:
        while self._waiting and self._waiting[0][0] <= self._written and not self.failure:
            _, callback = self._waiting.popleft()
            callback()
        if self._error and not self.failure:
            self._fail(self._error)

    def _keep_writing(self) -> None:
        while not self._error:
            with self._changed:
                records = self._changed.wait_for(lambda: self._handed_over)
                self._handed_over = []
                self._handed_over_bytes = 0
            error = self._write_group(records)
            with self._changed:  # Once `flush` has returned, the loop may be closed. So it is woken under the lock.
                self._error = error
                if not error:
                    self._written += len(records)
                if self._waiting or error:
                    self._loop.wake()
                self._changed.notify_all()

    def _write_group(self, records: list[Record]) -> OSError | None:
        """Write records, and return the error if that fails."""
        try:
            for record in records:
                self._writer.append(record)
            self._writer.flush()
            self._writer.show()
            self._writer.flush()  # This raises if that has failed.
        except OSError as error:
            return error
        except Exception as error:  # The launcher must not wait for a thread that has died.
            return OSError(0, repr(error), self._writer.path)
        return None
