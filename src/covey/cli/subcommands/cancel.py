"""Cancel tasks, and wait until their processes have gone. Tasks that have ended
stay as they are. A cancelled task is not run again by `covey resume`.

examples:
  covey cancel 7 20-29
  covey cancel
"""

import sys
from argparse import Namespace
from contextlib import closing

from covey.cli.args.ids import add_ids, existing, parse_ids
from covey.cli.parsing import Parser
from covey.cli.requests import hear, next_serial, open_if_live, open_to_change
from covey.cli.terminal import say, show_path
from covey.model.client_messages import Answer, Wait, Watch
from covey.model.errors import RunError
from covey.model.tree_messages import KILL, Mark
from covey.store.run_directory import RunDir


def configure(parser: Parser) -> None:
    add_ids(parser)


def perform(args: Namespace) -> int:
    spans, run = parse_ids(args.ids), RunDir.find(args.dir)
    parked = run.is_chained and not run.live_root()[1]
    if connection := open_to_change(run) if run.is_chained else open_if_live(run):
        with closing(connection):
            if spans:  # A mistyped id is refused before anything is cancelled.
                connection.send(Watch(next_serial(), spans[-1][1] - 1))
                hear(connection)
            connection.send(Mark(spans or [(1, sys.maxsize)], KILL), Wait(next_serial(), spans or None))
            answered = isinstance(hear(connection), Answer)
        if parked and not run.has_work():
            from covey.client.job_chain import JobChain

            JobChain(run).end("")
        if answered:
            return 0
    from covey.cli.reading import open_archive

    history = open_archive(run).history
    if any(history.ended.gaps(*span) for span in existing(spans, history.next_id)):
        where = show_path(run.path)
        raise RunError(f"{where} is not running; to cancel its tasks, first: covey resume --detach --dir {where}")
    if not connection:
        say("Nothing was cancelled: those tasks have ended. `covey resume` still runs any that failed.")
    return 0
