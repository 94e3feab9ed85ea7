"""Task ids as users write them: `7`, `1-100` and `1,3,5-9`."""

import re

from covey.model.errors import InputError
from covey.model.id_ranges import merge_spans
from covey.model.task_spec import Span


def parse_ids(words: list[str]) -> list[Span]:
    spans = []
    for item in (item.strip() for word in words for item in word.split(",")):
        match = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", item)
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
        if not 0 < first <= last:
            raise InputError(f'"{item}" is not a task id; ids start at 1, and are written as in 7, 1-100 or 1,3,5-9')
        spans.append((first, last + 1))
    return merge_spans(spans)


def existing(spans: list[Span], next_id: int) -> list[Span]:
    """These ids if the run has them all; given none, all that it has."""
    if spans and spans[-1][1] > next_id:
        raise InputError(f"there is no task {spans[-1][1] - 1}; the run has {next_id - 1:,}")
    return spans or [(1, next_id)]


def show_span(first: int, end: int) -> str:
    return f"{first}-{end - 1}" if end - first > 1 else f"{first}"


def show_spans(spans: list[Span], most: int = 8) -> str:
    return ",".join([show_span(*span) for span in spans[:most]] + ["..."] * (len(spans) > most))
