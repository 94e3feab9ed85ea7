"""Add tasks to a live run, and print their ids, as 7 or 7-106. Inside a task, the
run is that task's own.

examples:
  covey submit commands.txt
  ids=$(covey submit --array 1-100 -- ./sim {i})
  covey submit --after "$ids" -- python analyse.py
"""

from argparse import Namespace
from contextlib import closing

from msgspec.structs import replace

from covey.cli.args.ids import parse_ids, show_span
from covey.cli.args.tasks import add_task_flags, read_submission
from covey.cli.parsing import Parser
from covey.cli.requests import ask, open_to_change
from covey.cli.terminal import emit
from covey.formats.sources import located
from covey.model.client_messages import Accepted
from covey.model.start_conditions import has_kind, parse_clauses, with_change
from covey.model.task_spec import Clauses, Submission, WhenUpdate
from covey.store.run_directory import RunDir


def configure(parser: Parser) -> None:
    add_task_flags(parser)
    parser.add_argument(
        "--after", action="append", metavar="SPEC", help="ids that must succeed, or afterany:ID; repeats"
    )


def perform(args: Namespace) -> int:
    with located("--after"):
        after = parse_ids([text for text in args.after or [] if not has_kind(text)])
        clauses = tuple(clause for text in args.after or [] if has_kind(text) for clause in parse_clauses(text))
    run = RunDir.find(args.dir)
    define, submit = read_submission(args, run.setup(), after)
    if clauses:
        submit = replace(submit, tasks=[_waiting(tasks, clauses) for tasks in submit.tasks])
    with closing(open_to_change(run)) as connection:
        accepted = ask(connection, define, submit)
    assert isinstance(accepted, Accepted)
    emit([show_span(accepted.first, accepted.first + sum(each.count for each in submit.tasks))])
    return 0


def _waiting(tasks: Submission, clauses: Clauses) -> Submission:
    own = tasks.template.when.clauses if tasks.template.when else ()
    return replace(tasks, template=with_change(tasks.template, WhenUpdate(own + clauses)))
