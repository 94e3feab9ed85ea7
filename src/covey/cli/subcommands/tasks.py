"""List tasks in id order, each with its last attempt. The run need not be live.

examples:
  covey tasks | grep failed
  covey tasks 1-100 --json
"""

from argparse import Namespace
from itertools import chain
from time import time

import msgspec

from covey.cli.ids import add_ids, existing, parse_ids
from covey.cli.parsing import Parser
from covey.cli.reading import open_archive
from covey.cli.terminal import emit, printable
from covey.model.units import show_duration
from covey.store.archive import TaskRow
from covey.store.rundir import RunDir


def configure(parser: Parser) -> None:
    add_ids(parser)
    parser.add_argument("--json", action="store_true", help="print a JSON object for each task, one to a line")


def perform(args: Namespace) -> int:
    spans, run = parse_ids(args.ids), RunDir.find(args.dir)
    archive, live = open_archive(run), bool(run.live_root()[1]) and not run.has_ended()
    spans = existing(spans, archive.history.next_id)
    rows = chain.from_iterable(archive.rows(*span, live) for span in spans)
    if args.json:
        emit(msgspec.json.encode(row).decode() for row in rows)
    else:  # The widths are settled beforehand, since there may be too many rows to look at first.
        ids = max(2, len(str(spans[-1][1] - 1)))
        nodes = max([4, *(len(node.name) for node in run.nodes())])
        line = f"{{:>{ids}}}  {{:<9}}  {{:<10}}  {{:>8}}  {{:<{nodes}}}  {{:>8}}  {{}}".format
        heading = line("ID", "STATE", "CAUSE", "ATTEMPTS", "NODE", "TIME", "NAME")
        emit(chain([heading], (line(*_cells(row)) for row in rows)))
    return 0


def _cells(row: TaskRow) -> tuple[object, ...]:
    end = time() if row.state == "running" else row.end
    took = show_duration(round(max(0.0, end - row.start), 3)) if row.start and end else "-"
    return row.id, row.state, row.cause or "-", row.attempts, row.node or "-", took, printable(row.name)
