"""Draws the tree of nodes in the live view, with the use of their cores and GPUs.

If there is room, each node has a line, in several columns on a wide screen. Otherwise only the managers and the nodes
in trouble have a line, and the launchers have one character each.
"""

from collections import defaultdict
from collections.abc import Iterator
from math import ceil
from typing import NamedTuple

from rich.text import Text

from covey.model.display_text import clipped, show_count
from covey.model.nodes import Node
from covey.report.node_usage import CoresAndGpus

_STYLE_OF_STATE = {"up": "green", "starting": "cyan", "quiet": "yellow", "lost": "red", "sick": "red", "stopped": "dim"}
_TROUBLED_STATES = ("quiet", "lost", "sick")

# These are in characters.
_COLUMN_GAP = 4
_STATE_WIDTH = 8
_NARROWEST_BAR = 4
_WIDEST_BAR = 40
_WIDEST_SUMMARY_LINE = 90


class Glyphs:
    """The characters from which bars are drawn."""

    def __init__(self, ascii_only: bool) -> None:
        self.ascii_only = ascii_only
        self.full = "#" if ascii_only else "█"
        self.empty = "." if ascii_only else "░"
        self.levels = "._-=#" if ascii_only else "·▁▂▃▄▅▆▇█"


class _Use(NamedTuple):
    """How many cores or GPUs are in use, and how many there are."""

    used: float
    total: int


def _add_up(uses: list[_Use]) -> _Use:
    return _Use(sum(use.used for use in uses), sum(use.total for use in uses))


class _Subtree:
    """A node and all below it, with their summed use."""

    def __init__(
        self, node: Node, depth: int, children_of: dict[str | None, list[Node]], busy: dict[str, CoresAndGpus]
    ) -> None:
        self.node = node
        self.depth = depth
        self.children = [_Subtree(child, depth + 1, children_of, busy) for child in children_of[node.name]]
        cores = gpus = 0
        if node.capacity and node.state != "lost":
            cores, gpus = node.capacity.cores, node.capacity.gpus
        busy_cores, busy_gpus = busy.get(node.name, (0, 0))
        self.cores: _Use = _add_up([_Use(min(busy_cores, cores), cores), *(child.cores for child in self.children)])
        self.gpus: _Use = _add_up([_Use(min(busy_gpus, gpus), gpus), *(child.gpus for child in self.children)])

    @property
    def is_troubled(self) -> bool:
        return self.node.state in _TROUBLED_STATES

    def walk(self) -> Iterator["_Subtree"]:
        yield self
        for child in self.children:
            yield from child.walk()


