"""The values of `--format` and `--Format`, with which squeue and sinfo lay out their lines."""

import re
from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple

from covey.slurm_compat.errors import SlurmError
from covey.slurm_compat.parsing.grammar import Options

_DEFAULT_WIDTH = 20  # of a column of --Format


def value_of(source: str, item: object) -> str:
    """Return the item's attribute that a source such as `.name` names. Any other source is its own value."""
    return str(attrgetter(source[1:])(item)) if source.startswith(".") else source


class Field(NamedTuple):
    """Something that a command can print."""

    heading: str
    source: str  # for `value_of`


class _Column(NamedTuple):
    """A field as one format prints it."""

    field: Field
    width: int  # 0 for as wide as its text
    is_right_aligned: bool
    suffix: str

    def show(self, text: str) -> str:
        cut = text[: self.width or None]
        padded = cut.rjust(self.width) if self.is_right_aligned else cut.ljust(self.width)
        return padded + self.suffix


class Layout(NamedTuple):
    """How each line of a listing is printed."""

    prefix: str
    columns: list[_Column]

    @property
    def fields(self) -> list[Field]:
        return [column.field for column in self.columns]

    def line(self, cells: Iterable[str]) -> str:
        return self.prefix + "".join(column.show(cell) for column, cell in zip(self.columns, cells, strict=True))


class FieldTable:
    """The fields of one command.

    They are written as items `NAME,NAME=HEADING=SOURCE`, in which a name of one letter is for `--format`, and any other
    is for `--Format`. `all_letters` are those of `--format=%all`.
    """

    def __init__(self, items: str, all_letters: str) -> None:
        self._all = "|".join(f"%{letter}" for letter in all_letters)
        self._fields = {}
        for item in items.split():
            names, heading, source = item.split("=")
            for name in names.split(","):
                self._fields[name if len(name) == 1 else name.lower()] = Field(heading, source)

    def find(self, key: str) -> Field:
        if key not in self._fields:
            raise SlurmError(f"Invalid job format specification: {key}")
        return self._fields[key]

    def layout(self, options: Options, default_format: str) -> Layout:
        if "Format" in options and "format" not in options:
            return Layout("", [self._named_column(item) for item in options["Format"].split(",")])
        text = options.get("format") or default_format
        if text == "%all":
            text = self._all
        columns = [
            _Column(self.find(letter), int(width or 0), bool(dot), suffix)
            for dot, width, letter, suffix in re.findall(r"%#?(\.?)(\d{0,4})([^%])([^%]*)", text)
        ]
        return Layout(text.partition("%")[0], columns)

    def _named_column(self, item: str) -> _Column:
        """Return the column for one item of `--Format`, which is `NAME[:[.][WIDTH][SUFFIX]]`."""
        name, colon, details = item.partition(":")
        field = self.find(name.lower())
        if not colon:
            return _Column(field, _DEFAULT_WIDTH, is_right_aligned=False, suffix="")
        match = re.fullmatch(r"(\.?)(\d{0,4})(.*)", details, re.DOTALL)
        assert match
        dot, width, suffix = match.groups()
        return _Column(field, int(width or 0), bool(dot), suffix)
