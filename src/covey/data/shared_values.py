"""The values that `put` has shared, as one worker has them: each is loaded once, and used by all its tasks."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from covey.data.definitions.rebuild import load_part, noting_parts

_REMEMBERED_KEYS = 10_000

_loaded: dict[bytes, Any] = {}  # By key.
_parts: dict[bytes, list[bytes]] = {}  # The script's definitions that came with each value, by key.
_references: dict[int, tuple[bytes, bytes]] = {}  # The key and the value's bytes, by the identity of what is loaded.
_forgotten: dict[bytes, None] = {}  # A task that comes late loads one of these for itself alone.
_lock = threading.RLock()

uses: deque[bytes] = deque(maxlen=1)
"""The key that was last asked for. Whoever clears this can tell later whether any has been."""


def get(key: bytes, load: Callable[[], Any], data: bytes | None = None) -> Any:
    """Return the shared value with this key, loading it if this is the first time. `data` is what it travels as."""
    uses.append(key)
    try:
        value = _loaded[key]
    except KeyError:
        value = _load_once(key, load, data)
    for part in _parts.get(key, ()):  # Another task may have brought its classes with other attributes and globals.
        load_part(part)
    return value


def _load_once(key: bytes, load: Callable[[], Any], data: bytes | None) -> Any:
    with _lock:
        if key in _loaded:
            return _loaded[key]
        with noting_parts() as parts:
            value = load()
        if key not in _forgotten:
            _parts[key] = parts
            _loaded[key] = value
            if data is not None:
                _references[id(value)] = key, data
        return value


def reference_to(value: object) -> tuple[bytes, bytes] | None:
    """Return the key and the bytes of an object that is a shared value, so that a task can pass it on as one."""
    return _references.get(id(value))


def forget(keys: list[bytes]) -> bool:
    """Drop shared values that nothing refers to any more. Return whether this worker had any of them."""
    with _lock:
        had_any = not _loaded.keys().isdisjoint(keys)
        for key in keys:
            _forgotten[key] = None
            _parts.pop(key, None)
            if key in _loaded:
                _references.pop(id(_loaded.pop(key)), None)
        while len(_forgotten) > _REMEMBERED_KEYS:
            del _forgotten[next(iter(_forgotten))]
    return had_any
