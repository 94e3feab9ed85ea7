"""A step's `sweep`, `zip` and `table`: the values of each of its tasks."""

import math
import os
import re
from dataclasses import dataclass
from itertools import product

from covey.formats.arrays import parse_range
from covey.formats.batches import too_many
from covey.formats.command_template import CommandTemplate
from covey.formats.sources import located
from covey.formats.tables import Table
from covey.formats.yaml_located import Node
from covey.model import limits
from covey.model.errors import InputError

KEYS = ("sweep", "zip", "table")
_RANGE_LIKE = re.compile(r"-?[0-9.]+(?:\s*(?:-|\.\.|:)\s*-?[0-9.]+)+")


@dataclass
class _Axis:
    """Names whose values change together."""

    names: list[str]
    columns: list[list[bytes]]
    table: Table | None = None


class Sweep:
    """Every combination of the axes, the last one in the file changing fastest."""

    def __init__(self, step: dict[str, Node], folder: str, wanted: set[str]) -> None:
        self._axes: list[_Axis] = []
        self.names: list[str] = []
        self.listed: list[int] = []  # the names that come from no table
        self.origin = ""
        for key, node in step.items():
            if key == "table":
                path = os.path.join(folder, node.text('"table"'))
                with located(node.where):
                    table = Table("./-" if path == "-" else path, wanted)
                self.origin = f" with {table.name}"
                self._add(node, _Axis(table.columns, [], table))
            elif key in KEYS:
                self._read_lists(key, node)

    def rows(self, used: list[int], recipe: CommandTemplate, step: Node, room: int) -> list[list[bytes]]:
        """Each task's values, for these indices in `names`."""
        axes: list[list[tuple[bytes, ...]]] = []
        order: list[int] = []
        lines: list[int] = []
        table, first = None, 0
        for axis in self._axes:
            wanted = [column - first for column in used if 0 <= column - first < len(axis.names)]
            if axis.table:
                table, table_axis = axis.table, len(axes)
                axes.append([])
                for line, cells in table.rows(wanted):
                    lines.append(line)
                    axes[-1].append(tuple(cells))
            else:
                axes.append(list(zip(*(axis.columns[column] for column in wanted), strict=True)))
            order += [first + column for column in wanted]
            first += len(axis.names)
        if math.prod(map(len, axes)) > room:
            raise too_many(step.where)
        places = [order.index(column) for column in used]
        rows: list[list[bytes]] = []
        for combination in product(*axes):
            flat = sum(combination, ())
            values = [flat[place] for place in places]
            if fault := recipe.fault(values):
                if table:
                    row = axes[table_axis].index(combination[table_axis])
                    fault = f"with {table.name}:{lines[row]}, {fault}"
                raise step.error(fault)
            rows.append(values)
        return rows

    def _read_lists(self, key: str, node: Node) -> None:
        entries = node.mapping(f'"{key}"', "seed: [1, 2]")
        if not entries:
            raise node.error(f'"{key}" is empty; give it a name with values, or remove it')
        if key == "sweep":
            count = 1
            for name, entry in entries.items():
                values = _values(name, entry)
                if (count := count * len(values)) > limits.LISTED_TASKS:
                    raise too_many(entry.where)
                self._add(entry, _Axis([name], [values]))
            return
        columns: list[list[bytes]] = []
        for name, entry in entries.items():
            columns.append(_values(name, entry))
            if len(columns[-1]) != len(columns[0]):
                raise entry.error(
                    f'"{name}" has {len(columns[-1])} values and "{next(iter(entries))}" has '
                    f'{len(columns[0])}; "zip" pairs lists of one length'
                )
        self._add(node, _Axis(list(entries), columns))

    def _add(self, node: Node, axis: _Axis) -> None:
        for name in axis.names:
            if name and name in self.names:
                raise node.error(f'"{name}" has values already; give them in one place')
        if not axis.table:
            self.listed += range(len(self.names), len(self.names) + len(axis.names))
        self.names += axis.names
        self._axes.append(axis)


def _values(name: str, node: Node) -> list[bytes]:
    if isinstance(node.value, str) and (_RANGE_LIKE.fullmatch(node.value) or (node.plain and "," in node.value)):
        try:
            numbers = parse_range(node.value)
        except InputError as error:
            raise node.error(f"{error}, or list each value, as in [0.5, 1, 2]") from None
        if len(numbers) > limits.LISTED_TASKS:
            raise too_many(node.where)
        padded = re.match(r"0[0-9]+", node.value)
        width = len(padded[0]) if padded else 0
        return [b"%0*d" % (width, number) for number in numbers]
    if not node.items():
        raise node.error(f'"{name}" has no values; give a list such as [1, 2], or a range such as 1-50')
    return [item.text(f'each value of "{name}"').encode() for item in node.items()]
