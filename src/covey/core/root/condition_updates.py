"""Checks a request of `covey update`, which changes what tasks wait for, and makes it stand on its own."""

from collections.abc import Callable

from msgspec.structs import replace

from covey.core.root.submissions import why_unknown_in
from covey.core.task_table import TaskTable
from covey.model.start_conditions import absolute_time, map_conditions, spans_named_in
from covey.model.task_spec import Condition, Span, WhenUpdate

AwaitedBy = Callable[[int, int], list[Span]]
"""Returns the tasks that a span of tasks is waiting for."""


def why_invalid(spans: list[Span], change: WhenUpdate, tasks: TaskTable, awaited_by: AwaitedBy) -> str | None:
    """Return the reason to refuse a change to these tasks, if there is one. The spans are in order."""
    if not spans:
        return "there is no task 0"
    if spans[0][0] < 1 or spans[-1][1] > tasks.next_id:
        return f"there is no task {spans[-1][1] - 1}"
    if reason := why_unknown_in(change.clauses or (), tasks):
        return reason
    waiting = changeable(spans, tasks)
    if not waiting:
        id = spans[0][0]
        return f"task {id} has {'ended' if tasks.has_ended(id) else 'started'} already"
    if change.clauses and _leads_to(spans_named_in(change.clauses), waiting, awaited_by):
        return "that would make a cycle, in which each task waits for the next"
    return None


def changeable(spans: list[Span], tasks: TaskTable) -> list[Span]:
    """Return those of these tasks that can still be changed, because they have not started."""
    return [waiting for span in spans for waiting in tasks.waiting(*span)]


def resolve(change: WhenUpdate, first: int, now: float) -> WhenUpdate:
    """Return a change as it is journalled: with absolute times, and with any `aftercorr` counted from task `first`."""

    def with_origin(condition: Condition) -> Condition:
        return replace(condition, origin=first) if condition.origin else condition

    if change.clauses:
        change = replace(change, clauses=map_conditions(change.clauses, with_origin))
    if change.begin:
        change = replace(change, begin=absolute_time(change.begin, now))
    if change.deadline:
        change = replace(change, deadline=absolute_time(change.deadline, now))
    return change


def _leads_to(start: list[Span], goals: list[Span], awaited_by: AwaitedBy) -> bool:
    """Return whether one of the tasks at the start is one of the goals, or waits for one at any remove."""
    to_visit = list(start)
    seen = set(start)
    while to_visit:
        first, end = to_visit.pop()
        if any(low < end and first < high for low, high in goals):
            return True
        found = set(awaited_by(first, end)) - seen
        seen |= found
        to_visit += found
    return False
