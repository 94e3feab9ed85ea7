"""The reader of a table of params with a header row, in CSV or the like, as people and spreadsheets save it."""

import csv
import io
import math
import re
from collections.abc import Iterator
from itertools import islice

from covey.formats.placeholders import fold
from covey.formats.submission_building import too_many_tasks
from covey.formats.text_input import display_name, read_text
from covey.model import limits
from covey.model.errors import InputError

_DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
# Excel reads and writes a first line such as `sep=;`.
_DECLARED = re.compile(r'\s*"?sep=([^\w"\n])"?[,;\t ]*(?=\n)', re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+(?:e[-+]?\d+)?", re.IGNORECASE)
_UNIT = re.compile(r"|-|\[.+\]|\(.+\)")
_TYPE = re.compile(
    r"[<(\[]?(?:bool(?:ean)?|categorical|character|chr|date(?:time)?|dbl|double|factor|fct|float(?:32|64)?|int(?:32|64)?"
    r"|integer|lgl|logical|number|numeric|object|q2:types|str|string|text)[>)\]]?",
    re.IGNORECASE,
)
_RULE = re.compile(r"|:?-{3,}:?|={3,}")  # As under the header of a table in Markdown.
_TOTALS = ("total", "totals", "grand total", "sum")
_SAMPLE_ROWS = 100
_SAMPLE_CHARACTERS = 1 << 20


class Table:
    """A table whose header has been read. Rows are parsed on demand, so that only the columns in use are ever held.

    `columns` has the names in the header, and `line` is the header's line.
    """

    def __init__(self, path: str, wanted: set[str]) -> None:
        """`wanted` holds the folded names that the command asks for. They tell the header from a title."""
        self.name = display_name(path)
        text = read_text(path, limits.FILE_BYTES)
        if "#q2:" in text:  # These rows hold QIIME 2's notes on the columns.
            text = re.sub(r"(?m)^#q2:.*", "", text)
        declared = _DECLARED.match(text)
        if declared:
            text = _blanked(text, declared.end())
        text = _blanked(text, _header_start(text[:_SAMPLE_CHARACTERS], wanted))
        self._delimiter = declared[1] if declared else self._find_delimiter(text[:_SAMPLE_CHARACTERS])
        self._text = _unpadded(text, self._delimiter)
        self.line, header = next(self._records(), (1, []))
        if not header:
            raise InputError(f"{self.name}:1: the table is empty; write a header row, then a row for each task")
        self.columns = [cell.strip() for cell in header[: _width(header)]]

    def rows(self, columns: list[int]) -> Iterator[tuple[int, list[bytes]]]:
        """Yield the line number of each row, and its cells in these columns. Refuse rows that are no tasks."""
        records = self._records()
        _, header = next(records)
        width = len(self.columns)
        self._refuse_units()
        self._refuse_comments()
        count = 0
        for count, (line, cells) in enumerate(records, 1):
            if len(cells) != width and (len(cells) < width or any(cells[width:])):
                raise self._ragged_error(line, cells)
            if width > 1 and cells == header:
                raise InputError(f"{self.name}:{line}: this row repeats the header; remove it")
            if count > limits.LISTED_TASKS:
                raise too_many_tasks(f"{self.name}:{line}")
            yield line, [cells[column].encode() for column in columns]
        if not count:
            raise InputError(f"{self.name}:{self.line}: there is only a header; add a row for each task")
        if count > 2 and self._holds_totals(cells):
            raise InputError(f"{self.name}:{line}: this row holds the totals of the others, and is no task; remove it")

    def line_of_row(self, index: int) -> int:
        """Return the line number of a row. The one below the header has the index 0."""
        line, _ = next(islice(self._records(), index + 1, None))
        return line

    def _refuse_units(self) -> None:
        """Refuse a first row that describes the columns: `[s], (m)` above numbers, `string, int`, or dashes."""
        rows = list(islice(self._records(), 1, 3))
        if len(rows) < 2:
            return
        (line, first), (_, second) = rows
        pairs = zip(first, second, strict=False)
        has_units = all(map(_UNIT.fullmatch, first)) and any(unit and _NUMBER.fullmatch(cell) for unit, cell in pairs)
        has_types = all(map(_TYPE.fullmatch, filter(None, first))) and not any(map(_TYPE.fullmatch, second))
        if len(self.columns) > 1 and (has_units or (has_types and _width(first) > 1)):
            what = "units" if has_units else "the types of the columns"
            raise InputError(f"{self.name}:{line}: this row holds {what}, and is no task; remove it")
        if all(map(_RULE.fullmatch, first)):
            raise InputError(f"{self.name}:{line}: this row only underlines the header, and is no task; remove it")

    def _refuse_comments(self) -> None:
        """Refuse a row that starts with `#`, which may be a comment or a value, unless all do, as colours would."""
        if "\n#" not in self._text:
            return
        lines = self._text.split("\n")
        rows = [line for line, _ in islice(self._records(), 1, None)]
        marked = [line for line in rows if lines[line - 1].startswith("#")]
        if marked and (len(marked) < len(rows) or any(re.match(r"#\s", lines[line - 1]) for line in marked)):
            raise InputError(
                f'{self.name}:{marked[0]}: this row starts with "#"; remove it if it is a comment, '
                "or put double quotes around its first cell if it is a task"
            )

    def _holds_totals(self, last: list[str]) -> bool:
        """Return whether the last row is called a total, and has in some column the sum of the rows above it."""
        if fold(last[0].rstrip(":")) not in _TOTALS:
            return False
        sums = {column: 0.0 for column, cell in enumerate(last[: len(self.columns)]) if _number(cell)}
        for _, cells in islice(self._records(), 1, None):
            for column in sums:
                sums[column] += _number(cells[column])
        # The sums take in the last row too, so a total is counted twice.
        return any(math.isclose(total, 2 * _number(last[column])) for column, total in sums.items())

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the line number and the cells of each row that is not empty, the header first."""
        reader = csv.reader(io.StringIO(self._text), delimiter=self._delimiter, strict=True)
        line = 1
        try:
            for cells in reader:
                if any(cells):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            if "field limit" in str(error):  # The csv module tells its errors apart in no other way.
                cause = f"a cell is longer than {limits.ARGUMENT_BYTES:,} bytes; look for a quote that is not closed"
            else:
                cause = 'the quotes of a cell do not pair up; close them, and write "" for one inside'
            raise InputError(f"{self.name}:{line}: {cause}") from None

    def _ragged_error(self, line: int, cells: list[str]) -> InputError:
        width = len(self.columns)
        if len(cells) < width:
            found = len(cells)
            way_out = "give every column a cell, even an empty one"
        else:
            found = _width(cells)
            way_out = f"quote values that hold {self._delimiter!r}, or name the extra columns"
        noun = "cell" if found == 1 else "cells"
        return InputError(
            f"{self.name}:{line}: this row has {found} {noun}, "
            f"but the header on line {self.line} has {width}; {way_out}"
        )

    def _find_delimiter(self, sample: str) -> str:
        """Return the delimiter that splits the header or, if several do, the one that splits the rows to match."""
        header_widths = {}
        fitting = []
        for delimiter in _DELIMITERS:
            rows = _first_rows(sample, delimiter)
            if rows and len(rows[0]) > 1:
                header_widths[delimiter] = len(rows[0])
                if all(_width(row) <= _width(rows[0]) <= len(row) for row in rows):
                    fitting.append(delimiter)
        header = sample.strip().partition("\n")[0]
        if "\t" in fitting and len(fitting) > 1 and re.search(r"[,;|]\t|\t[,;|]", header):
            fitting.remove("\t")  # Beside another delimiter, a tab is padding.
        if len(fitting) > 1:
            raise InputError(
                f"{self.name}:1: the cells could be separated by {_DELIMITERS[fitting[0]]} or by "
                f'{_DELIMITERS[fitting[1]]}; say which in a first line such as "sep={fitting[0]}"'
            )
        if fitting:
            return fitting[0]
        return max(header_widths, key=header_widths.__getitem__, default=",")


def _header_start(sample: str, wanted: set[str]) -> int:
    """Return the header's offset. Titles and comments are skipped only above a wider row that names a wanted column."""
    start = 0
    widest = 0  # The most cells in any title so far.
    for line in sample.split("\n", _SAMPLE_ROWS)[:_SAMPLE_ROWS]:
        names = [fold(cell.replace('"', "")) for cell in re.split(r"[,;\t|]", line)]
        cells = [name for name in names if name]
        if cells and not cells[0].startswith("#"):
            if wanted.intersection(cells):
                return start if len(cells) > widest else 0
            widest = max(widest, len(cells))
        elif wanted.intersection(cells) and not widest:
            return start  # The header itself starts with "#".
        start += len(line) + 1
    return 0


def _blanked(text: str, end: int) -> str:
    """Empty the lines up to `end`, so that the others keep their numbers."""
    return "\n" * text.count("\n", 0, end) + text[end:]


def _first_rows(sample: str, delimiter: str) -> list[list[str]]:
    """Return the first rows that hold more than delimiters and blanks, or none if they cannot be parsed."""
    reader = csv.reader(io.StringIO(sample), delimiter=delimiter, skipinitialspace=True)
    try:
        return list(islice((row for row in reader if re.search(r"[^\s,;|\"]", "".join(row))), _SAMPLE_ROWS))
    except csv.Error:
        return []


def _number(cell: str) -> float:
    """Return the number in a cell, which may have a decimal comma, or 0 if it holds none."""
    return float(cell.replace(",", ".")) if _NUMBER.fullmatch(cell) else 0.0


def _width(cells: list[str]) -> int:
    """Return the number of cells, without the blank ones at the end."""
    return max((number for number, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _unpadded(text: str, delimiter: str) -> str:
    """Drop the blanks around cells. The csv module cannot: it does not tell which cells were quoted."""
    blanks = " \t\xa0\u3000".replace(delimiter, "")
    touches_edge = any(blank + edge in text or edge + blank in text for blank in blanks for edge in (delimiter, "\n"))
    if not touches_edge and text == text.strip(blanks):
        return text  # Most tables need no change, and are spared the slow search below.
    blank = f"[{blanks}]"
    edge = re.escape(delimiter)
    # At a cell's start, match either a quoted cell, which is kept whole as group 1, or blanks.
    opening = rf'(?<![^\n{edge}])(?:{blank}*+("(?:[^"]++|"")*+")|{blank}++)'
    closing = rf"(?<!{blank}){blank}++(?![^\n{edge}])"
    return re.sub(f"{opening}|{closing}", lambda match: match[1] or "", text)
