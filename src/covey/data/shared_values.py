"""The values that `put` has shared, as one worker has them: each is loaded once, and used by all its tasks."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

_REMEMBERED_KEYS = 10_000

_loaded: dict[bytes, Any] = {}  # By key.
_references: dict[int, tuple[bytes, bytes]] = {}  # The key and the value's bytes, by the identity of what is loaded.
_forgotten: dict[bytes, None] = {}  # A task that comes late loads one of these for itself alone.
_lock = threading.RLock()

uses: deque[bytes] = deque(maxlen=1)
"""The key that was last asked for. Whoever clears this can tell later whether any has been."""


def get(key: bytes, load: Callable[[], Any], data: bytes | None = None) -> Any:
    """Return the shared value with this key, loading it if this is the first time. `data` is what it travels as."""
    uses.append(key)
    try:
        return _loaded[key]
    except KeyError:
        pass
    with _lock:
        if key in _loaded:
            return _loaded[key]
        value = load()
        if key not in _forgotten:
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
            if key in _loaded:
                _references.pop(id(_loaded.pop(key)), None)
        while len(_forgotten) > _REMEMBERED_KEYS:
            del _forgotten[next(iter(_forgotten))]
    return had_any
