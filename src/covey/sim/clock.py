"""Virtual time."""

from collections.abc import Callable
from heapq import heappop, heappush
from typing import Any


class Clock:
    """Calls that are due at the same moment are made in the order in which they were asked for."""

    def __init__(self) -> None:
        self.now = 0.0
        self._calls: list[tuple[float, int, Callable[..., object], tuple[Any, ...]]] = []
        self._serial = 0

    def at(self, time: float, call: Callable[..., object], *args: Any) -> None:
        self._serial += 1
        heappush(self._calls, (time, self._serial, call, args))

    def after(self, seconds: float, call: Callable[..., object], *args: Any) -> None:
        self.at(self.now + seconds, call, *args)

    def run(self, until: float) -> None:
        """Make every call that is due by then."""
        calls = self._calls
        while calls and calls[0][0] <= until:
            time, _, call, args = heappop(calls)
            self.now = max(self.now, time)
            call(*args)
        self.now = max(self.now, until)

    def step(self) -> None:
        """Make the next call."""
        time, _, call, args = heappop(self._calls)
        if time > self.now:
            self.now = time
        call(*args)