def draw_tree(nodes: list[Node], busy: dict[str, CoresAndGpus], width: int, height: int, glyphs: Glyphs) -> list[Text]:
    """Return the lines that show the nodes within this many characters and lines."""
    children_of: dict[str | None, list[Node]] = defaultdict(list)
    for node in nodes:
        children_of[node.parent].append(node)
    if not children_of[None]:
        return []
    root = children_of[None][0]
    subtrees = list(_Subtree(root, 0, children_of, busy).walk())
    columns = ceil(len(subtrees) / (height - 1))  # One line is the heading.
    layout = _LineLayout(subtrees, (width + _COLUMN_GAP) // columns - _COLUMN_GAP, glyphs)
    if not layout.fits:
        return _draw_summary(subtrees, width, height, glyphs)
    rows = ceil(len(subtrees) / columns)
    gap = Text(" " * _COLUMN_GAP)
    lines = [gap.join([layout.heading] * columns)]
    lines += [gap.join(map(layout.line, subtrees[row::rows])) for row in range(rows)]
    return lines


def _draw_summary(subtrees: list[_Subtree], width: int, height: int, glyphs: Glyphs) -> list[Text]:
    """Draw the root, some nodes in trouble, the managers if they fit, and a mark for every launcher or few."""
    layout = _LineLayout(subtrees, min(width, _WIDEST_SUMMARY_LINE), glyphs)
    root, *others = subtrees
    troubled = [subtree for subtree in others if subtree.is_troubled]
    managers = [subtree for subtree in others if subtree.children and not subtree.is_troubled]
    launchers = [subtree for subtree in subtrees if subtree.node.role == "launcher"]

    # The heading, the root, the legend and the marks need four lines. Nodes in trouble get up to half of the rest.
    lines = [layout.heading, layout.line(root)]
    lines += map(layout.line, troubled[: max(0, height - 4) // 2])
    lines_for_legend_and_marks = 2 + len(launchers) // width
    if len(lines) + len(managers) + lines_for_legend_and_marks <= height:
        lines += map(layout.line, managers)

    room_for_marks = width * max(1, height - len(lines) - 1)
    per_mark = max(1, ceil(len(launchers) / room_for_marks))
    marks = [_mark(launchers[first : first + per_mark], glyphs) for first in range(0, len(launchers), per_mark)]
    legend = f"Cores in use on {show_count(len(launchers), 'launcher')}, {per_mark} to a mark"
    if troubled:
        legend += f"; {len(troubled):,} in trouble (!)"
    lines.append(Text(legend, "dim"))
    lines += [Text.assemble(*marks[first : first + width]) for first in range(0, len(marks), width)]
    return lines


def _mark(launchers: list[_Subtree], glyphs: Glyphs) -> tuple[str, str]:
    """Return the character that stands for these launchers, and its style."""
    if any(launcher.is_troubled for launcher in launchers):
        return "!", "red"
    cores = _add_up([launcher.cores for launcher in launchers])
    share = cores.used / (cores.total or 1)
    return glyphs.levels[round(share * (len(glyphs.levels) - 1))], "cyan"


class _Meter(NamedTuple):
    """The column for cores or for GPUs: a bar, and then figures such as 3/8."""

    title: str
    style: str
    decimals: int
    figures_width: int


class _LineLayout:
    """The columns of a node's line. `fits` tells whether the width leaves room for bars."""

    def __init__(self, subtrees: list[_Subtree], width: int, glyphs: Glyphs) -> None:
        self._glyphs = glyphs
        longest_name = max(2 * subtree.depth + len(subtree.node.name) for subtree in subtrees)
        longest_host = max(len(subtree.node.host) for subtree in subtrees)
        self._name_width = max(len("NODE"), longest_name)
        self._host_width = min(max(8, width // 6), max(len("HOST"), longest_host))

        root = subtrees[0]
        cores, gpus = root.cores.total, root.gpus.total
        self._meters = [_Meter("CORES", "cyan", decimals=0, figures_width=len(f"{cores:,}/{cores:,}"))]
        if gpus:
            self._meters.append(_Meter("GPUS", "magenta", decimals=1, figures_width=len(f"{gpus:,}.0/{gpus:,}")))

        heading = self._name_and_host("NODE", "HOST") + "STATE".ljust(_STATE_WIDTH)
        # A meter has two spaces before its bar, and one after it.
        room_for_bars = width - len(heading) - sum(3 + meter.figures_width for meter in self._meters)
        self._bar_width = max(_NARROWEST_BAR, min(_WIDEST_BAR, room_for_bars // len(self._meters)))
        self.fits = room_for_bars >= _NARROWEST_BAR * len(self._meters)
        for meter in self._meters:
            heading += "  " + meter.title.ljust(self._bar_width + 1 + meter.figures_width)
        self.heading = Text(heading, "bold")

    def line(self, subtree: _Subtree) -> Text:
        node = subtree.node
        line = Text(self._name_and_host("  " * subtree.depth + node.name, clipped(node.host, self._host_width)))
        line.append(node.state.ljust(_STATE_WIDTH), _STYLE_OF_STATE[node.state])
        for meter, use in zip(self._meters, (subtree.cores, subtree.gpus), strict=False):
            self._append_meter(line, meter, use)
        return line

    def _name_and_host(self, name: str, host: str) -> str:
        return f"{name:<{self._name_width}}  {host:<{self._host_width}}  "

    def _append_meter(self, line: Text, meter: _Meter, use: _Use) -> None:
        filled = 0
        unfilled_glyph = " "
        figures = ""
        if use.total:
            filled = round(self._bar_width * use.used / use.total)
            unfilled_glyph = self._glyphs.empty
            used = f"{round(use.used, meter.decimals):,g}" if use.used < 1000 else f"{use.used:,.0f}"
            figures = f"{used}/{use.total:,}"
        line.append("  " + self._glyphs.full * filled, meter.style)
        line.append(unfilled_glyph * (self._bar_width - filled), "dim")
        line.append(" " + figures.ljust(meter.figures_width))
