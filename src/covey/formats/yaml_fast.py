"""Large YAML and JSON files as plain dictionaries, lists and text.

documents.py keeps a line for every value, which costs several times the time and memory. Here only mappings have one.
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
    __slots__ = ("line",)
    line: int


def load_json(text: str, file: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        data, at = text.encode(), re.search(r"\(byte (\d+)\)", str(error))
        line = data.count(b"\n", 0, int(at[1]) if at else len(data.rstrip())) + 1
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error).rpartition(": ")[2]
        raise InputError(f"{file}:{line}: not valid JSON ({re.sub(r' .byte.*', '', cause)})") from None


def load_yaml(text: str, file: str) -> Any:
    with yaml_errors(text, file):
        documents = [each for each in _documents(LOADER(text), file) if each != ""]
    if len(documents) != 1:
        raise InputError(f"{file}:1: expected one YAML document, and there are {len(documents)}")
    return documents[0]


def _documents(parser: Any, file: str) -> list[Any]:
    scalar, mapping_start, mapping_end = yaml.ScalarEvent, yaml.MappingStartEvent, yaml.MappingEndEvent
    sequence_start, sequence_end = yaml.SequenceStartEvent, yaml.SequenceEndEvent
    members: list[Any] = []
    stack: list[tuple[list[Any], Any, int]] = []
    anchors: dict[str, tuple[Any, int]] = {}
    added = 0  # characters that aliases stand for
    value: Any
    for event in iter(parser.get_event, None):
        kind = type(event)
        if kind is scalar:
            members.append(event.value)
            if event.anchor:
                anchors[event.anchor] = event.value, len(event.value) + 1
        elif kind is mapping_start or kind is sequence_start:
            stack.append((members, event, added))
            members = []
            if len(stack) > limits.NESTING:
                raise _error(file, event, f"nested more than {limits.NESTING} levels deep; flatten it")
        elif kind is mapping_end or kind is sequence_end:
            value = members
            members, start, before = stack.pop()
            if kind is mapping_end:
                value = _mapping(value, file, start)
            members.append(value)
            if start.anchor:
                anchors[start.anchor] = value, event.end_mark.index - start.start_mark.index + added - before
        elif kind is yaml.AliasEvent:
            if event.anchor not in anchors:
                raise _error(file, event, f"no anchor &{event.anchor} ends before here; define it, or quote the text")
            value, size = anchors[event.anchor]
            members.append(value)
            if (added := added + size) > limits.YAML_BYTES:
                raise _error(file, event, "with its aliases written out the file is too large; use fewer")
    return members


def _mapping(members: list[Any], file: str, start: Any) -> Mapping:
    pairs = iter(members)
    try:
        entries = Mapping(zip(pairs, pairs))  # noqa: B905
    except TypeError:
        raise _error(file, start, "a key must be text") from None
    if 2 * len(entries) != len(members):
        keys = sorted(members[::2])
        twice = next(key for key, following in pairwise(keys) if key == following)
        raise _error(file, start, f'"{twice}" is given twice in this mapping; keep one')
    if "<<" in entries:
        merged = entries.pop("<<")
        for other in merged if isinstance(merged, list) else [merged]:
            for key, value in other.items() if isinstance(other, dict) else ():
                entries.setdefault(key, value)
    entries.line = start.start_mark.line + 1
    return entries


def _error(file: str, event: Any, message: str) -> InputError:
    return InputError(f"{file}:{event.start_mark.line + 1}: {message}")
