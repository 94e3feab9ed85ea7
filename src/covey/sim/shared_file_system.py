"""This module simulates the file system that all nodes share: one server, which does so many operations a second.

Every write to a journal counts as an operation, although a real client's cache takes in most of them at once.
"""

from covey.sim.clock import Clock

OPERATIONS_PER_SECOND = 50_000
"""The default rate, which is assumed for the metadata server of a large parallel file system."""


class SharedFileSystem:
    """Serves operations in the order in which they are asked for."""

    def __init__(self, clock: Clock, rate: float, latency: float) -> None:
        self._clock = clock
        self._seconds_each = 1 / rate
        self._latency = latency
        self._busy_until = 0.0

    def operate(self, time: float, count: int = 1) -> float:
        """Return when a process that begins at `time` has done so many operations, one after the other."""
        self._busy_until = max(self._busy_until, self._clock.now) + count * self._seconds_each
        return max(time + count * self._latency, self._busy_until)
