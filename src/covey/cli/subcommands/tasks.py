"""List tasks in id order, each with its last attempt. The run need not be live.
A task must pass every filter, by matching any of that filter's values.

examples:
  covey tasks --state failed,cancelled
  covey tasks --name 'simulate*' --node n3
  covey tasks --csv > tasks.csv
  covey tasks 1-100 --json
"""

from argparse import Namespace
from collections.abc import Iterator
from itertools import chain
from time import time

import msgspec

from covey.cli.args.ids import add_ids
from covey.cli.parsing import Parser, split_commas
from covey.cli.terminal import emit
from covey.model.display_text import printable
from covey.model.task_ids import parse_ids
from covey.model.units import show_duration, show_size
from covey.report.listing import Selection
from covey.report.timeline import Timeline
from covey.store.run_directory import RunDir
from covey.store.run_reader import TaskRow

_FORMULA = ("=", "+", "-", "@", "\t", "\r")


def configure(parser: Parser) -> None:
    add_ids(parser)
    add = parser.add_argument_group("filters, each of which repeats").add_argument
    add("--state", action="append", default=[], help="waiting, running, done, failed, cancelled or reused")
    add("--cause", action="append", default=[], help="of a failure, such as exit, timeout or memory")
    add("--name", action="append", default=[], help="a task's name or step; * and ? are wildcards")
    add("--tags", action="append", default=[], help="one of its tags")
    add("--node", action="append", default=[], help="where its last attempt was; * and ? are wildcards")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--json", action="store_true", help="print a JSON object for each task, one to a line")
    add("--csv", action="store_true", help="print the same fields as CSV, with a header")


def perform(args: Namespace) -> int:
    states, causes, tags, nodes = map(split_commas, (args.state, args.cause, args.tags, args.node))
    spans, selection = parse_ids(args.ids), Selection(states, causes, args.name, tags, nodes)
    chronicle = Timeline(RunDir.find(args.dir))
    rows = selection.rows(chronicle, spans)
    if args.json:
        emit(msgspec.json.encode(row).decode() for row in rows)
    elif args.csv:
        _write_csv(rows)
    else:  # The widths are settled beforehand, since there may be too many rows to look at first.
        ids = max(2, len(str(chronicle.history.next_id - 1)))
        width = max([4, *map(len, chronicle.nodes)])
        line = f"{{:>{ids}}}  {{:<9}}  {{:<10}}  {{:>8}}  {{:<{width}}}  {{:>8}}  {{:>8}}  {{:>6}}  {{}}".format
        heading = line("ID", "STATE", "CAUSE", "ATTEMPTS", "NODE", "TIME", "CPU", "MEMORY", "NAME")
        emit(chain([heading], (line(*_cells(row)) for row in rows)))
    return 0


def _cells(row: TaskRow) -> tuple[object, ...]:
    end = time() if row.state == "running" else row.end
    took = show_duration(round(max(0.0, end - row.start), 3)) if row.start and end else "-"
    cpu = "-" if row.cpu is None else show_duration(round(row.cpu, 3))
    memory = show_size(row.memory) if row.memory else "-"
    return row.id, row.state, row.cause or "-", row.attempts, row.node or "-", took, cpu, memory, printable(row.name)


def _write_csv(rows: Iterator[TaskRow]) -> None:
    import csv

    with open(1, "w", encoding="utf-8", newline="", closefd=False) as stdout:
        writer = csv.writer(stdout)
        writer.writerow(TaskRow.__struct_fields__)
        for row in rows:
            if row.name.startswith(_FORMULA):  # A spreadsheet would run it.
                row.name = f"'{row.name}"
            writer.writerow(msgspec.structs.astuple(row))
