"""Remembers the pickles of the script's classes and functions, so that arguments with them are quick to pickle."""

from typing import NamedTuple

from covey.client.change_watch import ChangeWatch
from covey.data.definitions.pickler import DefinitionPickler

_REMEMBERED_PARTS = 256  # Each is small enough to travel inside a message.


class Part(NamedTuple):
    """A definition's own pickle, and the pickler that knows what is in it."""

    data: bytes
    pickler: DefinitionPickler


class PartCache:
    """Gives the same part for a definition for as long as nothing that it takes along has changed."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[object, Part, ChangeWatch]] = {}  # By the definition's identity.

    def get(self, definition: object) -> Part | None:
        if known := self._known.get(id(definition)):
            _, part, watch = known
            if watch.is_unchanged():
                return part
        return None

    def add(self, definition: object, part: Part) -> None:
        if len(self._known) >= _REMEMBERED_PARTS:
            self._known.clear()
        self._known[id(definition)] = definition, part, ChangeWatch(part.pickler)
