"""Go on with a run that has no live root. Tasks that succeeded or were cancelled
stay so. All others run, including those that failed. A run that was made by
`covey start` is detached again. Flags change the run's configuration for good.
Tasks keep their commands, functions and options; a change needs a new run.

examples:
  covey resume
  covey resume --dir campaign -j 16 --detach
"""

from argparse import Namespace

from covey.cli.args.run_config import add_run_flags, read_run_config
from covey.cli.parsing import Parser
from covey.cli.root_requests import PING, has_live_root
from covey.cli.start_run import start_run
from covey.model.client_messages import Close
from covey.store.run_directory import RunDir


def configure(parser: Parser) -> None:
    add_run_flags(parser)


def perform(args: Namespace) -> int:
    run = RunDir.find(args.dir)
    config = read_run_config(args, run.config())
    if config != run.config() and not has_live_root(run):  # A live run is refused below, and must stay as it is.
        run.save_config(config)
    if config.standing:
        return start_run(run, PING, detach=True)
    return start_run(run, PING, Close(when_done=True), detach=args.detach)
