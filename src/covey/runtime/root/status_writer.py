"""Keeps the files that `covey status` reads up to date, without a write for every task."""

from contextlib import suppress

from covey.core.events import WriteStatus
from covey.model.journal_records import PilotStateChanged, RunCounts
from covey.model.nodes import Node
from covey.store.run_directory import PULSE, RunDir
from covey.system.loop import Loop

_DELAY = 0.05


class StatusWriter:
    def __init__(self, loop: Loop, run: RunDir, incarnation: int) -> None:
        self._loop, self._run, self._incarnation = loop, run, incarnation
        self._tally = RunCounts()
        self._nodes: list[Node] | None = None
        self._pilots: list[PilotStateChanged] | None = None
        self._stale = False
        loop.later(PULSE, self._pulse)

    def note(self, action: WriteStatus) -> None:
        self._tally, self._nodes = action.tally, action.nodes or self._nodes
        self._pilots = action.pilots or self._pilots
        if not self._stale:
            self._stale = True
            self._loop.later(_DELAY, self.flush)

    def flush(self) -> None:
        if self._stale:
            nodes, self._nodes, self._stale = self._nodes, None, False
            pilots, self._pilots = self._pilots, None
            with suppress(OSError):  # A full disk shows in the journal, which is what counts.
                self._run.publish(self._incarnation, self._tally, nodes, pilots)

    def _pulse(self) -> None:
        self._stale = True
        self.flush()
        self._loop.later(PULSE, self._pulse)
