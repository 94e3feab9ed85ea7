"""Digests what a global holds, so that a worker can tell whether its initializer, or the submitter, has changed it."""

import pickle
import types
from typing import Any

from xxhash import xxh3_128


class _DigestPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType) and value.__module__ == "__main__":
            return str, (value.__qualname__,)
        return NotImplemented


def content_digest(value: object) -> bytes | None:
    """Return a digest of a value's pickle, or None if it has no plain one."""
    digest = xxh3_128()

    def write(data: Any) -> None:
        digest.update(pickle.PickleBuffer(data).raw())

    pickler = _DigestPickler(types.SimpleNamespace(write=write), 5)
    try:
        pickler.dump(value)
    except Exception:
        return None
    return digest.digest()
