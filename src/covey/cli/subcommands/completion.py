"""Print a script that completes covey's commands and flags. The script runs no
Python, so it is quick. Print it again after you upgrade covey.

examples:
  covey completion bash > ~/.local/share/bash-completion/completions/covey
  covey completion zsh > ~/.zfunc/_covey
  covey completion fish > ~/.config/fish/completions/covey.fish
"""

from argparse import ArgumentParser, Namespace
from importlib import import_module

import shtab

from covey.cli import SUBCOMMANDS
from covey.cli.parsing import Parser
from covey.cli.terminal import print_results

_COMPLETER_OF_METAVAR = {"FILE": shtab.FILE, "SCRIPT": shtab.FILE, "DIR": shtab.DIRECTORY}


def configure(parser: Parser) -> None:
    parser.usage = "%(prog)s SHELL"
    parser.add_argument("shell", choices=("bash", "zsh", "fish"), metavar="SHELL", help="bash, zsh or fish")


def perform(args: Namespace) -> int:
    top_parser = ArgumentParser("covey")
    top_parser.add_argument("--version", action="store_true", help="print the version")
    commands = top_parser.add_subparsers()
    for name, summary in SUBCOMMANDS.items():
        parser = Parser(name, "")
        import_module(f"covey.cli.subcommands.{name}").configure(parser)
        for action in parser._actions:
            if completer := _COMPLETER_OF_METAVAR.get(str(action.metavar or action.dest.upper())):
                action.complete = completer  # type: ignore[attr-defined]
        commands.add_parser(name, help=summary, description=summary, parents=[parser], add_help=False)
    print_results([shtab.complete(top_parser, args.shell)])
    return 0
