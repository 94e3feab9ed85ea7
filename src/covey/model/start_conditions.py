"""When a task may start, as users write it: dependencies in Slurm's syntax, start times and deadlines.

This module parses, changes and shows those conditions. `core/dependency_evaluator.py` judges them.
"""

import itertools
import re
from collections.abc import Callable
from datetime import datetime
from typing import cast, get_args

from msgspec.structs import asdict, replace

from covey.model.errors import InputError, unknown
from covey.model.task_spec import Clauses, Condition, ConditionKind, Span, Submission, Template, When, WhenUpdate
from covey.model.units import parse_duration

EARLIEST_ABSOLUTE_TIME = 1e9
"""A smaller time is not Unix time. It is a delay, which counts from when the root hears of it."""

Lookup = Callable[[str], tuple[int, int] | None]
"""Returns the first id and the count of the tasks that a name stands for, or None to drop the condition on them."""

KINDS = get_args(ConditionKind)

# One `aftercorr` may be submitted in several pieces. They share a negative `origin`, by which the root joins them.
_series_numbers = itertools.count(-1, -1)


def has_kind(text: str) -> bool:
    """Return whether this dependency is in Slurm's syntax, and not only the names or ids of tasks that must succeed."""
    return "?" in text or any(re.match(rf"({'|'.join(KINDS)}):|singleton$", item.strip()) for item in text.split(","))


def lookup_id(text: str) -> tuple[int, int]:
    """Return the first id and the count of the tasks that `7` or `1-100` stands for."""
    match = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", text)
    if match:
        first = int(match[1])
        last = int(match[2] or match[1])
        if 0 < first <= last:
            return first, last - first + 1
    raise InputError(f'"{text}" is not a task id; ids start at 1, and are written as in 7 or 1-100')


def parse_clauses(text: str, lookup: Lookup = lookup_id, bare: ConditionKind = "afterok") -> Clauses:
    """Parse `afterok:3:4,after:5+10`, which needs all of its parts, or `afterok:3?singleton`, which needs any.

    A task that is named without a kind of dependency gets the kind `bare`.
    """
    if "," in text and "?" in text:
        raise InputError(f'"{text}" has both "," (all of them) and "?" (any of them); give each part by itself')
    conditions = [condition for item in re.split(r"[,?]", text) for condition in _parse_item(item, lookup, bare)]
    if "?" in text and conditions:
        return (tuple(conditions),)
    return tuple((condition,) for condition in conditions)


def _parse_item(item: str, lookup: Lookup, bare: ConditionKind) -> list[Condition]:
    """Parse one kind of dependency with the tasks that follow it, as in `afterok:3:4`."""
    kind, *names = item.strip().split(":")
    if kind == "singleton" and not names:
        return [Condition("singleton")]
    if not names and kind not in KINDS:
        names = [kind]
        kind = bare
    if kind not in KINDS:
        raise InputError(unknown("kind of dependency", kind, KINDS))
    if kind == "singleton" or not names or not all(names):
        raise InputError(f'"{item}" is not a dependency; write it as in afterok:7, afterany:7:8 or singleton')
    conditions = [_parse_condition(cast(ConditionKind, kind), name.strip(), lookup) for name in names]
    return [condition for condition in conditions if condition]


def _parse_condition(kind: ConditionKind, name: str, lookup: Lookup) -> Condition | None:
    delay = 0.0
    with_delay = re.fullmatch(r"(.+)\+([0-9][\w.]*)", name) if kind == "after" else None
    if with_delay:
        name, delay_text = with_delay.groups()
        # A bare number is minutes, as in Slurm.
        delay = 60.0 * int(delay_text) if delay_text.isdecimal() else parse_duration(delay_text)
    found = lookup(name)
    if found is None:
        return None
    first, count = found
    if kind == "aftercorr":
        return Condition(kind, first, count, pairs=((0, 0, count),), origin=next(_series_numbers))
    return Condition(kind, first, count, delay)


def parse_time(value: object) -> float:
    """Parse a datetime, its ISO text or Unix time, or else a duration, which counts from the submission."""
    try:
        if isinstance(value, str) and re.match(r"\s*\d{4}-\d\d-\d\d", value):
            value = datetime.fromisoformat(value.strip())
        if isinstance(value, datetime):
            return max(EARLIEST_ABSOLUTE_TIME, value.timestamp())
        return parse_duration(value)
    except (ValueError, OverflowError, OSError):
        raise InputError(
            f'expected a time such as "2030-01-20T16:00", or a delay such as "2h"; got {value!r}'
        ) from None


def absolute_time(time: float, now: float) -> float:
    """Turn a delay into Unix time. A Unix time stays as it is, and so does 0, which stands for no time."""
    return time + now if 0 < time < EARLIEST_ABSOLUTE_TIME else time


def with_absolute_times(template: Template, now: float) -> Template:
    """Turn a template's start time and deadline into Unix times, if they are delays."""
    when = template.when
    if when is None:
        return template
    return with_change(
        template, WhenUpdate(begin=absolute_time(when.begin, now), deadline=absolute_time(when.deadline, now))
    )


def conditions_of(clauses: Clauses) -> list[Condition]:
    return [condition for clause in clauses for condition in clause]


def spans_named_in(clauses: Clauses) -> list[Span]:
    return [(each.first, each.first + each.count) for each in conditions_of(clauses) if each.count]


def map_conditions(clauses: Clauses, change: Callable[[Condition], Condition]) -> Clauses:
    """Return the same clauses, with each condition changed."""
    return tuple(tuple(change(condition) for condition in clause) for clause in clauses)


def with_after(template: Template, text: str, lookup: Lookup = lookup_id) -> Template:
    """Add dependencies to those that a template has."""
    own = template.when.clauses if template.when else ()
    return with_change(template, WhenUpdate(own + parse_clauses(text, lookup)))


def with_change(template: Template, change: WhenUpdate) -> Template:
    """Set those of a template's start conditions that the change has values for."""
    when = replace(template.when or When(), **_given_fields(change))
    return replace(template, when=None if when == When() else when)


def with_due_time(template: Template, timed: Condition) -> Template:
    """Fill in the time at which one of a template's `after` conditions is met. `timed` is that condition with it."""
    if template.when is None:
        return template
    untimed = replace(timed, due=0)
    clauses = map_conditions(template.when.clauses, lambda each: timed if each == untimed else each)
    return replace(template, when=replace(template.when, clauses=clauses))


def updated_submission(submission: Submission, change: WhenUpdate) -> Submission:
    """Apply `covey update`. New dependencies replace all old ones, except results that the tasks take as arguments."""
    after = submission.after if change.clauses is None else ()
    return replace(submission, template=with_change(submission.template, change), after=after)


def merge_updates(old: WhenUpdate, new: WhenUpdate) -> WhenUpdate:
    return replace(old, **_given_fields(new))


def _given_fields(change: WhenUpdate) -> dict[str, object]:
    return {name: value for name, value in asdict(change).items() if value is not None}


def show_clauses(clauses: Clauses) -> str:
    """Write dependencies as `parse_clauses` reads them."""
    return ",".join("?".join(map(_show_condition, clause)) for clause in clauses)


def _show_condition(condition: Condition) -> str:
    text: str = condition.kind
    if condition.count:
        text += f":{condition.first}"
    if condition.count > 1:
        text += f"-{condition.first + condition.count - 1}"
    if condition.delay:
        text += f"+{condition.delay:g}s"
    return text
