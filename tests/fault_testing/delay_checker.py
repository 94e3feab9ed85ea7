"""This module checks, until the first fault, that reports are held back only as long as they may be.

- The root accepts what a future, a dependant or a client's wait needs as fast as the links allow.
- Its counts show every other success within two seconds more.
"""

from collections import deque
from typing import NamedTuple

from covey.core import events as e
from covey.model import client_messages as r
from covey.model.journal_records import Ended, Finished, Submitted
from covey.model.nodes import ROOT
from fault_testing.simulated_tree import SimulatedProcess

_STATUS_LAG = 2.0


class _Wait(NamedTuple):
    ids: range
    since: float
    waiter: int = 0  # This is the id of a dependant, whose end also ends its wait.


class DelayChecker:
    """Watches every turn. A failed check raises AssertionError."""

    def __init__(self, round_trip: float) -> None:
        """`round_trip` is the most that a message takes from the root to a launcher, with its answer."""
        self.checked_waits = 0
        self._round_trip = round_trip
        self._end_times: dict[int, float] = {}  # By id. That of a success is the launcher's.
        self._accepted: set[int] = set()
        self._waits: list[_Wait] = []
        self._recent_successes: deque[float] = deque()  # The root need not have counted these yet.
        self._successes = 0
        self._counted = 0

    def on_turn(self, process: SimulatedProcess, events: list[e.Event], actions: list[e.Action]) -> None:
        now = process.tree.clock.now
        while self._recent_successes and self._recent_successes[0] < now - _STATUS_LAG - self._round_trip:
            self._recent_successes.popleft()
        assert self._counted >= self._successes - len(self._recent_successes), "the run's counts lag too far behind"
        for event in events:
            for request in event.requests if isinstance(event, e.ClientSent) else ():
                if isinstance(request, r.Watch):
                    self._waits.append(_Wait(range(request.id, request.id + 1), now))
                elif isinstance(request, r.Wait):
                    self._waits += [_Wait(range(*span), now) for span in request.spans or ()]
        for action in actions:
            if isinstance(action, e.WriteStatus):
                self._counted = action.counts.done
            elif isinstance(action, e.Write):
                self._on_record(action.record, now)
        if process.name == ROOT and actions:
            self._check_waits(now)

    def _on_record(self, record: object, now: float) -> None:
        if isinstance(record, Finished) and not record.failure:
            self._end_times.update(dict.fromkeys(range(record.first, record.end), now))
            self._recent_successes += [now] * len(record.ends)
            self._successes += len(record.ends)
        elif isinstance(record, Ended):
            self._accepted.update(range(record.first, record.end))
            if record.failure:
                self._end_times.update(dict.fromkeys(range(record.first, record.end), now))
        elif isinstance(record, Submitted):
            first = record.first
            for each in record.submissions:
                ids = range(first, first + each.count)
                if each.template.collect:
                    parts = [ids] if each.template.bulk else [range(id, id + 1) for id in ids]
                    self._waits += [_Wait(part, now) for part in parts]
                self._waits += [_Wait(range(id, id + count), now, first) for id, count in each.after]
                self._waits += [_Wait(range(id, id + 1), now, first) for id, _ in each.inputs]
                first += each.count

    def _check_waits(self, now: float) -> None:
        waits = [wait for wait in self._waits if wait.waiter not in self._accepted]
        self._waits = []
        for wait in waits:
            if not self._accepted.issuperset(wait.ids):
                self._waits.append(wait)
                continue
            due = max(wait.since, *map(self._end_times.__getitem__, wait.ids)) + self._round_trip
            assert now <= due, f"tasks {wait.ids} were waited for, and were accepted {now - due:.3f} s late"
            self.checked_waits += 1
