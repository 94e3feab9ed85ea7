"""A plan's graph as a picture. Tasks that will run are filled, and reused ones are dashed."""

from collections.abc import Iterator
from dataclasses import dataclass
from html import escape

from covey.model.display_text import clipped
from covey.planner.graph import longest_paths
from covey.planner.plan_state import Plan

_MOST = 150  # tasks that get a box each
_WIDTH, _HEIGHT, _COLUMN, _ROW = 190, 30, 204, 76
_FILL = "#cfe2f8"


@dataclass
class _Box:
    text: str
    runs: bool
    level: int
    parents: set[int]


def _boxes(plan: Plan) -> list[_Box]:
    """In a large workflow, the tasks of one name and level share a box."""
    graph = plan.graph
    levels = longest_paths(graph.parents, graph.order, [1] * graph.size)
    groups: dict[object, list[int]] = {}
    for position, task in enumerate(graph.tasks):
        key = position if graph.size <= _MOST else (task.name, levels[position], plan.runs[position])
        groups.setdefault(key, []).append(position)
    boxes_of = {position: {number} for number, members in enumerate(groups.values()) for position in members}
    for barrier in range(graph.size, len(graph.parents)):
        boxes_of[barrier] = {box for position in graph.parents[barrier] for box in boxes_of[position]}
    boxes = []
    for first, *others in groups.values():
        task = graph.tasks[first]
        text = f"{len(others) + 1:,} x {task.name}" if others else task.label
        parents = {parent for position in (first, *others) for parent in graph.parents[position]}
        above = {box for parent in parents for box in boxes_of[parent]}
        boxes.append(_Box(text, plan.runs[first], int(levels[first]), above))
    return boxes


def draw_dot(plan: Plan) -> Iterator[str]:
    yield "digraph workflow {"
    yield f'  node [shape=box, fillcolor="{_FILL}"]'
    for number, box in enumerate(_boxes(plan)):
        label = clipped(box.text, 60).replace("\\", "\\\\").replace('"', '\\"')
        yield f'  {number} [label="{label}", style={"filled" if box.runs else "dashed"}]'
        yield from (f"  {parent} -> {number}" for parent in sorted(box.parents))
    yield "}"


def draw_svg(plan: Plan) -> Iterator[str]:
    """A row for each level, in which each box stands near its parents."""
    boxes = _boxes(plan)
    rows: list[list[int]] = [[] for _ in range(max(box.level for box in boxes))]
    for number, box in enumerate(boxes):
        rows[box.level - 1].append(number)
    width, x = max(map(len, rows)) * _COLUMN, dict[int, float]()
    for row in rows:
        row.sort(key=lambda at: sum(x[parent] for parent in boxes[at].parents) / (len(boxes[at].parents) or 1))
        x |= {number: (place + 0.5) * width / len(row) for place, number in enumerate(row)}
    y = [box.level * _ROW - (_ROW + _HEIGHT) / 2 for box in boxes]
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{len(rows) * _ROW}" '
        'font-family="sans-serif" font-size="11" text-anchor="middle" style="background:white">'
    )
    for number, box in enumerate(boxes):
        for parent in sorted(box.parents):
            top, middle = y[parent] + _HEIGHT, (y[parent] + _HEIGHT + y[number]) / 2
            curve = (
                f"M{x[parent]:g},{top:g} C{x[parent]:g},{middle:g} {x[number]:g},{middle:g} {x[number]:g},{y[number]:g}"
            )
            yield f'<path d="{curve}" fill="none" stroke="#999"/>'
    for number, box in enumerate(boxes):
        style = f'fill="{_FILL}"' if box.runs else 'fill="white" stroke-dasharray="4"'
        yield (
            f'<g><title>{escape(clipped(box.text, 500))}</title><rect x="{x[number] - _WIDTH / 2:g}" y="{y[number]:g}" '
            f'width="{_WIDTH}" height="{_HEIGHT}" rx="4" stroke="#456" {style}/>'
            f'<text x="{x[number]:g}" y="{y[number] + 19:g}">{escape(clipped(box.text, 30))}</text></g>'
        )
    yield "</svg>"
