"""The ids by which a plan's submissions name its clusters and data tasks, not all of which it need submit."""

from collections.abc import Iterable
from itertools import groupby

from covey.formats.submission_building import After, relative_id
from covey.model.id_ranges import RangeMap, merge_spans
from covey.model.task_spec import Span
from covey.planner.plan_and_options import Plan


class TaskNumbers:
    """Gives each cluster or data task an id: a relative one if this plan submits it, or that from an earlier stage."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        # For numbers whose ids follow each other: whether they are from an earlier stage, and what to add to them.
        self._shifts: RangeMap[tuple[bool, int]] = RangeMap()
        self.count = 0  # The tasks that this plan submits.
        first = 0
        for shift, numbers in groupby(range(len(plan.clusters) + len(plan.data_tasks)), key=self._next_shift):
            end = first + sum(1 for _ in numbers)
            if shift:
                self._shifts.put(first, end, shift)
            first = end

    def _next_shift(self, number: int) -> tuple[bool, int] | None:
        if number < len(self._plan.clusters) and not self._plan.submits(first := self._plan.clusters[number][0]):
            earlier = self._plan.earlier.get(first)
            return (True, earlier.id - number) if earlier else None
        self.count += 1
        return False, self.count - 1 - number

    def after(self, spans: Iterable[Span]) -> After:
        """Return the first id and the count of each run of consecutive tasks among those with these numbers."""
        pieces = [piece for span in merge_spans(spans) if span[0] < span[1] for piece in self._shifts.get(*span)]
        return tuple(
            (first + shift if is_earlier else relative_id(first + shift), end - first)
            for first, end, (is_earlier, shift) in pieces
        )
