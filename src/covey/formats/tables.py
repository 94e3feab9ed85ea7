"""A table of values with a header row, as people and spreadsheets save it."""

import csv
import io
import math
import re
from collections.abc import Iterator
from itertools import islice

from covey.formats.batches import too_many
from covey.formats.placeholders import fold
from covey.formats.sources import read_text, shown
from covey.model import limits
from covey.model.errors import InputError

_DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
_DECLARED = re.compile(r'\s*"?sep=([^\w"\n])"?[,;\t ]*(?=\n)', re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+(?:e[-+]?\d+)?", re.IGNORECASE)
_UNIT = re.compile(r"|-|\[.+\]|\(.+\)")
_TOTALS = ("total", "totals", "grand total", "sum")
_SAMPLE_ROWS = 100
_SAMPLE_CHARACTERS = 1 << 20


class Table:
    """Rows are parsed on demand, so that only the columns in use are ever held."""

    def __init__(self, path: str, wanted: set[str]) -> None:
        """`wanted` holds the folded names that the command asks for. They tell the header from a title."""
        self.name = shown(path)
        text = read_text(path, limits.FILE_BYTES)
        if declared := _DECLARED.match(text):
            text = _blanked(text, declared.end())
        text = _blanked(text, _header_start(text[:_SAMPLE_CHARACTERS], wanted))
        self._delimiter = declared[1] if declared else self._find_delimiter(text[:_SAMPLE_CHARACTERS])
        self._text = _unpadded(text, self._delimiter)
        self.line, header = next(self._records(), (1, []))
        if not header:
            raise InputError(f"{self.name}:1: the table is empty; write a header row, then a row for each task")
        self.columns = [cell.strip() for cell in header[: _width(header)]]

    def rows(self, columns: list[int]) -> Iterator[tuple[int, list[bytes]]]:
        """The line number of each row, and its cells in these columns."""
        records = self._records()
        _, header = next(records)
        width = len(self.columns)
        self._refuse_units()
        count = 0
        for count, (line, cells) in enumerate(records, 1):
            if len(cells) != width and (len(cells) < width or any(cells[width:])):
                raise self._ragged(line, cells)
            if width > 1 and cells == header:
                raise InputError(f"{self.name}:{line}: this row repeats the header; remove it")
            if count > limits.LISTED_TASKS:
                raise too_many(f"{self.name}:{line}")
            yield line, [cells[column].encode() for column in columns]
        if not count:
            raise InputError(f"{self.name}:{self.line}: there is only a header; add a row for each task")
        if count > 2 and fold(cells[0].rstrip(":")) in _TOTALS and self._sums_up(cells):
            raise InputError(f"{self.name}:{line}: this row holds the totals of the others, and is no task; remove it")

    def _refuse_units(self) -> None:
        rows = list(islice(self._records(), 1, 3))
        if len(rows) == 2 and len(self.columns) > 1:
            (line, first), (_, second) = rows
            pairs = zip(first, second, strict=False)
            if all(map(_UNIT.fullmatch, first)) and any(unit and _NUMBER.fullmatch(cell) for unit, cell in pairs):
                raise InputError(f"{self.name}:{line}: this row holds units, and is no task; remove it")

    def _sums_up(self, last: list[str]) -> bool:
        sums = dict.fromkeys((column for column, cell in enumerate(last[: len(self.columns)]) if _number(cell)), 0.0)
        for _, cells in islice(self._records(), 1, None):
            for column in sums:
                sums[column] += _number(cells[column])
        return any(math.isclose(total, 2 * _number(last[column])) for column, total in sums.items())

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(io.StringIO(self._text), delimiter=self._delimiter, strict=True)
        line = 1
        try:
            for cells in reader:
                if any(cells):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            if "field limit" in str(error):
                cause = f"a cell is longer than {limits.WORD_BYTES:,} bytes; look for a quote that is not closed"
            else:
                cause = 'the quotes of a cell do not pair up; close them, and write "" for one inside'
            raise InputError(f"{self.name}:{line}: {cause}") from None

    def _ragged(self, line: int, cells: list[str]) -> InputError:
        width = len(self.columns)
        if len(cells) < width:
            found, way_out = len(cells), "give every column a cell, even an empty one"
        else:
            found = _width(cells)
            way_out = f"quote values that hold {self._delimiter!r}, or name the extra columns"
        return InputError(
            f"{self.name}:{line}: this row has {found} cell{'s' * (found != 1)}, "
            f"but the header on line {self.line} has {width}; {way_out}"
        )

    def _find_delimiter(self, sample: str) -> str:
        """The one that splits the header, or if several do, the one that splits the rows to match."""
        heads = {each: rows for each in _DELIMITERS if (rows := _first_rows(sample, each))}
        splitting = [each for each, rows in heads.items() if len(rows[0]) > 1]
        fitting = [
            each for each in splitting if all(_width(row) <= _width(heads[each][0]) <= len(row) for row in heads[each])
        ]
        if "\t" in fitting and len(fitting) > 1 and re.search(r"[,;|]\t|\t[,;|]", sample.strip().split("\n")[0]):
            fitting.remove("\t")  # it is padding
        if len(fitting) > 1:
            first, second = (_DELIMITERS[each] for each in fitting[:2])
            raise InputError(
                f"{self.name}:1: the cells could be separated by {first} or by {second}; "
                f'say which in a first line such as "sep={fitting[0]}"'
            )
        return fitting[0] if fitting else max(splitting, key=lambda each: len(heads[each][0]), default=",")


def _header_start(sample: str, wanted: set[str]) -> int:
    """Skip titles and comments, but only above a wider row that names a wanted column."""
    start, widest = 0, 0
    for line in sample.split("\n", _SAMPLE_ROWS)[:_SAMPLE_ROWS]:
        cells = [name for cell in re.split(r"[,;\t|]", line) if (name := fold(cell.replace('"', "")))]
        if cells and not cells[0].startswith("#"):
            if wanted.intersection(cells):
                return start if len(cells) > widest else 0
            widest = max(widest, len(cells))
        elif wanted.intersection(cells) and not widest:
            return start
        start += len(line) + 1
    return 0


def _blanked(text: str, end: int) -> str:
    """Empty the lines up to `end`, so that the others keep their numbers."""
    return "\n" * text.count("\n", 0, end) + text[end:]


def _first_rows(sample: str, delimiter: str) -> list[list[str]]:
    reader = csv.reader(io.StringIO(sample), delimiter=delimiter, skipinitialspace=True)
    try:
        return list(islice((row for row in reader if re.search(r"[^\s,;|\"]", "".join(row))), _SAMPLE_ROWS))
    except csv.Error:
        return []


def _number(cell: str) -> float:
    return float(cell.replace(",", ".")) if _NUMBER.fullmatch(cell) else 0.0


def _width(cells: list[str]) -> int:
    return max((number for number, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _unpadded(text: str, delimiter: str) -> str:
    """Drop the blanks around cells. The csv module cannot: it does not tell which cells were quoted."""
    blanks = " \t\xa0\u3000".replace(delimiter, "")
    edges = (pair for blank in blanks for edge in (delimiter, "\n") for pair in (blank + edge, edge + blank))
    if text == text.strip(blanks) and not any(pair in text for pair in edges):
        return text
    blank, edge = f"[{blanks}]", re.escape(delimiter)
    opening = rf'(?<![^\n{edge}])(?:{blank}*+("(?:[^"]++|"")*+")|{blank}++)'
    closing = rf"(?<!{blank}){blank}++(?![^\n{edge}])"
    return re.sub(f"{opening}|{closing}", lambda match: match[1] or "", text)
