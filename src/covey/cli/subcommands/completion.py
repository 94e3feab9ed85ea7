"""Print a script that completes covey's commands and flags. It runs no Python, so
it is quick; make it anew after an upgrade.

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
from covey.cli.terminal import emit

_PATHS = {"FILE": shtab.FILE, "SCRIPT": shtab.FILE, "DIR": shtab.DIRECTORY}


def configure(parser: Parser) -> None:
    parser.usage = "%(prog)s SHELL"
    parser.add_argument("shell", choices=("bash", "zsh", "fish"), metavar="SHELL", help="bash, zsh or fish")


def perform(args: Namespace) -> int:
    whole = ArgumentParser("covey")
    whole.add_argument("--version", action="store_true", help="print the version")
    commands = whole.add_subparsers()
    for name, text in SUBCOMMANDS.items():
        parser = Parser(name, "")
        import_module(f"covey.cli.subcommands.{name}").configure(parser)
        for action in parser._actions:
            if paths := _PATHS.get(str(action.metavar or action.dest.upper())):
                action.complete = paths  # type: ignore[attr-defined]
        commands.add_parser(name, help=text, description=text, parents=[parser], add_help=False)
    emit([shtab.complete(whole, args.shell)])
    return 0
