"""Wait until tasks have ended. The exit status is 0 if they all succeeded. A task
that waits lends its cores to other tasks.

examples:
  covey wait
  covey wait "$(covey submit -- ./sim)"
"""

import os
from argparse import Namespace
from contextlib import closing

from covey.cli.args.ids import add_ids, parse_ids
from covey.cli.display.progress import Progress
from covey.cli.parsing import Parser
from covey.cli.requests import hear, next_serial, open_if_live
from covey.client.connection import Connection
from covey.model.client_messages import Answer, Closed, Wait
from covey.model.errors import InputError
from covey.model.task_spec import Span
from covey.model.tree_messages import LEND, Mark
from covey.store.run_directory import RunDir


def configure(parser: Parser) -> None:
    add_ids(parser)


def perform(args: Namespace) -> int:
    spans, run, reason = parse_ids(args.ids), RunDir.find(args.dir), ""
    while connection := _reach(run):
        with closing(connection), closing(Progress(run)) as progress:
            _lend_cores(connection, spans)
            connection.send(Wait(next_serial(), spans or None))
            reply = hear(connection) if spans else hear(connection, progress.tick)  # It counts the whole run.
        if isinstance(reply, Answer) and reply.succeeded:
            return 0
        reason = reply.reason if isinstance(reply, Closed) else ""
        if isinstance(reply, Answer) or not run.is_chained:
            break
    from covey.cli.display.summary import give_verdict

    if run.setup().batch:
        from covey.client.job_chain import JobChain

        reason = JobChain(run).reason() or reason
    return give_verdict(run, spans, reason)


def _reach(run: RunDir) -> Connection | None:
    if run.is_chained:
        from covey.client.job_chain import JobChain

        JobChain(run).await_root()
    return open_if_live(run)


def _lend_cores(connection: Connection, spans: list[Span]) -> None:
    text, home = os.environ.get("COVEY_TASK_ID", ""), os.environ.get("COVEY_DIR", "")
    if text.isdecimal() and os.path.realpath(home) == os.path.realpath(connection.run.path):
        own = int(text)
        if not spans or any(first <= own < end for first, end in spans):
            raise InputError(f"task {own} would wait for itself; name the ids that `covey submit` printed")
        connection.send(Mark([(own, own + 1)], LEND))
