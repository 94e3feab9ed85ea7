"""Draws the report's charts of resource use, throughput, durations and the critical path.

Each has a fixed number of bins or rows, so its size does not grow with the run.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise
from operator import add
from typing import NamedTuple
from xml.etree.ElementTree import Element

from covey.model.display_text import clipped
from covey.report.chart_frame import (
    COLOURS,
    LEFT,
    OTHER_KINDS_STYLE,
    TOP,
    WIDTH,
    frame,
    left_label,
    round_step,
    stepped_area,
    style_of,
    x_of,
)
from covey.report.critical_path import PathTask
from covey.report.html_elements import tag
from covey.report.number_formats import show_number, show_time
from covey.report.task_kinds import TaskKind
from covey.report.time_bins import BINS, TimeAxis, merge_bins, sum_by_bin
from covey.report.utilisation import Utilisation

_MOST_GRID_STEPS = 5
_HISTOGRAM_BINS = 48
_HISTOGRAM_WIDTH = 240
_HISTOGRAM_HEIGHT = 22
_MOST_PATH_ROWS = 24
_PATH_ROW_HEIGHT = 14


class _Layer(NamedTuple):
    """One area of a stacked chart."""

    style: str  # This is a CSS class.
    title: str
    values: list[float]  # There is one for each bin.


def use_by_kind_chart(
    axis: TimeAxis, title: str, busy: dict[TaskKind, list[float]], present: list[float], height: int
) -> Element:
    """Draw the cores or GPUs in use by each kind of task, in front of those that were there."""
    kinds = sorted(busy, key=lambda kind: kind.rank)
    layers = [_Layer(style_of(kind), clipped(kind.name, 80), busy[kind]) for kind in kinds if kind.rank < COLOURS]
    others = sum_by_bin(busy[kind] for kind in kinds if kind.rank >= COLOURS)
    layers.append(_Layer(OTHER_KINDS_STYLE, "others", others))
    return _area_chart(axis, title, [*_stack(layers), _Layer("idle", "idle", present)], height)


def throughput_chart(utilisation: Utilisation) -> Element:
    """Draw the attempts that succeeded and failed in each second."""
    successes, failures = utilisation.successes_by_bin, utilisation.failures_by_bin
    factor = _throughput_bin_factor(sum(successes) + sum(failures))

    def per_second(counts: list[int]) -> list[float]:
        counts = [*counts[: BINS - 1], sum(counts[BINS - 1 :])]  # The very end of the axis joins the last bin.
        return merge_bins([count / utilisation.axis.bin_seconds for count in counts], factor)

    layers = [_Layer("done", "succeeded", per_second(successes)), _Layer("failed", "failed", per_second(failures))]
    return _area_chart(utilisation.axis, "Attempts that ended, per second", _stack(layers), height=100)


def _throughput_bin_factor(attempts: int) -> int:
    """Return how many bins to merge. A run of few tasks needs wider bins, or each task would be a spike."""
    if attempts > 2000:
        return 4
    if attempts > 200:
        return 8
    return 16


def _stack(layers: list[_Layer]) -> list[_Layer]:
    """Return the layers with each one raised by those before it."""
    stacked = layers[:1]
    for layer in layers[1:]:
        stacked.append(layer._replace(values=list(map(add, stacked[-1].values, layer.values))))
    return stacked


def _area_chart(axis: TimeAxis, title: str, layers: list[_Layer], height: int) -> Element:
    """Draw the layers from the base line, each behind the one before it, under a grid."""
    highest = max(max(layer.values) for layer in layers) or 1
    base = TOP + height
    scale = height / highest
    parts = [
        tag("path", tag("title", layer.title), d=stepped_area(layer.values, base, scale), class_=layer.style)
        for layer in reversed(layers)
    ]
    step = round_step(highest / _MOST_GRID_STEPS)
    for number in range(int(highest / step + 1e-6) + 1):
        y = base - number * step * scale
        parts.append(tag("line", x1=LEFT, x2=LEFT + WIDTH, y1=y, y2=y, class_="grid"))
        parts.append(left_label(y + 4, show_number(number * step)))
    return frame(axis, height, title, parts)


def duration_histogram(sorted_durations: list[float], low: float, high: float, style: str) -> Element:
    """Draw a small histogram for a table's cell, on a logarithmic scale from `low` to `high` seconds."""
    edges = [low * (high / low) ** (number / _HISTOGRAM_BINS) for number in range(1, _HISTOGRAM_BINS)]
    below_edge = [0, *(bisect_left(sorted_durations, edge) for edge in edges), len(sorted_durations)]
    heights = [math.sqrt(upper - lower) for lower, upper in pairwise(below_edge)]  # The root lets a few outliers show.
    base = _HISTOGRAM_HEIGHT
    area = stepped_area(heights, base, _HISTOGRAM_HEIGHT / (max(heights) or 1), left=0, width=_HISTOGRAM_WIDTH)
    return tag(
        "svg",
        tag("line", x1=0, x2=_HISTOGRAM_WIDTH, y1=base, y2=base, class_="grid"),
        tag("path", d=area, class_=style),
        viewBox=f"0 0 {_HISTOGRAM_WIDTH} {base + 1}",
        class_="mini",
    )


def critical_path_chart(utilisation: Utilisation, path: list[PathTask]) -> Element:
    """Draw the critical path as a staircase, with one task in each row, or as many as it takes to fit."""
    tasks_per_row = math.ceil(len(path) / _MOST_PATH_ROWS)
    rows = [path[first : first + tasks_per_row] for first in range(0, len(path), tasks_per_row)]
    parts: list[Element] = []
    for number, row in enumerate(rows):
        parts += _critical_path_row(utilisation, row, TOP + _PATH_ROW_HEIGHT * number)
    return frame(utilisation.axis, _PATH_ROW_HEIGHT * len(rows), "The critical path", parts)


def _critical_path_row(utilisation: Utilisation, row: list[PathTask], y: int) -> Iterator[Element]:
    """Yield a label, a thin bar for the time in which the first task was ready, and a bar for all the tasks."""
    first, last = row[0], row[-1]
    tasks = utilisation.range_of(first.id)
    ready, start, end = (x_of(utilisation.axis.position(time)) for time in (tasks.ready_at, first.start, last.end))
    title = tag("title", f"{clipped(utilisation.timeline.name(first.id), 80)}, {show_time(last.end - first.start)}")
    yield left_label(y + 10, f"{first.id}" if len(row) == 1 else f"{first.id} ...")
    ready_width = max(0, start - ready)
    yield tag("rect", tag("title", "ready"), x=ready, y=y + 4, width=ready_width, height=4, class_=OTHER_KINDS_STYLE)
    yield tag("rect", title, x=start, y=y, width=max(1, end - start), height=12, class_=style_of(tasks.kind))
