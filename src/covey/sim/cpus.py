"""A few CPUs that all processes share, as those of a `local` pilot do.

Pieces of work run in the order in which they would end if all that wait had equal shares, as under Linux. So a short
turn of a scheduler does not wait for as long as the start of a command. That order is blurred a little, or else the
tasks of one launcher would keep in step for ever, and share its turns, as real ones do not.
"""

from collections.abc import Callable
from heapq import heappop, heappush
from random import Random

from covey.sim.clock import Clock

_Work = Callable[[float], float]


class Cpus:
    def __init__(self, clock: Clock, count: int) -> None:
        self._clock, self._idle = clock, count
        self._waiting: list[tuple[float, int, _Work]] = []
        self._serial = 0
        self._draw = Random(0).uniform
        self._served = 0.0  # the CPU time that a process would have had by now, had it always wanted more

    def run(self, work: _Work, about: float) -> None:
        """Call `work` with the time once it has a CPU. It gives the moment when it lets go, `about` seconds later."""
        self._serial += 1
        heappush(self._waiting, (self._served + about * self._draw(0.5, 1.5), self._serial, work))
        if self._idle:
            self._idle -= 1
            self._serve()

    def spend(self, time: float, seconds: float, then: Callable[[float], object]) -> None:
        """Ask for a CPU at `time`, keep it for `seconds`, and tell `then` when that ends."""

        def work(now: float) -> float:
            then(now + seconds)
            return now + seconds

        self._clock.at(time, self.run, work, seconds)

    def _serve(self) -> None:
        if self._waiting:
            self._served, _, work = heappop(self._waiting)
            self._clock.at(work(self._clock.now), self._serve)
        else:
            self._idle += 1
