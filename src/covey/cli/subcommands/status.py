"""Count a run's tasks by state, and list its nodes. The run need not be live.
With --watch, follow it to its end: progress, pilots, each node's use of cores
and GPUs, and recent failures. Ctrl-C leaves the run alone.

examples:
  covey status
  covey status --watch
  covey status --dir campaign --json
"""

import os
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator

import msgspec

from covey.cli.parsing import Parser
from covey.cli.terminal import emit, is_terminal, say, show_path
from covey.model.display_text import printable
from covey.model.nodes import Node
from covey.report.counts import NODE_FIELDS, by_interest, describe_status, read_nodes, show_counts, show_pilot
from covey.store.run_directory import RunDir
from covey.store.run_reader import read_tally

_ROWS, _PILOTS = 20, 5


def configure(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object, with every node")
    parser.add_argument("-w", "--watch", action="store_true", help="a live view; in a pipe, a line for each change")


def perform(args: Namespace) -> int:
    run, awaited = RunDir.find(args.dir), ""
    if run.setup().batch:
        from covey.client.job_chain import JobChain

        if not (chain := JobChain(run)).review() and chain.reason():
            say(f"No batch job is to come: {chain.reason()}")
        awaited = chain.awaited()
    if args.watch and is_terminal(1) and not args.json:
        from covey.cli.display.live_view import watch

        watch(run)
    elif args.watch:
        _print_changes(run, args.json)
    elif args.json:
        tally = read_tally(run)
        emit([msgspec.json.encode(describe_status(tally, read_nodes(run, tally))).decode()])
    else:
        tally = read_tally(run)
        pilots = [f"Pilot {show_pilot(pilot)}" for pilot in by_interest(run.pilots())[:_PILOTS]]
        pilots += [f"Waiting for {printable(awaited)}"] * bool(awaited)
        emit([f"{show_path(run.path)}: {tally.state}", show_counts(tally), *pilots, *_table(read_nodes(run, tally))])
    return 0


def _print_changes(run: RunDir, json: bool) -> None:
    from covey.cli.display.progress import Pace

    pace, last = Pace(), None
    while os.path.isdir(run.path):  # A run that was given no directory removes its own when it succeeds.
        tally = read_tally(run)
        status = describe_status(tally, read_nodes(run, tally))
        rate = pace.show(tally, time.monotonic()) if tally.state == "running" else ""
        if status != last:
            line = "; ".join(filter(None, [f"{tally.state}: {show_counts(tally)}", rate]))
            emit([msgspec.json.encode(status).decode() if json else line])
        if tally.state != "running":
            return
        last = status
        time.sleep(1)


def _table(nodes: list[Node]) -> Iterator[str]:
    """Of a large tree, the nodes that are not up come first."""
    if not nodes:
        return
    shown = nodes if len(nodes) <= _ROWS else sorted(nodes, key=lambda node: node.state in ("up", "stopped"))[:_ROWS]
    rows = [[f.upper() for f in NODE_FIELDS], *([str(getattr(n, f) or "-") for f in NODE_FIELDS] for n in shown)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield ""
    yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    if len(shown) < len(nodes):
        counts = ", ".join(f"{count:,} {state}" for state, count in Counter(node.state for node in nodes).items())
        yield f"... of {len(nodes):,} nodes: {counts}"
