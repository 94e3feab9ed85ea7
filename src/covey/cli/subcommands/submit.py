"""Add tasks to a live run, and print their ids, as 7 or 7-106. Inside a task, the
run is that task's own.

examples:
  covey submit commands.txt
  ids=$(covey submit --array 1-100 -- ./sim {i})
  covey submit --after "$ids" -- python analyse.py
"""

from argparse import Namespace
from contextlib import closing

from covey.cli.exchanges import ask
from covey.cli.ids import parse_ids, show_span
from covey.cli.parsing import Parser
from covey.cli.submissions import add_task_flags, read_submission
from covey.cli.terminal import emit
from covey.client.connection import Connection
from covey.formats.sources import located
from covey.model.requests import Accepted
from covey.store.rundir import RunDir


def configure(parser: Parser) -> None:
    add_task_flags(parser)
    parser.add_argument("--after", action="append", metavar="ID", help="tasks that must succeed first; repeats")


def perform(args: Namespace) -> int:
    with located("--after"):
        after = parse_ids(args.after or [])
    run = RunDir.find(args.dir)
    define, submit = read_submission(args, after)
    with closing(Connection.open(run)) as connection:
        accepted = ask(connection, define, submit)
    assert isinstance(accepted, Accepted)
    emit([show_span(accepted.first, accepted.first + sum(each.count for each in submit.tasks))])
    return 0
