"""Serve a run to an AI assistant, by the Model Context Protocol on stdin and
stdout. It can watch, explain and cancel tasks, and run the functions that you
name. It can run commands only with --allow-commands.

It serves the run in --dir, or else the newest run if that is live. Otherwise
the first task starts a new run, which ends with the server unless it is
detached.

examples:
  covey mcp --dir campaign
  covey mcp --tools chemistry.py -j 8
  covey mcp --allow-commands --detach
"""

from argparse import Namespace
from contextlib import closing
from importlib.util import find_spec

from covey.cli.args.run_config import add_run_flags, read_run_config
from covey.cli.parsing import Parser
from covey.model.errors import InputError
from covey.store.run_directory import RunConfig


def configure(parser: Parser) -> None:
    add = parser.add_argument
    add("--tools", action="append", metavar="FILE", help="functions to offer: FILE.py or MODULE, [:NAME]; repeats")
    add("--allow-commands", action="store_true", help="let the client run any command as you")
    add_run_flags(parser)


def perform(args: Namespace) -> int:
    from covey.mcp.served_run import ServedRun
    from covey.mcp.user_functions import load_functions

    if not find_spec("mcp"):
        raise InputError("the server needs the MCP SDK: pip install mcp")
    served_run = ServedRun(args.dir, read_run_config(args, RunConfig(standing=args.detach)))
    functions = load_functions(args.tools or [])
    from covey.mcp.server import make_server

    with closing(served_run):
        make_server(served_run, functions, args.allow_commands).run()
    return 0
