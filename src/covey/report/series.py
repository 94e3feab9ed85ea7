"""Amounts over a run's time, in equal bins."""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate

BINS = 480


class Axis:
    """The time for which the run had any node. What lies between, such as the wait for a resume, is left out."""

    def __init__(self, periods: Iterable[tuple[float, float]]) -> None:
        merged: list[list[float]] = []
        for start, end in sorted(periods):
            if merged and start <= merged[-1][1]:
                merged[-1][1] = max(end, merged[-1][1])
            else:
                merged.append([start, end])
        self._starts, self._ends = [each[0] for each in merged] or [0.0], [each[1] for each in merged] or [0.0]
        lengths = (end - start for start, end in zip(self._starts, self._ends, strict=True))
        *self._offsets, total = accumulate(lengths, initial=0.0)
        self.seconds = total or 1e-3
        self.step = self.seconds / BINS
        self.start, self.end = self._starts[0], self._ends[-1]
        self.breaks = [offset / self.step for offset in self._offsets[1:]]

    def at(self, time: float) -> float:
        """From Unix seconds to bins."""
        if time <= self.start:
            return 0.0
        period = bisect_right(self._starts, time) - 1
        end = self._ends[period]
        return (self._offsets[period] + (time if time < end else end) - self._starts[period]) / self.step


class Series:
    """Each bin's mean. Adding a period costs the same however long it is."""

    def __init__(self) -> None:
        self._changes = [0.0] * (BINS + 2)

    def add(self, start: float, end: float, amount: float) -> None:
        changes, low, high = self._changes, int(start), int(end)
        changes[low] += amount * (low + 1 - start)
        changes[low + 1] += amount * (start - low)
        changes[high] -= amount * (high + 1 - end)
        changes[high + 1] -= amount * (end - high)

    def values(self) -> list[float]:
        return [value if value > 1e-9 else 0.0 for value in accumulate(self._changes[:BINS])]


def summed(rows: Iterable[list[float]]) -> list[float]:
    return list(map(sum, zip([0.0] * BINS, *rows, strict=True)))


def coarser(values: list[float], factor: int) -> list[float]:
    return [sum(values[at : at + factor]) / factor for at in range(0, len(values), factor)]
