"""Print tasks' output byte for byte, in id order: stdout to stdout, and stderr to
stderr. Of a task that was retried, it is the last attempt's; of a replicated one,
one copy's; and of a group, each rank's in turn. The run need not be live.

examples:
  covey logs 17
  covey logs 2>/dev/null | sort
  covey logs -f --label 1-8
"""

import heapq
from argparse import Namespace

from covey.cli.args.ids import add_ids
from covey.cli.display.logs import Printer, among, follow
from covey.cli.parsing import Parser
from covey.cli.reading import open_archive
from covey.model.task_ids import existing, parse_ids
from covey.model.task_spec import Span
from covey.report.timeline import Timeline
from covey.store.run_directory import RunDir
from covey.store.task_output import Outputs


def configure(parser: Parser) -> None:
    add_ids(parser)
    add = parser.add_argument
    add("-f", "--follow", action="store_true", help="print output as it comes, until the tasks have ended")
    add("--label", action="store_true", help="begin each line with its task's id, and a group's rank")


def perform(args: Namespace) -> int:
    spans, run = parse_ids(args.ids), RunDir.find(args.dir)
    with open(1, "wb", closefd=False) as stdout, open(2, "wb", closefd=False) as stderr:
        if args.follow:
            chronicle = Timeline(run)
            existing(spans, chronicle.history.next_id)
            several = sum(end - first for first, end in spans) != 1 or chronicle.archive.size(spans[0][0]) > 1
            follow(chronicle, spans, Printer(stdout, stderr, args.label, whole_lines=several))
        else:
            _print_in_order(run, spans, Printer(stdout, stderr, args.label, whole_lines=False))
    return 0


def _print_in_order(run: RunDir, spans: list[Span], printer: Printer) -> None:
    archive, outputs = open_archive(run), Outputs(run)
    spans = existing(spans, archive.history.next_id)
    outputs.refresh()
    for id in heapq.merge(outputs.ids(), sorted(archive.lineups)):
        for source in archive.sources(id) if among(id, spans) else ():
            for part in outputs.read(source.id, source.epoch):
                printer.show((id, source.rank), part.stream, part.data)
            printer.finish((id, source.rank))
