"""A plan's graph drawn as SVG, or written for Graphviz. Tasks that will run are filled, and reused ones are dashed."""

from collections.abc import Iterator
from dataclasses import dataclass
from html import escape

from covey.model.display_text import clipped
from covey.planner.plan_and_options import Plan

_MOST_SINGLE_BOXES = 150  # In a workflow of more tasks, those of one name and level share a box.
_FILL = "#cfe2f8"

# These are in pixels.
_BOX_WIDTH = 190
_BOX_HEIGHT = 30
_COLUMN_WIDTH = 204
_ROW_HEIGHT = 76
_TEXT_BASELINE = 19


@dataclass
class _Box:
    """One task, or several that are alike, in the picture."""

    text: str
    runs: bool
    level: int
    parents: set[int]  # The numbers of the boxes that it waits for.


def draw_dot(plan: Plan) -> Iterator[str]:
    """Yield the lines of a file in Graphviz's DOT language."""
    yield "digraph workflow {"
    yield f'  node [shape=box, fillcolor="{_FILL}"]'
    for number, box in enumerate(_boxes(plan)):
        label = clipped(box.text, 60).replace("\\", "\\\\").replace('"', '\\"')
        style = "filled" if box.runs else "dashed"
        yield f'  {number} [label="{label}", style={style}]'
        for parent in sorted(box.parents):
            yield f"  {parent} -> {number}"
    yield "}"


def draw_svg(plan: Plan) -> Iterator[str]:
    """Yield the lines of an SVG picture that has a row of boxes for each level."""
    boxes = _boxes(plan)
    rows: list[list[int]] = [[] for _ in range(max(box.level for box in boxes))]
    for number, box in enumerate(boxes):
        rows[box.level - 1].append(number)
    width = max(map(len, rows)) * _COLUMN_WIDTH
    centres = _centres(boxes, rows, width)
    tops = [box.level * _ROW_HEIGHT - (_ROW_HEIGHT + _BOX_HEIGHT) / 2 for box in boxes]
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{len(rows) * _ROW_HEIGHT}" '
        'font-family="sans-serif" font-size="11" text-anchor="middle" style="background:white">'
    )
    for number, box in enumerate(boxes):
        for parent in sorted(box.parents):
            yield _svg_edge(centres[parent], tops[parent] + _BOX_HEIGHT, centres[number], tops[number])
    for number, box in enumerate(boxes):
        yield _svg_box(box, centres[number], tops[number])
    yield "</svg>"


def _boxes(plan: Plan) -> list[_Box]:
    graph = plan.graph
    levels = graph.levels()
    groups: dict[object, list[int]] = {}
    for position, task in enumerate(graph.tasks):
        key = position if graph.size <= _MOST_SINGLE_BOXES else (task.name, levels[position], plan.runs[position])
        groups.setdefault(key, []).append(position)
    boxes_of = {position: {number} for number, members in enumerate(groups.values()) for position in members}
    for barrier in range(graph.size, len(graph.parents)):
        boxes_of[barrier] = {box for position in graph.parents[barrier] for box in boxes_of[position]}
    boxes = []
    for members in groups.values():
        first = members[0]
        task = graph.tasks[first]
        text = f"{len(members):,} x {task.name}" if len(members) > 1 else task.label
        parents = {parent for position in members for parent in graph.parents[position]}
        parent_boxes = {box for parent in parents for box in boxes_of[parent]}
        boxes.append(_Box(text, plan.runs[first], int(levels[first]), parent_boxes))
    return boxes


def _centres(boxes: list[_Box], rows: list[list[int]], width: int) -> dict[int, float]:
    """Return the x of each box's centre. A row is spread evenly, in an order that puts boxes near their parents."""
    centres: dict[int, float] = {}

    def mean_of_parents(number: int) -> float:
        parents = boxes[number].parents
        return sum(centres[parent] for parent in parents) / len(parents) if parents else 0

    for row in rows:
        for column, number in enumerate(sorted(row, key=mean_of_parents)):
            centres[number] = (column + 0.5) * width / len(row)
    return centres


def _svg_edge(from_x: float, from_y: float, to_x: float, to_y: float) -> str:
    middle = (from_y + to_y) / 2
    curve = f"M{from_x:g},{from_y:g} C{from_x:g},{middle:g} {to_x:g},{middle:g} {to_x:g},{to_y:g}"
    return f'<path d="{curve}" fill="none" stroke="#999"/>'


def _svg_box(box: _Box, centre: float, top: float) -> str:
    style = f'fill="{_FILL}"' if box.runs else 'fill="white" stroke-dasharray="4"'
    return (
        f'<g><title>{escape(clipped(box.text, 500))}</title><rect x="{centre - _BOX_WIDTH / 2:g}" y="{top:g}" '
        f'width="{_BOX_WIDTH}" height="{_BOX_HEIGHT}" rx="4" stroke="#456" {style}/>'
        f'<text x="{centre:g}" y="{top + _TEXT_BASELINE:g}">{escape(clipped(box.text, 30))}</text></g>'
    )
