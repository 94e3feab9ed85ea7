"""Explain one task. This lists each attempt at it, with the cause of any failure.
If the task waits, it says for which dependency, resource, reservation or pilot.
The run need not be live.

examples:
  covey why 17
"""

from argparse import Namespace

from covey.cli.parsing import Parser
from covey.cli.terminal import print_results
from covey.model.errors import InputError
from covey.model.task_ids import parse_ids
from covey.report.explain_task import explain_task
from covey.store.run_directory import RunDir


def configure(parser: Parser) -> None:
    parser.usage = "%(prog)s [OPTION ...] ID"
    parser.add_argument("id", metavar="ID", help="the task")


def perform(args: Namespace) -> int:
    (id, end), *others = parse_ids([args.id])
    if others or end > id + 1:
        raise InputError(f"expected one task, got {args.id}; `covey tasks {args.id}` lists several")
    print_results(explain_task(RunDir.find(args.dir), id))
    return 0
