"""Count a run's tasks by state, and list its nodes. The run need not be live.

examples:
  covey status
  covey status --dir campaign --json
"""

from argparse import Namespace
from collections import Counter
from collections.abc import Iterator

import msgspec

from covey.cli.parsing import Parser
from covey.cli.progress import STATES, show_counts
from covey.cli.terminal import emit, show_path
from covey.model.nodes import Node
from covey.store.archive import read_tally
from covey.store.rundir import RunDir

_FIELDS = ("name", "role", "host", "pid", "parent", "state")
_ROWS = 20


def configure(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object, with every node")


def perform(args: Namespace) -> int:
    run = RunDir.find(args.dir)
    tally, nodes = read_tally(run), run.nodes()
    if tally.state != "running":  # A root that died could not say so.
        nodes = [n if n.state in ("lost", "sick") else msgspec.structs.replace(n, state="stopped") for n in nodes]
    if args.json:
        status = {
            "state": tally.state,
            "tasks": {state: getattr(tally, state) for state in STATES},
            "nodes": [{field: getattr(node, field) for field in _FIELDS} for node in nodes],
        }
        emit([msgspec.json.encode(status).decode()])
    else:
        emit([f"{show_path(run.path)}: {tally.state}", show_counts(tally), *_table(nodes)])
    return 0


def _table(nodes: list[Node]) -> Iterator[str]:
    """Of a large tree, the nodes that are not up come first."""
    if not nodes:
        return
    shown = nodes if len(nodes) <= _ROWS else sorted(nodes, key=lambda node: node.state in ("up", "stopped"))[:_ROWS]
    rows = [[field.upper() for field in _FIELDS], *([str(getattr(n, f) or "-") for f in _FIELDS] for n in shown)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield ""
    yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    if len(shown) < len(nodes):
        counts = ", ".join(f"{count:,} {state}" for state, count in Counter(node.state for node in nodes).items())
        yield f"... of {len(nodes):,} nodes: {counts}"
