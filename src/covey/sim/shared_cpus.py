"""This module simulates a few CPUs that all processes share, as the processes of a `local` pilot do.

Pieces of work run in the order in which they would end if all that wait had equal shares, as under Linux. So a short
turn of a scheduler does not wait for as long as the start of a command. That order is blurred a little, or else the
tasks of one launcher would keep in step for ever, and share its turns, as real ones do not.
"""

from collections.abc import Callable
from heapq import heappop, heappush
from random import Random

from covey.sim.clock import Clock

_Work = Callable[[float], float]
"""Work is called with the time at which it gets a CPU, and returns the time at which it gives the CPU up."""


class SharedCpus:
    """Queues pieces of work for a fixed number of CPUs, by fair queueing."""

    def __init__(self, clock: Clock, count: int) -> None:
        self._clock = clock
        self._idle = count
        self._virtual_time = 0.0  # A process that always wanted a CPU would have had this much time by now.
        self._waiting: list[tuple[float, int, _Work]] = []  # Each has its end in virtual time, and a serial number.
        self._serial = 0
        self._uniform = Random(0).uniform

    def run(self, work: _Work, expected_seconds: float) -> None:
        """Call `work` once it has a CPU."""
        self._serial += 1
        virtual_end = self._virtual_time + expected_seconds * self._uniform(0.5, 1.5)
        heappush(self._waiting, (virtual_end, self._serial, work))
        if self._idle:
            self._idle -= 1
            self._run_next()

    def spend(self, time: float, seconds: float, then: Callable[[float], object]) -> None:
        """Ask for a CPU at `time`, and keep it for `seconds`. `then` is told in advance when that will end."""

        def work(now: float) -> float:
            then(now + seconds)
            return now + seconds

        self._clock.at(time, self.run, work, seconds)

    def _run_next(self) -> None:
        """Give a CPU that has become free to the next piece of work, or let it be idle."""
        if self._waiting:
            self._virtual_time, _, work = heappop(self._waiting)
            free_again = work(self._clock.now)
            self._clock.at(free_again, self._run_next)
        else:
            self._idle += 1
