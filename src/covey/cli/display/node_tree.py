"""The tree of nodes in the live view, with the use of their cores and GPUs.

A line for each node if there is room, in several columns on a wide screen. Otherwise a line for each manager and
each node in trouble, and one character for each launcher.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from rich.text import Text

from covey.model.display_text import clipped, show_count
from covey.model.nodes import Node

_STYLES = {"up": "green", "starting": "cyan", "quiet": "yellow", "lost": "red", "sick": "red", "stopped": "dim"}
_TROUBLE = ("quiet", "lost", "sick")
_GAP = 4


class Glyphs:
    def __init__(self, plain: bool) -> None:
        self.plain = plain
        self.full, self.empty, self.levels = ("#", ".", "._-=#") if plain else ("█", "░", "·▁▂▃▄▅▆▇█")


@dataclass
class _Branch:
    node: Node
    depth: int
    totals: list[float]  # of its subtree: cores in use, cores, GPUs in use, GPUs
    children: list["_Branch"] = field(default_factory=list)

    def walk(self) -> Iterator["_Branch"]:
        yield self
        for child in self.children:
            yield from child.walk()


def _grow(
    node: Node, depth: int, below: dict[str | None, list[Node]], loads: dict[str, tuple[float, float]]
) -> _Branch:
    cores, gpus = (node.capacity.cores, node.capacity.gpus) if node.capacity and node.state != "lost" else (0, 0)
    busy = loads.get(node.name, (0, 0))
    children = [_grow(child, depth + 1, below, loads) for child in below[node.name]]
    own = [min(busy[0], cores), cores, min(busy[1], gpus), gpus]
    return _Branch(node, depth, list(map(sum, zip(own, *(child.totals for child in children), strict=True))), children)


def draw_tree(
    nodes: list[Node], loads: dict[str, tuple[float, float]], width: int, height: int, glyphs: Glyphs
) -> list[Text]:
    below: dict[str | None, list[Node]] = defaultdict(list)
    for node in nodes:
        below[node.parent].append(node)
    if not below[None]:
        return []
    root = _grow(below[None][0], 0, below, loads)
    branches = list(root.walk())
    columns = -(-len(branches) // (height - 1))
    if (layout := _Layout(branches, (width + _GAP) // columns - _GAP, glyphs)).fits:
        rows = -(-len(branches) // columns)
        cells = [[layout.heading] * columns, *(list(map(layout.line, branches[row::rows])) for row in range(rows))]
        return [Text(" " * _GAP).join(row) for row in cells]
    return _summary(branches, _Layout(branches, min(width, 90), glyphs), width, height, glyphs)


def _summary(branches: list[_Branch], layout: "_Layout", width: int, height: int, glyphs: Glyphs) -> list[Text]:
    troubled = [each for each in branches[1:] if each.node.state in _TROUBLE]
    lines = [layout.heading, layout.line(branches[0]), *map(layout.line, troubled[: max(0, height - 4) // 2])]
    managers = [each for each in branches[1:] if each.children and each.node.state not in _TROUBLE]
    launchers = [each for each in branches if each.node.role == "launcher"]
    if len(lines) + len(managers) + 2 + len(launchers) // width <= height:
        lines += map(layout.line, managers)
    size = -(-len(launchers) // (width * max(1, height - len(lines) - 1))) or 1
    marks = [_mark(launchers[at : at + size], glyphs) for at in range(0, len(launchers), size)]
    legend = f"Cores in use on {show_count(len(launchers), 'launcher')}, {size} to a mark"
    lines.append(Text(legend + (f"; {len(troubled):,} in trouble (!)" if troubled else ""), "dim"))
    return lines + [Text.assemble(*marks[at : at + width]) for at in range(0, len(marks), width)]


def _mark(launchers: list[_Branch], glyphs: Glyphs) -> tuple[str, str]:
    if any(each.node.state in _TROUBLE for each in launchers):
        return "!", "red"
    share = sum(each.totals[0] for each in launchers) / (sum(each.totals[1] for each in launchers) or 1)
    return glyphs.levels[round(share * (len(glyphs.levels) - 1))], "cyan"


class _Layout:
    """The columns of a node's line, within a width."""

    def __init__(self, branches: list[_Branch], width: int, glyphs: Glyphs) -> None:
        self._glyphs = glyphs
        self._name = max(4, *(2 * each.depth + len(each.node.name) for each in branches))
        self._host = min(max(8, width // 6), max(4, *(len(each.node.host) for each in branches)))
        totals = branches[0].totals
        self._digits = [2 * len(f"{totals[1]:,.0f}") + 1, *([2 * len(f"{totals[3]:,.0f}") + 3] if totals[3] else [])]
        spare = width - self._name - self._host - 12 - sum(digits + 3 for digits in self._digits)
        self._bar = max(4, min(40, spare // len(self._digits)))
        self.fits = spare >= 4 * len(self._digits)
        meters = (f"  {title:<{self._bar + 1 + n}}" for title, n in zip(("CORES", "GPUS"), self._digits, strict=False))
        self.heading = Text(f"{'NODE':<{self._name}}  {'HOST':<{self._host}}  {'STATE':<8}{''.join(meters)}", "bold")

    def line(self, branch: _Branch) -> Text:
        node = branch.node
        name, host = "  " * branch.depth + node.name, clipped(node.host, self._host)
        line = Text(f"{name:<{self._name}}  {host:<{self._host}}  ").append(f"{node.state:<8}", _STYLES[node.state])
        for at, digits in enumerate(self._digits):
            used, total = branch.totals[2 * at : 2 * at + 2]
            filled = round(self._bar * used / total) if total else 0
            amount = f"{round(used, at):,g}" if used < 1000 else f"{used:,.0f}"
            line.append("  " + self._glyphs.full * filled, "magenta" if at else "cyan")
            line.append((self._glyphs.empty if total else " ") * (self._bar - filled), "dim")
            line.append(f" {f'{amount}/{total:,.0f}' if total else '':<{digits}}")
        return line
