"""The limit `max_failures`: once so many tasks of a submission have failed, its other tasks are halted."""

from covey.model.id_ranges import RangeMap
from covey.model.task_spec import Span


class _Limit:
    """How many more failures one submission may have."""

    def __init__(self, span: Span, failures_left: int) -> None:
        self.span = span
        self.failures_left = failures_left


class FailureLimits:
    """Counts the failures of the submissions that have a limit."""

    def __init__(self) -> None:
        self._limits: RangeMap[_Limit] = RangeMap()

    def add(self, span: Span, failures_left: int) -> None:
        self._limits.put(*span, _Limit(span, failures_left))

    def forget(self, first: int, end: int) -> None:
        """Release tasks from their limit, since they have ended or are run again by name."""
        self._limits.take(first, end)

    def count_failures(self, first: int, count: int) -> Span | None:
        """Note that tasks have failed for good. If that reaches a limit, return the tasks that are to be halted."""
        limit = self._limits.at(first)
        if limit is None or limit.failures_left <= 0:
            return None
        limit.failures_left -= count
        return limit.span if limit.failures_left <= 0 else None

    def is_reached(self, id: int) -> bool:
        """Return whether this task's submission has been halted."""
        limit = self._limits.at(id)
        return limit is not None and limit.failures_left <= 0
