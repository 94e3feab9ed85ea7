"""When a task may start, as users write it: dependencies in Slurm's syntax, start times and deadlines."""

import itertools
import re
from collections.abc import Callable
from datetime import datetime
from typing import cast, get_args

from msgspec.structs import asdict, replace

from covey.model.errors import InputError, unknown
from covey.model.task_spec import Clauses, Condition, ConditionKind, Submission, Template, When, WhenUpdate
from covey.model.units import parse_duration

EARLIEST_ABSOLUTE_TIME = 1e9
"""A smaller time is not Unix time, but counts from when the root hears of it."""

Lookup = Callable[[str], tuple[int, int] | None]
"""The first id and the number of the tasks that a word names. With None, the condition on them is dropped."""

KINDS = get_args(ConditionKind)
_series = itertools.count(-1, -1)


def has_kind(text: str) -> bool:
    """Whether this is more than the name or id of tasks that must succeed."""
    return "?" in text or any(re.match(rf"({'|'.join(KINDS)}):|singleton$", item.strip()) for item in text.split(","))


def by_id(word: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", word)
    if not match or not 0 < int(match[1]) <= int(match[2] or match[1]):
        raise InputError(f'"{word}" is not a task id; ids start at 1, and are written as in 7 or 1-100')
    return int(match[1]), int(match[2] or match[1]) - int(match[1]) + 1


def parse_clauses(text: str, lookup: Lookup = by_id, bare: ConditionKind = "afterok") -> Clauses:
    """From `afterok:3:4,after:5+10`, which needs all, or `afterok:3?singleton`, which needs any."""
    if "," in text and "?" in text:
        raise InputError(f'"{text}" has both "," (all of them) and "?" (any of them); give each part by itself')
    conditions = []
    for item in re.split(r"[,?]", text):
        kind, *words = item.strip().split(":")
        if kind == "singleton" and not words:
            conditions.append(Condition("singleton"))
            continue
        if not words and kind not in KINDS:
            kind, words = bare, [kind]
        if kind not in KINDS:
            raise InputError(unknown("kind of dependency", kind, KINDS))
        if kind == "singleton" or not words or not all(words):
            raise InputError(f'"{item}" is not a dependency; write it as in afterok:7, afterany:7:8 or singleton')
        conditions += filter(None, (_condition(cast(ConditionKind, kind), word.strip(), lookup) for word in words))
    return (tuple(conditions),) if "?" in text and conditions else tuple((each,) for each in conditions)


def _condition(kind: ConditionKind, word: str, lookup: Lookup) -> Condition | None:
    delay = 0.0
    if kind == "after" and (match := re.fullmatch(r"(.+)\+([0-9][\w.]*)", word)):
        word, delay = match[1], 60.0 * int(match[2]) if match[2].isdecimal() else parse_duration(match[2])
    if (found := lookup(word)) is None:
        return None
    if kind == "aftercorr":
        return Condition(kind, *found, pairs=((0, 0, found[1]),), origin=next(_series))
    return Condition(kind, *found, delay)


def parse_time(value: object) -> float:
    """A datetime, its ISO text or Unix time; or else a duration, which counts from the submission."""
    try:
        if isinstance(value, str) and re.match(r"\s*\d{4}-\d\d-\d\d", value):
            value = datetime.fromisoformat(value.strip())
        return max(EARLIEST_ABSOLUTE_TIME, value.timestamp()) if isinstance(value, datetime) else parse_duration(value)
    except (ValueError, OverflowError, OSError):
        raise InputError(
            f'expected a time such as "2030-01-20T16:00", or a delay such as "2h"; got {value!r}'
        ) from None


def with_after(template: Template, text: str, lookup: Lookup = by_id) -> Template:
    """These dependencies, as well as those that it has."""
    own = template.when.clauses if template.when else ()
    return with_change(template, WhenUpdate(own + parse_clauses(text, lookup)))


def with_change(template: Template, change: WhenUpdate) -> Template:
    when = replace(template.when or When(), **_given(change))
    return replace(template, when=None if when == When() else when)


def changed(tasks: Submission, change: WhenUpdate) -> Submission:
    """New dependencies replace all old ones, but for the results that the tasks take as arguments."""
    after = tasks.after if change.clauses is None else ()
    return replace(tasks, template=with_change(tasks.template, change), after=after)


def merged(old: WhenUpdate, new: WhenUpdate) -> WhenUpdate:
    return replace(old, **_given(new))


def _given(change: WhenUpdate) -> dict[str, object]:
    return {name: value for name, value in asdict(change).items() if value is not None}


def is_met(kind: ConditionKind, unended: int, any_bad: bool) -> bool | None:
    """For the kinds that look at how tasks have ended. None: it is too early to tell."""
    if any_bad and kind in ("afterok", "aftercorr"):
        return False
    return None if unended else any_bad or kind != "afternotok"


def all_met(clauses: list[list[bool | None]]) -> bool | None:
    if any(all(met is False for met in clause) for clause in clauses):
        return False
    return all(map(any, clauses)) or None


def partner_of(condition: Condition, id: int) -> int | None:
    """The one task that an `aftercorr` has this one wait for. Without one, it waits for all."""
    position = id - condition.origin
    found = (other + position - own for own, other, count in condition.pairs if own <= position < own + count)
    return next((condition.first + other for other in found), None)


def show_clauses(clauses: Clauses) -> str:
    def show(each: Condition) -> str:
        ids = f":{each.first}-{each.first + each.count - 1}" if each.count > 1 else f":{each.first}" * each.count
        return each.kind + ids + (f"+{each.delay:g}s" if each.delay else "")

    return ",".join("?".join(map(show, clause)) for clause in clauses)
