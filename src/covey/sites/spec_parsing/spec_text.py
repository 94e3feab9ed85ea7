"""The text form of a pilot's options, `key=value,key="a, b"`: reading it and writing it."""

import re
from collections.abc import Container, Iterator, Mapping

from covey.model.errors import InputError
from covey.model.pilots import Options

_ITEM = r"""(?sx)
    [\s,]* (?P<key>[\w-]+) \s* = \s*+
    (?: "(?P<double>(?:[^"]|"")*+)"
      | '(?P<single>(?:[^']|'')*+)'
      | (?!["']) (?P<bare>.*?)
    )
    # A comma ends a bare value only if a key follows, so that `hosts=a,b` needs no quotes.
    (?: [\s,]*\Z | \s* , [\s,]* (?=[\w-]+\s*=) )
"""
_SIZE_UNITS = {"G": 1 << 30, "M": 1 << 20}
_TIME_UNITS = {"h": 3600, "m": 60, "s": 1}
_UNITS_BY_KEY = {"memory": _SIZE_UNITS, "walltime": _TIME_UNITS, "idle": _TIME_UNITS}


def split_options(text: str, single_keys: Container[str]) -> Options:
    """Return the text of each key. Those in `single_keys` may come once; any other gives a list of its values."""
    given: Options = {}
    for key, value in _items(text):
        if key not in single_keys:
            given.setdefault(key, []).append(value)
        elif key in given:
            raise InputError(f'expected each key once; got "{key}" again')
        else:
            given[key] = value
    return given


def _items(text: str) -> Iterator[tuple[str, str]]:
    """Yield each key with its value. Within quotes, a quote is written twice."""
    position = 0
    while text[position:].strip(", \t\n"):
        match = re.compile(_ITEM).match(text, position)
        if not match:
            rest = text[position:][:80]
            raise InputError(f'expected key=value, with the value bare or wholly in quotes; got "{rest}"')
        if match["double"] is not None:
            yield match["key"], match["double"].replace('""', '"')
        elif match["single"] is not None:
            yield match["key"], match["single"].replace("''", "'")
        else:
            yield match["key"], match["bare"]
        position = match.end()


def show_options(options: Options) -> str:
    """Return the text from which these options would be read. A key whose value is a list is repeated."""
    items = []
    for key, value in options.items():
        values = value if isinstance(value, list) else [value]
        items += [f"{key}={_quote(_show_value(key, each))}" for each in values]
    return ",".join(items)


def _show_value(key: str, value: object) -> str:
    if isinstance(value, dict):
        return show_options(value)
    if isinstance(value, bool):
        return str(value).lower()
    if key in _UNITS_BY_KEY and isinstance(value, int | float):
        return _in_largest_unit(value, _UNITS_BY_KEY[key])
    return str(value)


def _in_largest_unit(amount: float, units: Mapping[str, int]) -> str:
    for unit, size in units.items():
        if amount % size == 0:
            return f"{int(amount // size)}{unit}"
    return str(amount)


def _quote(text: str) -> str:
    if not re.search("[,\"']", text):
        return text
    doubled = text.replace('"', '""')
    return f'"{doubled}"'
