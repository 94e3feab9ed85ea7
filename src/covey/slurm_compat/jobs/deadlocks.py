"""Ways in which a run of jobs would never end, and what the desk does about each.

The root itself fails the jobs that can never start, but only once nothing is left that could change that.
"""

import time
from typing import TYPE_CHECKING

from covey.model.id_ranges import merge_spans
from covey.model.tree_messages import KILL, LEND, Mark
from covey.slurm_compat.jobs.table import NEVER, Row
from covey.slurm_compat.request import Request

if TYPE_CHECKING:
    from covey.slurm_compat.server import Server

_SETTLED = 3.0  # seconds without change, after which the jobs that wait are not about to start
_FUTILE = 10.0  # seconds for which a script may poll for jobs that can never start


class DeadlockBreaker:
    def __init__(self, desk: "Server") -> None:
        self._desk, self._ledger = desk, desk.ledger
        self.parents: dict[int, int] = {}  # of what jobs have submitted
        self._waiters: set[int] = set()  # jobs that have waited or polled for one of their own
        self._lenders: set[int] = set()
        self._stillness: tuple[object, float] = None, 0.0
        self._polls: tuple[object, float, int] = None, 0.0, 0

    def awaited(self, id: int) -> None:
        if id in self.parents:
            self._waiters.add(self.parents[id])

    def polled(self, call: Request, rows: list[Row]) -> None:
        """A script that keeps asking after jobs which can never start, while nothing else runs, would never end."""
        caller = presence.id if (presence := call.presence) else 0
        if any(self.parents.get(row.entry.first) == caller for row in rows):
            self._waiters.add(caller)
        doomed = [row for row in rows if row.reason == NEVER]
        if not doomed or not all(row.reason.startswith("Dep") or row.id == caller for row in self._ledger.rows()):
            return
        spans = [span for row in doomed for span in row.spans]
        state, now = (spans, self._ledger.history.next_id), time.monotonic()
        self._polls = (state, self._polls[1], self._polls[2] + 1) if state == self._polls[0] else (state, now, 1)
        if self._polls[2] > 2 and now > self._polls[1] + _FUTILE:
            for row in doomed:
                self._desk.notify(f"job {row.id} is cancelled: it can never start, and a script keeps waiting for it")
            self._desk.send(Mark(merge_spans(spans), KILL))

    def resolve(self) -> None:
        desk, ledger = self._desk, self._ledger
        self._waiters = set(filter(ledger.attempt, self._waiters))
        idle = set() if desk.driving else {id for id, hall in desk.halls.items() if hall.is_idle}
        if not idle and self._waiters <= self._lenders:
            return
        others = [row for row in ledger.rows() if row.id not in idle]
        running = {row.id for row in others if row.state == "RUNNING"}
        reasons = {row.reason for row in others}
        state, now = (ledger.history.next_id, ledger.history.ended.size, running), time.monotonic()
        if state != self._stillness[0] or running - self._waiters:
            self._stillness = state, now
        settled = now > self._stillness[1] + _SETTLED
        if settled and "Resources" in reasons and (stuck := sorted(running - self._lenders)):
            desk.notify("jobs that only wait for jobs of their own lend their cores, since no others are free")
            desk.send(Mark(merge_spans((id, id + 1) for id in stuck), LEND))
            self._lenders.update(stuck)
        elif not others or (settled and not running and "BeginTime" not in reasons):
            for id in idle:
                desk.notify(f"reservation {id} is released, since nothing is left that could use it")
                ledger.released.add(id)
                desk.halls[id].close()
