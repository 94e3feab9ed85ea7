"""Prints rows as CSV in which no text of the user's can be taken for a formula."""

import csv
import re
from collections.abc import Iterable, Sequence

from covey.cli.terminal import STDOUT

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_SIGNED_NUMBER = re.compile(r"[-+](?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?|inf)", re.IGNORECASE)


def write_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with open(STDOUT, "w", encoding="utf-8", newline="", closefd=False) as stdout:
        writer = csv.writer(stdout)
        writer.writerow(_defused(header))
        writer.writerows(map(_defused, rows))


def _defused(row: Sequence[object]) -> list[object]:
    """Return the cells with an apostrophe before each that a spreadsheet would run. Numbers stay numbers."""
    return [
        f"'{cell}"
        if type(cell) is str and cell.startswith(_FORMULA_PREFIXES) and not _SIGNED_NUMBER.fullmatch(cell)
        else cell
        for cell in row
    ]
