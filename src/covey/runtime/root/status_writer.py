"""Keeps the files that `covey status` reads up to date, without a write for every task."""

from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from covey.core.events import WriteNotes, WriteStatus
from covey.core.task_table import TaskTable
from covey.model.journal_records import PilotStateChanged, RunCounts
from covey.model.nodes import Node
from covey.model.task_notes import LiveNotes
from covey.store.run_directory import HEARTBEAT_SECONDS, RunDir
from covey.system.loop import Loop

_WRITE_DELAY = 0.05
_LONGEST_DELAY = 2.0
_SHARE_OF_TIME = 0.05  # On a slow file system, the delay grows so that writing takes only this much.


class StatusWriter:
    """Gathers the root's changes of status for a moment, and then writes the latest.

    It also writes every `HEARTBEAT_SECONDS` seconds, which is how other hosts tell that the root is alive.
    Each time it first calls `show_journals`, so that a reader on another host finds in those what the status tells of.
    """

    def __init__(
        self, loop: Loop, run: RunDir, incarnation: int, tasks: TaskTable, show_journals: Callable[[], object]
    ) -> None:
        self._loop = loop
        self._show_journals = show_journals
        self._delay = _WRITE_DELAY
        self._run = run
        self._incarnation = incarnation
        self._tasks = tasks
        self._has_listed_unended = False
        self._counts = RunCounts()
        self._unwritten_nodes: list[Node] | None = None
        self._unwritten_pilots: list[PilotStateChanged] | None = None
        self._is_stale = False
        if incarnation > 1 and run.notes():  # They are an earlier root's.
            self.write_notes(WriteNotes(LiveNotes([], {}, {})))
        loop.later(HEARTBEAT_SECONDS, self._keep_writing)

    def update(self, status: WriteStatus) -> None:
        before, self._counts = self._counts, status.counts
        if self._has_listed_unended and _has_taken_up_ended_tasks(before, status.counts):
            self._list_unended()
        if status.nodes:
            self._unwritten_nodes = status.nodes
        if status.pilots:
            self._unwritten_pilots = status.pilots
        if not self._is_stale:
            self._is_stale = True
            self._loop.later(self._delay, self.flush)

    def write_notes(self, order: WriteNotes) -> None:
        with suppress(OSError):
            self._run.publish_notes(order.notes)

    def flush(self) -> None:
        """Write now whatever has changed."""
        if not self._is_stale:
            return
        start = monotonic()
        self._show_journals()
        with suppress(OSError):  # A full disk shows in the journal, which is what counts.
            self._run.publish(self._incarnation, self._counts, self._unwritten_nodes, self._unwritten_pilots)
        self._delay = min(max(_WRITE_DELAY, (monotonic() - start) / _SHARE_OF_TIME), _LONGEST_DELAY)
        self._unwritten_nodes = None
        self._unwritten_pilots = None
        self._is_stale = False

    def _keep_writing(self) -> None:
        self._is_stale = True
        self.flush()
        self._list_unended()
        self._loop.later(HEARTBEAT_SECONDS, self._keep_writing)

    def _list_unended(self) -> None:
        from covey.store.unended_tasks import publish_unended

        self._has_listed_unended = True
        with suppress(OSError):
            publish_unended(self._run, self._incarnation, self._tasks)


def _has_taken_up_ended_tasks(before: RunCounts, now: RunCounts) -> bool:
    return now.failed < before.failed or now.cancelled < before.cancelled
