"""The loader of large YAML and JSON files, which gives plain dictionaries, lists and text.

yaml_located.py keeps a line for every value, at several times the time and memory. Here only mappings have one.
"""

import re
from itertools import pairwise
from typing import Any

import msgspec
import yaml

from covey.formats.yaml_located import LOADER, yaml_errors
from covey.model import limits
from covey.model.errors import InputError


class Mapping(dict[Any, Any]):
    """A YAML mapping that knows the line on which it starts."""

    __slots__ = ("line",)
    line: int


def load_json(text: str, file: str) -> Any:
    """Return the document in a JSON file. Its mappings have no lines."""
    try:
        return msgspec.json.decode(text)
    except RecursionError:
        offset, cause = None, "it is nested too deeply"
    except msgspec.DecodeError as error:
        offset, cause = _offset_and_cause(error)
    data = text.encode()
    if offset is None:
        offset = len(data.rstrip())
    line = data.count(b"\n", 0, offset) + 1
    raise InputError(f"{file}:{line}: not valid JSON ({cause})")


def _offset_and_cause(error: msgspec.DecodeError) -> tuple[int | None, str]:
    """Take apart a message such as `JSON is malformed: expected ':' (byte 7)`. msgspec gives the offset only there."""
    cause = str(error).rpartition(": ")[2]
    offset = re.search(r" \(byte (\d+)\)", cause)
    if not offset:
        return None, cause
    return int(offset[1]), cause[: offset.start()]


def load_yaml(text: str, file: str) -> Any:
    """Return the one document in a YAML file. Every scalar in it is text."""
    with yaml_errors(text, file):
        documents = [document for document in _Builder(file).documents(LOADER(text)) if document != ""]
    if len(documents) != 1:
        raise InputError(f"{file}:1: expected one YAML document, and there are {len(documents)}")
    return documents[0]


class _Builder:
    """Builds values from the parser's events, without recursion.

    Aliases can make a small file stand for a huge one, so the size of each anchored value is kept. It is in characters,
    as if the aliases in that value were written out.
    """

    def __init__(self, file: str) -> None:
        self._file = file
        self._anchors: dict[str, tuple[Any, int]] = {}  # Each anchor's value and size.
        self._aliased_size = 0  # The total for all the aliases so far.

    def documents(self, parser: Any) -> list[Any]:
        """Return the documents in a stream. The loop runs for each of millions of events, so it calls little."""
        scalar, mapping_start, mapping_end = yaml.ScalarEvent, yaml.MappingStartEvent, yaml.MappingEndEvent
        sequence_start, sequence_end = yaml.SequenceStartEvent, yaml.SequenceEndEvent
        file = self._file
        members: list[Any] = []  # What the innermost open collection holds so far.
        # For each open collection: the members of the one around it, its start event, and `_aliased_size` back then.
        stack: list[tuple[list[Any], Any, int]] = []
        for event in iter(parser.get_event, None):
            kind = type(event)
            if kind is scalar:
                members.append(event.value)
                if event.anchor:
                    self._anchors[event.anchor] = event.value, len(event.value) + 1
            elif kind is mapping_start or kind is sequence_start:
                stack.append((members, event, self._aliased_size))
                members = []
                if len(stack) > limits.NESTING:
                    raise _error(file, event, f"nested more than {limits.NESTING} levels deep; flatten it")
            elif kind is mapping_end or kind is sequence_end:
                outer, start, aliased_before = stack.pop()
                value = _mapping(members, file, start) if kind is mapping_end else members
                members = outer
                members.append(value)
                if start.anchor:
                    written_size = event.end_mark.index - start.start_mark.index
                    self._anchors[start.anchor] = value, written_size + self._aliased_size - aliased_before
            elif kind is yaml.AliasEvent:
                members.append(self._resolve(event))
        return members

    def _resolve(self, alias: Any) -> Any:
        if alias.anchor not in self._anchors:
            raise _error(self._file, alias, f"no anchor &{alias.anchor} ends before here; define it, or quote the text")
        value, size = self._anchors[alias.anchor]
        self._aliased_size += size
        if self._aliased_size > limits.YAML_BYTES:
            raise _error(self._file, alias, "with its aliases written out the file is too large; use fewer")
        return value


def _mapping(members: list[Any], file: str, start: Any) -> Mapping:
    """Return the mapping whose keys and values alternate in `members`."""
    alternating = iter(members)
    try:
        entries = Mapping(zip(alternating, alternating))  # noqa: B905
    except TypeError:
        raise _error(file, start, "a key must be text") from None
    if 2 * len(entries) != len(members):
        keys = sorted(members[::2])
        twice = next(key for key, following in pairwise(keys) if key == following)
        raise _error(file, start, f'"{twice}" is given twice in this mapping; keep one')
    if "<<" in entries:
        _merge(entries, entries.pop("<<"))
    entries.line = start.start_mark.line + 1
    return entries


def _merge(entries: Mapping, merged: Any) -> None:
    """Add the keys that a mapping lacks from the value of its `<<`, which is a mapping or a list of them."""
    others = merged if isinstance(merged, list) else [merged]
    for other in others:
        if isinstance(other, dict):
            for key, value in other.items():
                entries.setdefault(key, value)


def _error(file: str, event: Any, message: str) -> InputError:
    return InputError(f"{file}:{event.start_mark.line + 1}: {message}")
