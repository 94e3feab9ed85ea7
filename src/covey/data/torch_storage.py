"""Lets the memory of a large PyTorch tensor on the CPU travel as a buffer. PyTorch itself copies it into the pickle."""

import pickle
import sys
from collections.abc import Callable
from typing import Any

from covey.model import limits
from covey.stored import stored_name


def storage_reducers() -> dict[type, Callable[[Any], Any]]:
    """Return entries for a pickler's `dispatch_table`. There are none unless the program has imported PyTorch."""
    storage_class = getattr(sys.modules.get("torch.storage"), "TypedStorage", None)
    return {storage_class: _reduce_storage} if storage_class else {}


def _reduce_storage(storage: Any) -> Any:
    import ctypes

    untyped = storage._untyped_storage  # Its public accessor warns that the class is deprecated.
    if untyped.device.type != "cpu" or untyped.nbytes() <= limits.INLINE_BYTES:
        return storage.__reduce__()
    memory = (ctypes.c_char * untyped.nbytes()).from_address(untyped.data_ptr())
    memory.owner = untyped  # This keeps the memory alive for as long as the buffer is.
    return torch_storage, (pickle.PickleBuffer(memory), storage.dtype)


@stored_name
def torch_storage(buffer: Any, dtype: Any) -> Any:
    """Return a storage that uses this buffer's memory."""
    torch = __import__("torch")
    untyped = torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()
    return torch.storage.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)
