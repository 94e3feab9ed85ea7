"""Start a run that waits for tasks, and print its directory. It is always
detached, and goes on until `covey stop`.

examples:
  covey start -j 8
  covey start --dir campaign --total-resources licence=4
"""

from argparse import Namespace

from covey.cli.args.run_config import add_run_flags, read_run_config
from covey.cli.parsing import Parser
from covey.cli.root_requests import PING
from covey.cli.start_run import start_run
from covey.store.run_directory import RunConfig, RunDir


def configure(parser: Parser) -> None:
    add_run_flags(parser)


def perform(args: Namespace) -> int:
    config = read_run_config(args, RunConfig(standing=True))
    return start_run(RunDir.create(args.dir, config), PING, detach=True)
