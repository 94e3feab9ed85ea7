"""The times by which tasks must have ended.

A task that has not started is given up as soon as its estimate no longer fits before its deadline. One that runs is
killed at the deadline itself.
"""

import math
from collections.abc import Iterator
from heapq import heapify, heappop, heappush
from itertools import count
from typing import NamedTuple

from covey.core.task_table import TaskTable
from covey.model.id_ranges import RangeMap
from covey.model.task_spec import Block, Failure, Span, When

MISSED_DEADLINE = Failure("timeout", "could not end before its deadline")
_FEWEST_TIMERS_TO_SWEEP = 64


class _Timer(NamedTuple):
    time: float
    serial: int  # This breaks ties in the heap.
    span: Span
    when: When
    kills: bool  # It is the deadline itself, and not the last moment to start.


class Deadlines:
    """Keeps a timer for each deadline, and says which tasks have missed theirs."""

    def __init__(self, tasks: TaskTable) -> None:
        self._tasks = tasks
        self._in_force: RangeMap[When] = RangeMap()  # A timer counts only while its tasks still have the same `When`.
        self._timers: list[_Timer] = []
        self._serials = count()
        self._timers_until_sweep = _FEWEST_TIMERS_TO_SWEEP

    @property
    def alarm(self) -> float:
        return self._timers[0].time if self._timers else math.inf

    def add(self, block: Block, when: When) -> None:
        span = block.first, block.end
        last_start = when.deadline - (block.template.estimate or 0)
        self._in_force.assign(*span, when)
        if len(self._timers) >= self._timers_until_sweep:
            self._sweep()
        heappush(self._timers, _Timer(last_start, next(self._serials), span, when, kills=False))
        heappush(self._timers, _Timer(when.deadline, next(self._serials), span, when, kills=True))

    def _sweep(self) -> None:
        """Drop the timers whose tasks have ended or been changed, which might otherwise stay for days."""
        self._timers = [timer for timer in self._timers if self._in_force.get(*timer.span)]
        heapify(self._timers)
        self._timers_until_sweep = _FEWEST_TIMERS_TO_SWEEP + 2 * len(self._timers)

    def forget(self, first: int, end: int) -> None:
        self._in_force.take(first, end)

    def take_missed(self, now: float) -> Iterator[tuple[list[Span], bool]]:
        """Yield the tasks that are too late, and whether they are to be killed if they have started."""
        while self.alarm <= now:
            timer = heappop(self._timers)
            spans = [(first, end) for first, end, when in self._in_force.get(*timer.span) if when is timer.when]
            if timer.kills:
                for span in spans:
                    self.forget(*span)
                yield [late for span in spans for late in self._tasks.unended(*span)], True
            else:
                yield [late for span in spans for late in self._tasks.waiting(*span)], False
