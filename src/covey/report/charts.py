"""The report's charts. Each has a fixed number of bins, so its size does not grow with the run."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import groupby
from xml.etree.ElementTree import Element

from covey.model.display_text import clipped
from covey.report.amounts import show_number, show_time
from covey.report.kinds import Kind
from covey.report.markup import tag
from covey.report.series import BINS, Axis, coarser, summed
from covey.report.timeline import TimedAttempts, holdings
from covey.report.utilisation import Account
from covey.report.waits import Link

COLOURS = 8
_LEFT, _WIDTH, _TOP, _FOOT = 84, 960, 8, 24
_SCALE = _WIDTH / BINS
_BARS, _LANES = 6000, 160  # beyond which the timeline shows shares in place of tasks
_CLOCK_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)

Layer = tuple[str, str, list[float]]
"""A class, a title, and a value for each bin."""


def colour(kind: Kind) -> str:
    return f"k{min(kind.rank, COLOURS)}"


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)


def _label(x: float, y: float, text: str, anchor: str = "end") -> Element:
    return tag("text", text, x=x, y=y, text_anchor=anchor)


def _frame(axis: Axis, height: float, title: str, *parts: Element) -> Element:
    least, bottom = axis.seconds / 10, _TOP + height
    step = next((step for step in _CLOCK_STEPS if step >= least > 0.5), None) or _round_step(least)
    marks = []
    for number in range(int(axis.seconds / step) + 1):
        x = _LEFT + _WIDTH * number * step / axis.seconds
        marks += [tag("line", x1=x, x2=x, y1=bottom, y2=bottom + 4, class_="tick")]
        marks += [_label(x, bottom + 17, show_time(number * step), "middle")]
    for x in (_LEFT + at * _SCALE for at in axis.breaks):
        marks += [tag("line", tag("title", "The run had no node"), x1=x, x2=x, y1=_TOP, y2=bottom, class_="break")]
    box = f"0 0 {_LEFT + _WIDTH + 28} {bottom + _FOOT:.0f}"
    return tag("svg", *parts, *marks, viewBox=box, role="img", aria_label=title)


def _steps(values: Sequence[float], base: float, scale: float, left: float = _LEFT, width: float = _WIDTH) -> str:
    path, done = [f"M{left} {base:g}"], 0
    for y, same in groupby(round(base - value * scale, 1) for value in values):
        done += sum(1 for _ in same)
        path.append(f"V{y:g}H{left + done * width / len(values):.1f}")
    return f"{''.join(path)}V{base:g}Z"


def stacked(axis: Axis, title: str, layers: list[Layer], limit: list[float] | None, height: int) -> Element:
    """`limit` is drawn behind the layers: what shows of it was not used."""
    tops: list[Layer] = []
    for style, name, values in layers:
        tops.append((style, name, list(map(sum, zip(tops[-1][2], values, strict=True))) if tops else values))
    if limit:
        tops.append(("idle", "idle", limit))
    most = max((max(values) for _, _, values in tops), default=0) or 1
    step, base, scale = _round_step(most / 5), _TOP + height, height / most
    parts = [tag("path", tag("title", name), d=_steps(values, base, scale), class_=s) for s, name, values in tops[::-1]]
    for number in range(int(most / step + 1e-6) + 1):
        y = base - number * step * scale
        parts += [tag("line", x1=_LEFT, x2=_LEFT + _WIDTH, y1=y, y2=y, class_="grid")]
        parts += [_label(_LEFT - 8, y + 4, show_number(number * step))]
    return _frame(axis, height, title, *parts)


def layers_of(busy: dict[Kind, list[float]]) -> list[Layer]:
    kinds = sorted(busy, key=lambda kind: kind.rank)
    layers = [(colour(kind), clipped(kind.name, 80), busy[kind]) for kind in kinds if kind.rank < COLOURS]
    return [*layers, (f"k{COLOURS}", "others", summed(busy[kind] for kind in kinds if kind.rank >= COLOURS))]


def throughput(account: Account) -> Element:
    """In wider bins for a run of few tasks, or each would be a spike."""
    count = sum(account.succeeded) + sum(account.failed)
    factor = 4 if count > 2000 else 8 if count > 200 else 16
    layers = []
    for style, name, counts in ("done", "succeeded", account.succeeded), ("failed", "failed", account.failed):
        ended = [*counts[: BINS - 1], sum(counts[BINS - 1 :])]
        layers.append((style, name, coarser([each / account.axis.step for each in ended], factor)))
    return stacked(account.axis, "Attempts that ended, per second", layers, None, 100)


def has_room_for_tasks(account: Account) -> bool:
    lanes = sum(row.cores * len(row.nodes) for row in account.rows)
    return len(account.row_of) == len(account.rows) and lanes <= _LANES and len(account.stretches) <= 20 * _BARS


def timeline(account: Account) -> Element:
    if has_room_for_tasks(account) and len(bars := _pack(account)) <= _BARS:
        return _tasks_by_node(account, bars)
    return _shares_by_node(account)


class _Bar:
    def __init__(self, stretch: TimedAttempts, kind: Kind, node: str, lane: int, lanes: int) -> None:
        self.stretch, self.kind, self.node, self.lane, self.lanes = stretch, kind, node, lane, lanes
        self.end, self.count = stretch.ends[-1], len(stretch.ends)


def _pack(account: Account) -> list[_Bar]:
    """A lane for each core. Journals do not say which core a task had, so it takes those that were free first."""
    bars: list[_Bar] = []
    last: dict[str, list[_Bar | None]] = {row.nodes[0]: [None] * row.cores for row in account.rows}
    pixel = account.axis.seconds / _WIDTH
    for stretch, piece in sorted(account.stretches, key=lambda each: each[0].start):
        for node, cores, _ in holdings(stretch, piece.kind.needs):
            lanes = last.get(node, [])
            free = sorted(range(len(lanes)), key=lambda at: max(stretch.start, bar.end if (bar := lanes[at]) else 0))
            for _, run in groupby(enumerate(sorted(free[:cores])), lambda each: each[1] - each[0]):
                lane, *others = (each[1] for each in run)
                bar = lanes[lane]
                if (
                    bar
                    and (bar.kind, bar.lane, bar.lanes) == (piece.kind, lane, 1 + len(others))
                    and not (stretch.failure or bar.stretch.failure or stretch.copy)
                    and stretch.start - bar.end < pixel / 2
                    and stretch.ends[-1] - stretch.start < 3 * pixel * len(stretch.ends)
                ):  # Too narrow to be told apart.
                    bar.end, bar.count = stretch.ends[-1], bar.count + len(stretch.ends)
                else:
                    bars.append(bar := _Bar(stretch, piece.kind, node, lane, 1 + len(others)))
                lanes[lane : lane + bar.lanes] = [bar] * bar.lanes
    return bars


def _tasks_by_node(account: Account, bars: list[_Bar]) -> Element:
    axis, tops, parts = account.axis, {}, []
    lane, y = max(3.0, min(14.0, 240 / (sum(row.cores for row in account.rows) or 1))), float(_TOP)
    for row in account.rows:
        tops[row.nodes[0]], height = y, lane * row.cores
        there = [float(value > 0) for value in row.present.values()]
        parts += [tag("path", d=_steps(there, y + height, height), class_="idle")]
        parts += [_label(_LEFT - 8, y + height / 2 + 4, row.nodes[0][-12:])]
        y += max(height, 8) + 5
    for bar in bars:
        stretch, start, took = bar.stretch, axis.at(bar.stretch.start), show_time(bar.end - bar.stretch.start)
        what = f"task {stretch.first}: {clipped(account.chronicle.name(stretch.first), 80)}"
        what = what if bar.count == 1 else f"{bar.count:,} tasks: {clipped(bar.kind.name, 80)}"
        what += f", {account.chronicle.role(stretch)}" if stretch.copy else ""
        surplus = account.chronicle.is_surplus(stretch)
        failure = None if surplus else stretch.failure
        remark = " (not needed)" if surplus else f" ({failure.cause})" if failure else ""
        title = tag("title", f"{what}, {took}{remark}")
        box = {"x": _LEFT + start * _SCALE, "y": tops[bar.node] + bar.lane * lane, "height": bar.lanes * lane - 0.6}
        width = max(1.5 if failure else 0.5, (axis.at(bar.end) - start) * _SCALE - 0.6)
        style = "failed" if failure else colour(bar.kind) + " faint" * surplus
        parts.append(tag("rect", title, width=width, class_=style, **box))
    return _frame(axis, y - _TOP - 5, "Tasks on each node", *parts)


def _shares_by_node(account: Account) -> Element:
    height, parts = max(7, min(28, 320 // (len(account.rows) or 1))), []
    for number, row in enumerate(account.rows):
        present, base = coarser(row.present.values(), 2), _TOP + (number + 1) * height - 1
        most = max(present) or 1
        name = row.nodes[0] if len(row.nodes) == 1 else f"{row.nodes[0]} to {row.nodes[-1]}"
        for style, values in ("idle", present), ("done", list(map(min, coarser(row.busy.values(), 2), present))):
            parts.append(tag("path", tag("title", name), d=_steps(values, base, (height - 1) / most), class_=style))
        if not number % -(-12 // height):
            parts.append(_label(_LEFT - 8, base - height / 2 + 5, row.nodes[0][-12:]))
    return _frame(account.axis, height * len(account.rows), "Cores in use on each node", *parts)


def histogram(durations: list[float], low: float, high: float, style: str) -> Element:
    """Of sorted durations, on a logarithmic scale from `low` to `high`."""
    edges = [0, *(bisect_left(durations, low * (high / low) ** (n / 48)) for n in range(1, 48)), len(durations)]
    counts = [math.sqrt(edges[n + 1] - edges[n]) for n in range(48)]  # so that a few outliers show
    bars = tag("path", d=_steps(counts, 22, 22 / (max(counts) or 1), 0, 240), class_=style)
    return tag("svg", tag("line", x1=0, x2=240, y1=22, y2=22, class_="grid"), bars, viewBox="0 0 240 23", class_="mini")


def chain(account: Account, links: list[Link]) -> Element:
    """One task to a step, or as many as it takes to fit."""
    axis, size = account.axis, -(-len(links) // 24)
    return _frame(axis, 14 * -(-len(links) // size), "The critical path", *_steps_of(account, links, size))


def _steps_of(account: Account, links: list[Link], size: int) -> Iterator[Element]:
    for number, at in enumerate(range(0, len(links), size)):
        first, last, y = links[at], links[at : at + size][-1], _TOP + 14 * number
        piece = account.piece_of(first.id)
        ready, start, end = (_LEFT + account.axis.at(time) * _SCALE for time in (piece.ready, first.start, last.end))
        title = f"{clipped(account.chronicle.name(first.id), 80)}, {show_time(last.end - first.start)}"
        yield _label(_LEFT - 8, y + 10, f"{first.id}" if first is last else f"{first.id} ...")
        yield tag("rect", tag("title", "ready"), x=ready, y=y + 4, width=max(0, start - ready), height=4, class_="k8")
        yield tag(
            "rect", tag("title", title), x=start, y=y, width=max(1, end - start), height=12, class_=colour(piece.kind)
        )
