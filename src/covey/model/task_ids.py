"""Parses and shows task ids as users write them: `7`, `1-100` and `1,3,5-9`."""

import re

from covey.model.errors import InputError
from covey.model.id_ranges import merge_spans
from covey.model.task_spec import Span


def parse_ids(arguments: list[str]) -> list[Span]:
    """Return the ids in some arguments, each of which may list several, as sorted spans that do not overlap."""
    return merge_spans(_parse_span(item.strip()) for argument in arguments for item in argument.split(","))


def _parse_span(text: str) -> Span:
    if match := re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", text):
        first, last = int(match[1]), int(match[2] or match[1])
        if 0 < first <= last:
            return first, last + 1
    raise InputError(f'"{text}" is not a task id; ids start at 1, and are written as in 7, 1-100 or 1,3,5-9')


def existing(spans: list[Span], next_id: int) -> list[Span]:
    """Return these sorted spans, or all of a run's tasks if there are none. Raise InputError if it lacks one."""
    if not spans:
        return [(1, next_id)]
    _, end = spans[-1]
    if end > next_id:
        raise InputError(f"there is no task {end - 1}; the run has {next_id - 1:,}")
    return spans


def show_span(first: int, end: int) -> str:
    """Return ids as in `7` or `1-100`."""
    return f"{first}-{end - 1}" if end - first > 1 else f"{first}"


def show_spans(spans: list[Span], most: int = 8) -> str:
    """Return ids as in `1,3,5-9`, with dots in place of all spans but the first `most`."""
    texts = [show_span(*span) for span in spans[:most]]
    if len(spans) > most:
        texts.append("...")
    return ",".join(texts)
