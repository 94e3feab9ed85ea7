"""Holds the successes of long tasks as columns, so that the report sums a million of them in a few thousand steps."""

from array import array
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, compress, pairwise
from operator import sub

from covey.report.timeline import NodeIncarnation, TimedAttempts, Timeline
from covey.store.journal_summary import SuccessColumns

_LEAST_WORTH_A_BATCH = 4


class SuccessBatch:
    """Attempts on one node that have succeeded, in the order of their ids. Each is the only attempt at its task."""

    def __init__(self, incarnation: NodeIncarnation, epoch: int, attempt: int, columns: list[Sequence[float]]) -> None:
        self.incarnation = incarnation
        self.epoch = epoch
        self.attempt = attempt
        self._columns = columns
        self.ids: Sequence[int] = columns[0]  # type: ignore[assignment]
        _, self.starts, self.ends, self.cpu_seconds, self.peaks = columns  # The last two are empty unless metered.

    @classmethod
    def of(cls, incarnation: NodeIncarnation, stored: SuccessColumns) -> "SuccessBatch":
        data = stored.ids, stored.starts, stored.ends, stored.cpu_seconds, stored.peaks
        return cls(incarnation, stored.epoch, stored.attempt, list(map(array, "qdddq", data)))

    @cached_property
    def first_start(self) -> float:
        return min(self.starts)

    @cached_property
    def last_end(self) -> float:
        return max(self.ends)

    @cached_property
    def longest(self) -> TimedAttempts:
        return self.one(self.durations.index(max(self.durations)))

    @cached_property
    def durations(self) -> list[float]:
        return list(map(sub, self.ends, self.starts))

    def one(self, position: int) -> TimedAttempts:
        """Return the attempt at this position by itself."""
        usage = [(self.cpu_seconds[position], int(self.peaks[position]))] if self.cpu_seconds else None
        id, start, end = self.ids[position], self.starts[position], self.ends[position]
        return TimedAttempts(self.incarnation, id, self.epoch, self.attempt, start, [end], usage=usage)  # type: ignore[arg-type]

    def each(self) -> Iterator[TimedAttempts]:
        return map(self.one, range(len(self.ids)))

    def running_at(self, time: float) -> list[TimedAttempts]:
        if not self.first_start <= time <= self.last_end:
            return []
        return [
            self.one(at)
            for at, (start, end) in enumerate(zip(self.starts, self.ends, strict=True))
            if start <= time <= end
        ]

    def select(self, is_wanted: list[bool]) -> "SuccessBatch":
        return self._with([list(compress(column, is_wanted)) for column in self._columns])

    def cut(self, boundaries: list[int]) -> Iterator["SuccessBatch"]:
        """Yield parts of which none has ids on both sides of any of these, which are in order."""
        edges = [0]
        while edges[-1] < len(self.ids):
            following = bisect_right(boundaries, self.ids[edges[-1]])
            edges.append(bisect_left(self.ids, boundaries[following]) if following < len(boundaries) else len(self.ids))
        for low, high in pairwise(edges):
            yield self if high - low == len(self.ids) else self._with([column[low:high] for column in self._columns])

    def _with(self, columns: list[Sequence[float]]) -> "SuccessBatch":
        return SuccessBatch(self.incarnation, self.epoch, self.attempt, columns)


def sort_out_attempts(timeline: Timeline, boundaries: list[int]) -> tuple[list[TimedAttempts], list[SuccessBatch]]:
    """Return all of a run's attempts: those that need a look of their own, and the others in batches.

    No batch has ids on both sides of a boundary. The last boundary is the end of the run's ids.
    """
    singles = timeline.all_attempts()
    whole = [SuccessBatch.of(incarnation, stored) for incarnation, stored in timeline.successes]
    repeated = _ids_with_several_attempts(timeline, singles, whole)
    batches = []
    for batch in whole:
        if repeated and not repeated.isdisjoint(batch.ids):
            is_repeated = list(map(repeated.__contains__, batch.ids))
            singles += batch.select(is_repeated).each()
            batch = batch.select([not each for each in is_repeated])
        for part in batch.cut(boundaries):
            if len(part.ids) < _LEAST_WORTH_A_BATCH or part.ids[0] >= boundaries[-1]:
                singles += part.each()
            else:
                batches.append(part)
    return singles, batches


def _ids_with_several_attempts(
    timeline: Timeline, singles: list[TimedAttempts], batches: list[SuccessBatch]
) -> set[int]:
    """Return a set with every id of the batches that has had another attempt too. Only a requeued task can have."""
    if not batches or not timeline.replayed.requeued:
        return set()
    repeated = {attempts.first for attempts in singles}
    all_ids = list(chain.from_iterable(batch.ids for batch in batches))
    if len(set(all_ids)) < len(all_ids):
        repeated.update(id for id, count in Counter(all_ids).items() if count > 1)
    return repeated
