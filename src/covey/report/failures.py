"""Failed tasks, grouped by cause and exit status."""

import re

from covey.core.replay import ReplayedState
from covey.model.id_ranges import merge_spans
from covey.model.journal_records import state_of
from covey.model.task_ids import show_spans
from covey.model.task_spec import Failure, Span

_SPANS, _EXAMPLES = 8, 3


class Group:
    def __init__(self, cause: str) -> None:
        self.cause = cause
        self.count = 0
        self.examples: dict[bytes, tuple[int, Failure]] = {}
        self._spans: list[Span] = []

    @property
    def ids(self) -> str:
        return show_spans(self._spans, _SPANS)

    def add(self, first: int, end: int, failure: Failure) -> None:
        self.count += end - first
        if len(self._spans) <= _SPANS:
            self._spans = merge_spans([*self._spans, (first, end)])
        if len(self.examples) < _EXAMPLES:  # Messages that differ only in their numbers tell the same story.
            self.examples.setdefault(re.sub(rb"\d+", b"", failure.detail.encode() + failure.stderr), (first, failure))


def group_failures(history: ReplayedState, spans: list[Span]) -> list[Group]:
    """The largest group first, and those that only follow from others last."""
    groups: dict[tuple[str, int | None], Group] = {}
    for span in spans:
        for first, end, record in history.ended.get(*span):
            if (failure := record.failure) and state_of(failure) == "failed":
                if (key := (failure.cause, failure.returncode)) not in groups:
                    groups[key] = Group(failure.cause)
                groups[key].add(first, end, failure)
    return sorted(groups.values(), key=lambda group: (group.cause == "dependency", -group.count))
