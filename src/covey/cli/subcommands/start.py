"""Start a run that waits for tasks, and print its directory. It is always
detached, and goes on until `covey stop`.

examples:
  covey start -j 8
  covey start --dir campaign --total-resources licence=4
"""

from argparse import Namespace

from covey.cli.exchanges import PING
from covey.cli.owning import detach
from covey.cli.parsing import Parser
from covey.cli.setups import add_setup_flags, read_setup
from covey.store.rundir import RunDir, Setup


def configure(parser: Parser) -> None:
    add_setup_flags(parser)


def perform(args: Namespace) -> int:
    return detach(RunDir.create(args.dir, read_setup(args, Setup(standing=True))), PING)
