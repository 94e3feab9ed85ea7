"""Go on with a run that has no live root. Tasks that succeeded or were cancelled
stay so; all others run, those that failed too. A run that was made by
`covey start` is detached again. Flags change the run's set-up for good.
Tasks keep their commands, functions and options; a change needs a new run.

examples:
  covey resume
  covey resume --dir campaign -j 16 --detach
"""

from argparse import Namespace

from covey.cli.args.run import add_setup_flags, read_setup
from covey.cli.attach import attend, detach
from covey.cli.parsing import Parser
from covey.cli.requests import PING
from covey.model.client_messages import Close
from covey.store.run_directory import RunDir


def configure(parser: Parser) -> None:
    add_setup_flags(parser)


def perform(args: Namespace) -> int:
    run = RunDir.find(args.dir)
    setup = read_setup(args, run.setup())
    if setup != run.setup() and not run.live_root()[1]:  # A live run is refused below, and must stay as it is.
        run.save_setup(setup)
    if setup.standing:
        return detach(run, PING)
    return (detach if args.detach else attend)(run, PING, Close(when_done=True))
