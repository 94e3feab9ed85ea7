"""Start a run that waits for tasks, and print its directory. It is always
detached, and goes on until `covey stop`.

examples:
  covey start -j 8
  covey start --dir campaign --total-resources licence=4
"""

from argparse import Namespace

from covey.cli.args.run import add_setup_flags, read_setup
from covey.cli.attach import detach
from covey.cli.parsing import Parser
from covey.cli.requests import PING
from covey.store.run_directory import RunConfig, RunDir


def configure(parser: Parser) -> None:
    add_setup_flags(parser)


def perform(args: Namespace) -> int:
    return detach(RunDir.create(args.dir, read_setup(args, RunConfig(standing=True))), PING)
