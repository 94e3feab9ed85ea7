"""Pickles a view of a writable `numpy.memmap` so that what a task writes to it is never silently lost.

joblib's users fill an output array that way. On one host, the task maps the same file. Hosts that wrote to one mapped
file would overwrite each other's pages, so if the run has several, the task gets a copy that refuses changes.
"""

import mmap
import os
import sys
from typing import Any

from covey.model.errors import InputError
from covey.stored import stored_name


def writable_memmap_of(value: Any) -> Any:
    """Return the memmap whose file would change with this array, or None if there is none or this is no array."""
    numpy = sys.modules.get("numpy")
    if numpy is None or type(value) not in (numpy.ndarray, numpy.memmap) or not value.flags.writeable:
        return None
    while value is not None and not isinstance(getattr(value, "base", None), mmap.mmap):
        value = getattr(value, "base", None)
    return value if isinstance(value, numpy.memmap) and value.mode in ("r+", "w+") else None


def reduce_view(view: Any, memmap: Any, on_one_host: bool) -> tuple[Any, ...]:
    """Return how to pickle a view of this memmap. A file that has no name cannot be shared even on one host."""
    if not on_one_host or memmap.filename is None or not os.path.exists(memmap.filename):
        copy = view.view(sys.modules["numpy"].ndarray)
        copy.flags.writeable = False
        return read_only_array, (copy,)
    file = os.uname().nodename, os.fspath(memmap.filename), memmap.offset, memmap.nbytes
    start = view.ctypes.data - memmap.ctypes.data
    return open_memmap_view, (*file, type(view), view.shape, view.dtype, start, view.strides)


@stored_name
def read_only_array(array: Any) -> Any:
    array.flags.writeable = False
    return array


@stored_name
def open_memmap_view(
    host: str,
    path: str,
    offset: int,
    size: int,
    kind: Any,
    shape: tuple[int, ...],
    dtype: Any,
    start: int,
    strides: tuple[int, ...],
) -> Any:
    """Map `size` bytes of a file from `offset`, and return the array whose first element is at `start` in those."""
    import numpy

    if host != os.uname().nodename:
        raise InputError(
            f"{path} is a writable memmap on {host}, and cannot be shared with {os.uname().nodename}; "
            'open it with mode="r", and return what the calls compute'
        )
    memmap = numpy.memmap(path, numpy.uint8, "r+", offset, size)
    view = numpy.ndarray.__new__(kind, shape, dtype, memmap, start, strides)
    view.__array_finalize__(memmap)  # A memmap takes its file's name and mode from here.
    return view
