"""The readers of Pegasus's replica and transformation catalogs in plain text.

Each returns the document that the same catalog would be in YAML, for formats/pegasus_yaml.py to read.
"""

import re
from collections.abc import Iterator
from typing import Any, NoReturn

from covey.formats.pegasus_catalogs import split_program
from covey.model.errors import InputError

_QUOTED = r'"(?:[^"\\]|\\.)*"'
_WORD = re.compile(rf'({_QUOTED})|(#.*)|([{{}}]|(?:\$\{{\w+\}}|[^\s"{{}}])+)|(")')
_REPLICA_LINE = re.compile(rf'({_QUOTED}|[^\s"]+)\s+({_QUOTED}|[^\s"]+)((?:\s+[\w.-]+=(?:{_QUOTED}|[^\s"]*))*)')
_ATTRIBUTE = re.compile(rf'([\w.-]+)=({_QUOTED}|[^\s"]*)')


class _Entry(dict[str, Any]):
    """A mapping that knows its line, for messages."""

    def __init__(self, line: int, **items: Any) -> None:
        super().__init__(items)
        self.line = line


def _unquoted(word: str) -> str:
    return re.sub(r'\\(["\\])', r"\1", word[1:-1]) if word.startswith('"') else word


def parse_replicas(text: str, file: str) -> dict[str, Any]:
    """Return the catalog in which each line is `LFN PFN [KEY=VALUE ...]`."""
    replicas = []
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if not line or line.startswith("#"):
            continue
        match = _REPLICA_LINE.fullmatch(line)
        if not match:
            raise InputError(f'{file}:{number}: expected LFN PFN site="SITE"; put quotes round a name that has blanks')
        keys = {key: _unquoted(value) for key, value in _ATTRIBUTE.findall(match[3])}
        site = keys.get("site") or keys.get("pool") or "local"
        entry = _Entry(number, lfn=_unquoted(match[1]), pfn=_unquoted(match[2]), site=site)
        entry |= {"regex": keys.get("regex", "false"), "checksum": {"sha256": keys.get("checksum.value")}}
        replicas.append(entry)
    return {"replicas": replicas}


def parse_transformations(text: str, file: str) -> dict[str, Any]:
    """Return the catalog that is made of blocks such as `tr NAME { site NAME { pfn "PATH" } }`."""
    return _BlockParser(text, file).parse()


class _BlockParser:
    def __init__(self, text: str, file: str) -> None:
        self._file = file
        self._line = 1
        self._words = self._split(text)

    def parse(self) -> dict[str, Any]:
        document: dict[str, Any] = {"transformations": [], "containers": []}
        for word in self._words:
            if word not in ("tr", "cont"):
                self._fail(f'expected "tr" or "cont", got "{word[:60]}"')
            entry = self._block()
            if word == "tr":
                entry |= split_program(entry["name"])._asdict()
            document["transformations" if word == "tr" else "containers"].append(entry)
        return document

    def _split(self, text: str) -> Iterator[str]:
        for self._line, line in enumerate(text.splitlines(), 1):
            for quoted, _, plain, stray in _WORD.findall(line):
                if stray:
                    self._fail("a quote is not closed")
                if quoted or plain:
                    yield quoted or plain

    def _block(self) -> _Entry:
        """Read a name, and the settings in the braces after it."""
        entry = _Entry(self._line, name=self._value(), sites=[], profiles={}, mounts=[], metadata={})
        if self._next() != "{":
            self._fail(f'expected {{ after "{entry["name"][:60]}"')
        while (key := self._next()) != "}":
            if key == "site":
                entry["sites"].append(self._block())
            elif key == "profile":
                namespace, name, value = self._value(), self._value(), self._value()
                entry["profiles"].setdefault(namespace, {})[name] = value
            elif key == "metadata":
                name, value = self._value(), self._value()
                entry["metadata"][name] = value
            elif key == "mount":
                entry["mounts"].append(self._value())
            else:
                entry[key] = self._value()
        return entry

    def _next(self) -> str:
        return next(self._words, "") or self._fail("a { is not closed")

    def _value(self) -> str:
        word = self._next()
        if word in ("{", "}"):
            self._fail(f"expected a value before {word}")
        return _unquoted(word)

    def _fail(self, message: str) -> NoReturn:
        raise InputError(f"{self._file}:{self._line}: {message}")
