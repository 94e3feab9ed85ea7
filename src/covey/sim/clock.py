"""This module holds the virtual clock, on which everything that a simulation does is scheduled."""

from collections.abc import Callable
from heapq import heappop, heappush
from typing import Any

_ScheduledCall = tuple[float, int, Callable[..., object], tuple[Any, ...]]
"""The time at which a call is due, a serial number that breaks ties, the function, and its arguments."""


class Clock:
    """Makes scheduled calls in order of time, and calls that are due together in the order of their scheduling."""

    def __init__(self) -> None:
        self.now = 0.0
        self._calls: list[_ScheduledCall] = []
        self._serial = 0

    def at(self, time: float, call: Callable[..., object], *args: Any) -> None:
        """Schedule a call for this time. If the time has passed, the clock does not go back for it."""
        self._serial += 1
        heappush(self._calls, (time, self._serial, call, args))

    def after(self, seconds: float, call: Callable[..., object], *args: Any) -> None:
        """Schedule a call for so many seconds from now."""
        self.at(self.now + seconds, call, *args)

    def run(self, until: float) -> None:
        """Advance to the time `until`, and make every call that is due by then."""
        calls = self._calls
        while calls and calls[0][0] <= until:
            time, _, call, args = heappop(calls)
            self.now = max(self.now, time)
            call(*args)
        self.now = max(self.now, until)

    def step(self) -> None:
        """Advance to the next call, and make it."""
        time, _, call, args = heappop(self._calls)
        if time > self.now:
            self.now = time
        call(*args)
