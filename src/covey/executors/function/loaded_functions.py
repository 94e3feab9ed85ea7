"""The functions that a worker has loaded, which it keeps for later tasks within a bound in bytes."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from covey.data import shared_values
from covey.data.definitions.script import Script
from covey.model.value_refs import bytes_behind

_MOST_FUNCTIONS = 256
_MOST_BYTES = 32 << 20
_FEWEST_FUNCTIONS = 3  # So many are kept however large they are, since programs often alternate between a few.

_Key = tuple[bytes, tuple[bytes, ...]]
"""A function's code, and the folders that its submitter has added to the module path."""

_Function = tuple[Callable[..., Any], Script]
"""A loaded function, with the script that has its globals."""


class _Loaded(NamedTuple):
    function: _Function
    size: int
    shares: bool  # It holds a value from `put`.


class LoadedFunctions:
    """Loads each function with `load`, and drops those first that have not been used for the longest time."""

    def __init__(self, load: Callable[[bytes, tuple[bytes, ...]], _Function]) -> None:
        self._load = load
        self._loaded: dict[_Key, _Loaded] = {}  # The last used comes last.
        self._lock = threading.RLock()

    def get(self, code: bytes, path: tuple[bytes, ...]) -> _Function:
        key = code, path
        with self._lock:
            loaded = self._loaded.pop(key, None)
            if loaded is None:
                size = bytes_behind(code)
                self._make_room(size)
                shared_values.uses.clear()
                function = self._load(code, path)
                loaded = _Loaded(function, size, bool(shared_values.uses))
            self._loaded[key] = loaded
        return loaded.function

    def _make_room(self, size: int) -> None:
        total = size + sum([each.size for each in self._loaded.values()])
        while len(self._loaded) >= (_FEWEST_FUNCTIONS if total > _MOST_BYTES else _MOST_FUNCTIONS):
            total -= self._loaded.pop(next(iter(self._loaded))).size

    def drop_those_that_share(self) -> None:
        with self._lock:
            self._loaded = {key: loaded for key, loaded in self._loaded.items() if not loaded.shares}
