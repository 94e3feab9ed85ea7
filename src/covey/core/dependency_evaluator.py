"""The one evaluator of what tasks wait for: other tasks, a start time or a release.

The root starts tasks by these verdicts. `covey why` and `squeue` ask for the same verdicts over a replayed task table.

- A verdict follows from the task table, the task's `When` and the time, and from nothing else.
- An `after` condition is met once its `due` time has come. The root sets that time, and journals it, when all of the
  condition's tasks have started.
- While one root lives, a condition that has been decided stays decided.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator
from enum import Enum, auto
from itertools import pairwise

from covey.core.task_table import DONE, ENDED, TaskTable
from covey.model.task_spec import Condition, Span, Submission, When

_LEAST_ADDITIONS_BETWEEN_SWEEPS = 1024


class Met(Enum):
    """Whether a condition, or a clause of alternative conditions, holds."""

    YES = auto()
    NOT_YET = auto()
    NEVER = auto()


class Verdict(Enum):
    """Whether tasks may start, and if not the first reason why. The reasons are in order of precedence."""

    NEVER = auto()  # A dependency cannot be met any more.
    HELD = auto()
    WAITS_FOR_TASKS = auto()
    TOO_EARLY = auto()  # Only its start time is still to come.
    MAY_START = auto()


def required_spans(submission: Submission) -> list[Span]:
    """Return the tasks that must succeed before these may start, apart from any in their start conditions."""
    spans = [(first, first + count) for first, count in submission.after]
    spans += [(id, id + 1) for id, value in submission.inputs if value is None]
    return spans


class NameIndex:
    """The unended tasks of each name, which is what a `singleton` dependency waits for."""

    def __init__(self, tasks: TaskTable) -> None:
        self._tasks = tasks
        self._spans: dict[str, list[Span]] = {}  # Tasks that have ended stay here until they are swept or passed.
        self._additions_until_sweep = _LEAST_ADDITIONS_BETWEEN_SWEEPS

    def add(self, name: str, first: int, end: int) -> None:
        insort(self._spans.setdefault(name, []), (first, end))
        self._additions_until_sweep -= 1
        if not self._additions_until_sweep:
            self._sweep()

    def _sweep(self) -> None:
        for name, spans in list(self._spans.items()):
            spans[:] = [span for span in spans if self._tasks.unended(*span)]
            if not spans:
                del self._spans[name]
        self._additions_until_sweep = _LEAST_ADDITIONS_BETWEEN_SWEEPS + sum(map(len, self._spans.values()))

    def previous_unended(self, name: str, id: int) -> int | None:
        """Return the nearest task before `id` that has this name and has not ended, if there is one."""
        spans = self._spans.get(name, [])
        while position := bisect_left(spans, (id,)):
            first, end = spans[position - 1]
            unended = self._tasks.unended(first, min(end, id))
            if unended:
                return unended[-1][1] - 1
            del spans[position - 1]
            if end > id:
                insort(spans, (id, end))
        return None


class ConditionProgress:
    """How far the tasks that one condition names have come.

    It is read from the table once. The root then keeps it current with `count_ended`, so that each task that ends
    costs one step, however many tasks the condition names.
    """

    __slots__ = ("any_unsuccessful", "condition", "due", "unended")

    def __init__(self, condition: Condition, tasks: TaskTable) -> None:
        first, end = condition.first, condition.first + condition.count
        self.condition = condition
        self.due = condition.due or None
        self.unended = sum(high - low for low, high in tasks.unended(first, end))
        self.any_unsuccessful = tasks.first_unsuccessful(first, end) is not None

    def count_ended(self, count: int, succeeded: bool) -> bool:
        """Note that more of the tasks have ended, and return whether that decides the condition."""
        before = self.by_outcomes()
        self.unended -= count
        if not succeeded:
            self.any_unsuccessful = True
        return self.by_outcomes() is not before

    def set_due(self, time: float) -> None:
        """Note when an `after` condition is met, now that all of its tasks have started."""
        self.due = time

    def by_outcomes(self) -> Met:
        """Judge one of the kinds of condition that look at how all of their tasks have ended."""
        kind = self.condition.kind
        if self.any_unsuccessful and kind in ("afterok", "aftercorr"):
            return Met.NEVER
        if self.unended:
            return Met.NOT_YET
        if kind == "afternotok" and not self.any_unsuccessful:
            return Met.NEVER
        return Met.YES


class StartCheck:
    """Judges the start conditions that some tasks have in common."""

    def __init__(self, when: When, name: str | None, tasks: TaskTable, names: NameIndex) -> None:
        self._when = when
        self._name = name or ""
        self._tasks = tasks
        self._names = names
        self._clauses = [[ConditionProgress(each, tasks) for each in clause] for clause in when.clauses]
        self.conditions = [progress for clause in self._clauses for progress in clause]

    def verdicts(self, first: int, end: int, now: float) -> Iterator[tuple[int, int, Verdict]]:
        """Yield these tasks as spans that each have one verdict."""
        for low, high in pairwise(sorted(self._boundaries(first, end))):
            yield low, high, self.verdict(low, now)

    def verdict(self, id: int, now: float) -> Verdict:
        """Return whether one task may start."""
        clauses = self.clauses_met(id, now)
        if Met.NEVER in clauses:
            return Verdict.NEVER
        if self._when.held:
            return Verdict.HELD
        if Met.NOT_YET in clauses:
            return Verdict.WAITS_FOR_TASKS
        if self._when.begin > now:
            return Verdict.TOO_EARLY
        return Verdict.MAY_START

    def clauses_met(self, id: int, now: float) -> list[Met]:
        """Return whether each clause holds for one task. A clause holds if any of its conditions does."""
        return [_any_met([self._condition_met(each, id, now) for each in clause]) for clause in self._clauses]

    def conditions_met(self, id: int, now: float) -> list[tuple[Condition, Met]]:
        """Return each condition, with whether it holds for one task."""
        return [(each.condition, self._condition_met(each, id, now)) for each in self.conditions]

    def _condition_met(self, progress: ConditionProgress, id: int, now: float) -> Met:
        condition = progress.condition
        if condition.kind == "singleton":
            is_first = self._names.previous_unended(self._name, id) is None
            return Met.YES if is_first else Met.NOT_YET
        if condition.kind == "after":
            is_due = progress.due is not None and progress.due <= now
            return Met.YES if is_due else Met.NOT_YET
        partner = _partner_of(condition, id)
        if partner is None:
            return progress.by_outcomes()
        state = self._tasks.state(partner)
        if state not in ENDED:
            return Met.NOT_YET
        return Met.YES if state is DONE else Met.NEVER

    def _boundaries(self, first: int, end: int) -> set[int]:
        """Return the ids from `first` to `end`, both included, at which the verdict may differ from the one before."""
        boundaries = {first, end}
        for progress in self.conditions:
            if progress.condition.kind == "singleton":
                boundaries.add(first + 1)  # Each later task waits at least for the first.
            for low, high, shift in paired_spans(progress.condition, first, end):
                boundaries.update((low, high))
                for start, stop, state in self._tasks.states(low + shift, high + shift):
                    if state in ENDED:
                        boundaries.update((start - shift, stop - shift))
        return boundaries


def paired_spans(condition: Condition, first: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Yield those of these tasks that an `aftercorr` pairs with one other each, and what to add to get its id."""
    for own_position, other_position, count in condition.pairs:
        own = condition.origin + own_position
        low = max(first, own)
        high = min(end, own + count)
        if low < high:
            yield low, high, condition.first + other_position - own


def _partner_of(condition: Condition, id: int) -> int | None:
    """Return the one task that an `aftercorr` makes this one wait for. A task without a partner waits for all."""
    for _, _, shift in paired_spans(condition, id, id + 1):
        return id + shift
    return None


def _any_met(alternatives: list[Met]) -> Met:
    if Met.YES in alternatives:
        return Met.YES
    return Met.NOT_YET if Met.NOT_YET in alternatives else Met.NEVER
