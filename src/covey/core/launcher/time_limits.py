"""This module watches the clocks of a node's running tasks: their timeouts, their stalls, and their warning signals.

- Only a slot in the phase "running" has a clock. The timeout of an actor or a service counts only until it serves.
  So does the stall limit of a service, which shows no progress while nobody uses it.
- A task that asks for a warning gets one, before its timeout or the end of the allocation, whichever comes first.
"""

import math
from collections.abc import Callable, Mapping
from heapq import heapify, heappop, heappush

from covey.core.events import Action, SendSignal
from covey.core.launcher.slot import Slot
from covey.model.task_spec import Failure
from covey.model.units import show_duration

_STALE_CHECKS = 64  # The heap is cleared of the slots that are over when it has this many more than twice the others.


class TimeLimits:
    """Looks at each running task when one of its limits may have been reached."""

    def __init__(
        self,
        slots: Mapping[int, Slot],
        allocation_ends: float,
        kill: Callable[[Slot, Failure], None],
        actions: list[Action],
    ) -> None:
        self.allocation_ends = allocation_ends
        self.next_check = math.inf
        self._slots = slots
        self._kill = kill
        self._actions = actions
        self._checks: list[tuple[float, int]] = []  # a heap of times, each with a slot's number

    def end_allocation(self, now: float) -> None:
        """Take the allocation to be over already."""
        self.allocation_ends = min(self.allocation_ends, now)

    def forgive_pause(self, seconds: float, now: float) -> None:
        """Leave out of each task's limits a time in which this node did not run, as in a suspended job."""
        for slot in self._slots.values():
            if slot.phase == "running":
                slot.note_paused(seconds, now)

    def check_due(self, now: float) -> None:
        """Look at the slots whose time has come."""
        while self._checks and self._checks[0][0] <= now:
            _, number = heappop(self._checks)
            if slot := self._slots.get(number):
                self.watch(slot, now)
        self.next_check = self._checks[0][0] if self._checks else math.inf

    def watch(self, slot: Slot, now: float) -> None:
        """Warn or kill a running task if that is due, and otherwise look again when it may be."""
        template = slot.blocks[0].template
        timeout = math.inf if slot.is_serving else template.timeout or math.inf
        stall = math.inf if slot.is_serving and template.needs.role == "service" else template.stall or math.inf
        times_out_at = slot.running_since + timeout
        stalls_at = slot.last_progress + stall
        warn_at = self._warn_if_due(slot, times_out_at, now)
        if now >= times_out_at and template.needs.role:
            self._kill(
                slot, Failure("timeout", f"accepted no connection within its timeout of {show_duration(timeout)}")
            )
        elif now >= times_out_at:
            self._kill(slot, Failure("timeout", f"ran for more than {show_duration(timeout)}"))
        elif now >= stalls_at:
            self._kill(slot, Failure("stalled", f"showed no progress for {show_duration(stall)}"))
        else:
            self._check_at(min(times_out_at, stalls_at, warn_at), slot)

    def _warn_if_due(self, slot: Slot, times_out_at: float, now: float) -> float:
        """Send a task its warning if the time has come. Return when it will, or infinity if there is none to come."""
        warning = slot.blocks[0].template.signal
        if not warning or slot.warned_of:
            return math.inf
        number, seconds_before = warning
        warn_at = min(times_out_at, self.allocation_ends) - seconds_before
        if now < warn_at:
            return warn_at
        slot.note_warned("timeout" if times_out_at <= self.allocation_ends else "end_of_allocation")
        self._actions.append(SendSignal(slot.number, number))
        return math.inf

    def _check_at(self, time: float, slot: Slot) -> None:
        if time == math.inf:
            return
        if len(self._checks) > 2 * len(self._slots) + _STALE_CHECKS:
            self._checks = [(due, number) for due, number in self._checks if number in self._slots]
            heapify(self._checks)
        heappush(self._checks, (time, slot.number))
        self.next_check = self._checks[0][0]
