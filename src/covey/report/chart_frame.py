"""Draws the SVG parts that the report's charts share: the frame with its time axis, labels, and stepped areas."""

import math
from collections.abc import Sequence
from itertools import groupby
from xml.etree.ElementTree import Element

from covey.report.html_elements import tag
from covey.report.number_formats import show_time
from covey.report.task_kinds import TaskKind
from covey.report.time_bins import BINS, TimeAxis

# The plot's place and width within a chart, in pixels.
LEFT = 84
TOP = 8
WIDTH = 960
PIXELS_PER_BIN = WIDTH / BINS
_RIGHT_MARGIN = 28
_BOTTOM_MARGIN = 24

COLOURS = 8
"""This many kinds of task have a colour of their own in page.css, and the others share one."""
OTHER_KINDS_STYLE = f"k{COLOURS}"

_MOST_TICKS = 10
_CLOCK_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)


def style_of(kind: TaskKind) -> str:
    """Return the CSS class that gives a kind of task its colour."""
    return f"k{min(kind.rank, COLOURS)}"


def x_of(position: float) -> float:
    """Return the x coordinate of a position on the time axis."""
    return LEFT + position * PIXELS_PER_BIN


def left_label(y: float, text: str) -> Element:
    """Return a label in the margin to the left of the plot."""
    return tag("text", text, x=LEFT - 8, y=y, text_anchor="end")


def round_step(least: float) -> float:
    """Return the smallest step of 1, 2 or 5 times a power of ten that is at least `least`."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)


def frame(axis: TimeAxis, height: float, title: str, parts: Sequence[Element]) -> Element:
    """Return a whole chart: these parts, above a time axis, with a dashed line wherever time was cut out."""
    bottom = TOP + height
    step = _tick_seconds(axis)
    marks = []
    for number in range(int(axis.seconds / step) + 1):
        x = LEFT + WIDTH * number * step / axis.seconds
        marks.append(tag("line", x1=x, x2=x, y1=bottom, y2=bottom + 4, class_="tick"))
        marks.append(tag("text", show_time(number * step), x=x, y=bottom + 17, text_anchor="middle"))
    for gap in axis.gaps:
        x = x_of(gap)
        marks.append(tag("line", tag("title", "The run had no node"), x1=x, x2=x, y1=TOP, y2=bottom, class_="break"))
    box = f"0 0 {LEFT + WIDTH + _RIGHT_MARGIN} {bottom + _BOTTOM_MARGIN:.0f}"
    return tag("svg", *parts, *marks, viewBox=box, role="img", aria_label=title)


def _tick_seconds(axis: TimeAxis) -> float:
    """Return the time between ticks: a round time on the clock, or a round number if it is very short or long."""
    least = axis.seconds / _MOST_TICKS
    if 0.5 < least <= _CLOCK_STEPS[-1]:
        return next(step for step in _CLOCK_STEPS if step >= least)
    return round_step(least)


def stepped_area(values: Sequence[float], base: float, scale: float, left: float = LEFT, width: float = WIDTH) -> str:
    """Return the SVG path of an area that rises from the y coordinate `base` by `scale` times each bin's value."""
    path = [f"M{left} {base:g}"]
    bins_drawn = 0
    for y, level_bins in groupby(round(base - value * scale, 1) for value in values):
        bins_drawn += sum(1 for _ in level_bins)
        path.append(f"V{y:g}H{left + bins_drawn * width / len(values):.1f}")
    path.append(f"V{base:g}Z")
    return "".join(path)
