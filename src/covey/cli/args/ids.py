"""The argument that names tasks."""

from covey.cli.parsing import Parser
from covey.model.task_ids import existing, parse_ids, show_span

__all__ = ["add_ids", "existing", "parse_ids", "show_span"]


def add_ids(parser: Parser) -> None:
    parser.usage = "%(prog)s [OPTION ...] [ID ...]"
    parser.add_argument("ids", nargs="*", metavar="ID", help="such as 7, 1-100 or 1,3,5-9 (default: all tasks)")
