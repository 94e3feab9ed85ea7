"""The private names of Python's standard library that the client relies on.

tests/client/test_private_names.py checks each, so that a new Python which changes one fails there first.
"""

import os
import threading
from concurrent.futures._base import CANCELLED_AND_NOTIFIED, FINISHED, PENDING, RUNNING
from functools import _lru_cache_wrapper as LruCacheWrapper

__all__ = [
    "CANCELLED_AND_NOTIFIED",
    "FINISHED",
    "PENDING",
    "RAW_ENVIRON",
    "RUNNING",
    "LruCacheWrapper",
    "is_held_by_this_thread",
]

RAW_ENVIRON: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]
"""The dictionary behind `os.environ`, which can be compared in a fiftieth of the time that the mapping takes."""


def is_held_by_this_thread(lock: "threading.RLock") -> bool:
    return bool(lock._is_owned())  # type: ignore[attr-defined]
