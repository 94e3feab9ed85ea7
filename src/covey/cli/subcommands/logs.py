"""Print tasks' output byte for byte, in id order: stdout to stdout, and stderr to
stderr. Of a task that was retried, it is the last attempt's. The run need not
be live.

examples:
  covey logs 17
  covey logs 2>/dev/null | sort
"""

from argparse import Namespace
from bisect import bisect_left

from covey.cli.ids import add_ids, existing, parse_ids
from covey.cli.parsing import Parser
from covey.cli.reading import open_archive
from covey.store.outputs import Outputs
from covey.store.rundir import RunDir


def configure(parser: Parser) -> None:
    add_ids(parser)


def perform(args: Namespace) -> int:
    spans, run = parse_ids(args.ids), RunDir.find(args.dir)
    archive, outputs = open_archive(run), Outputs(run)
    spans = existing(spans, archive.history.next_id)
    outputs.refresh()
    with open(1, "wb", closefd=False) as stdout, open(2, "wb", closefd=False) as stderr:
        for id in outputs.ids():
            at = bisect_left(spans, (id + 1,))
            if at and id < spans[at - 1][1]:
                last = archive.last_attempt(id)
                for part in outputs.read(id, last[0] if last else None):
                    stream, other = (stdout, stderr) if part.stream == 1 else (stderr, stdout)
                    other.flush()  # They may be one file.
                    stream.write(part.data)
    return 0
