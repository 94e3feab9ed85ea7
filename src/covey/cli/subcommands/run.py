"""Run tasks in a new run, and wait until they have ended. Their output is kept in
the run directory, for `covey logs`.

examples:
  covey run commands.txt
  covey run sweep.yaml --pilot local:nodes=4,cores=2
  covey run --array 1-1000 --retries 2 -- ./sim --seed {i}
  covey run --table params.csv --shell './sim {temp} > {name}.out'
"""

from argparse import Namespace

from covey.cli.args.run import add_setup_flags, read_setup
from covey.cli.args.tasks import add_task_flags, read_submission
from covey.cli.attach import attend, detach
from covey.cli.parsing import Parser
from covey.model.client_messages import Close
from covey.store.run_directory import RunConfig, RunDir


def configure(parser: Parser) -> None:
    add_task_flags(parser)
    add_setup_flags(parser)


def perform(args: Namespace) -> int:
    setup = read_setup(args, RunConfig())
    submission = read_submission(args, setup)
    return (detach if args.detach else attend)(RunDir.create(args.dir, setup), *submission, Close(when_done=True))
