"""Reads, maps and writes extents, and lays a pickle and its buffers out in one.

The extent of a `LargeValue` is a bundle of parts, the first of which is the pickle. It begins with the number of parts
and then their lengths, each as 8 bytes, little-endian. Every part begins at a multiple of 64 bytes.
"""

import mmap
import os
import struct
from collections.abc import Callable, Iterable, Sequence
from functools import cache

from covey.data.pickle_parts import Bytes

ALIGNMENT = 64
"""Extents and their parts begin at multiples of this, which suits the widest vector instructions."""

MAPPED_BYTES = 256 << 10
"""A smaller extent is cheaper to read than to map."""

_NUMBER = struct.Struct("<Q")
_HUGE_PAGE_BYTES = 2 << 20
_MAP_FIXED = 0x10


def padded(length: int) -> int:
    """Return a length rounded up to the alignment."""
    return length + -length % ALIGNMENT


def bundle(pickle: Sequence[Bytes], buffers: Sequence[Bytes]) -> list[Bytes]:
    """Return the chunks of a bundle, in order, for a pickle that is in pieces. Nothing large is copied."""
    lengths = [sum(map(len, pickle)), *map(len, buffers)]
    head = struct.pack(f"<{len(lengths) + 1}Q", len(lengths), *lengths)
    chunks: list[Bytes] = [head.ljust(padded(len(head)), b"\0"), *pickle]
    for length_before, buffer in zip(lengths, buffers, strict=False):
        chunks += bytes(-length_before % ALIGNMENT), buffer
    return chunks


def head_length(start: Bytes) -> int:
    """Return where the pickle begins in a bundle that starts with these bytes."""
    count: int = _NUMBER.unpack_from(start)[0]
    return padded(_NUMBER.size * (count + 1))


def unbundle(extent: memoryview) -> list[memoryview]:
    """Return views of a bundle's parts. If only the bundle's beginning is given, they are cut short."""
    (count,) = _NUMBER.unpack_from(extent)
    offset = head_length(extent)
    parts = []
    for length in struct.unpack_from(f"<{count}Q", extent, _NUMBER.size):
        parts.append(extent[offset : offset + length])
        offset += padded(length)
    return parts


def digest_of(chunks: Iterable[Bytes]) -> bytes:
    """Return the XXH3-128 of these chunks, taken together."""
    from xxhash import xxh3_128

    state = xxh3_128()
    for chunk in chunks:
        state.update(chunk)
    return state.digest()


def new_memory(length: int) -> memoryview:
    """Return so many bytes of this process's own, to be filled."""
    if length < 2 * _HUGE_PAGE_BYTES:
        return memoryview(bytearray(length))
    region = mmap.mmap(-1, length, mmap.MAP_PRIVATE)
    if os.path.isdir("/sys/kernel/mm/transparent_hugepage"):
        region.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(region)


def read_copy(fd: int, offset: int, length: int) -> memoryview:
    """Return a part of a file, copied into this process's memory. Raise EOFError if the file ends before it does."""
    memory = new_memory(length)
    done = 0
    while done < length:
        count = os.preadv(fd, [memory[done:]], offset + done)
        if not count:
            raise EOFError
        done += count
    return memory


def map_private(fd: int, offset: int, length: int) -> memoryview:
    """Return a part of a file, mapped copy-on-write. Raise EOFError if the file ends before it does.

    Python's own mapping of a file keeps a descriptor, and one task may take thousands of values. So the file is mapped
    over an anonymous region, which has no descriptor and unmaps it when the last view has gone.
    """
    if os.fstat(fd).st_size < offset + length:
        raise EOFError
    if length < MAPPED_BYTES:
        return read_copy(fd, offset, length)
    skipped = offset % mmap.PAGESIZE
    try:
        region = mmap.mmap(-1, skipped + length, mmap.MAP_PRIVATE)
        _file_mapper()(region, fd, offset - skipped)
    except OSError:  # The process has as many mappings as Linux allows, or the file system allows none.
        return read_copy(fd, offset, length)
    return memoryview(region)[skipped:]


@cache
def _file_mapper() -> Callable[[mmap.mmap, int, int], None]:
    import ctypes

    call = ctypes.CDLL(None, use_errno=True).mmap
    call.restype = ctypes.c_void_p
    call.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]

    def map_over(region: mmap.mmap, fd: int, offset: int) -> None:
        address = ctypes.addressof(ctypes.c_char.from_buffer(region))
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        if call(address, len(region), protection, mmap.MAP_PRIVATE | _MAP_FIXED, fd, offset) != address:
            raise OSError(ctypes.get_errno(), "mmap has failed")

    return map_over
