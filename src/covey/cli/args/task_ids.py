"""Defines the argument with which a subcommand is given the ids of tasks."""

from covey.cli.parsing import Parser


def add_ids_argument(parser: Parser) -> None:
    parser.usage = "%(prog)s [OPTION ...] [ID ...]"
    parser.add_argument("ids", nargs="*", metavar="ID", help="such as 7, 1-100 or 1,3,5-9 (default: all tasks)")
