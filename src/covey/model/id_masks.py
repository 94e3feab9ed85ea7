"""Sets of task ids as bit masks. Unlike spans, they stay small and quick in whatever order the tasks end.

A mask is an integer, whose lowest bit stands for some id `first`. Ids are divided into pages, and no mask leaves its
page, so each step on one takes about the same time however many ids it has.
"""

import re
from collections.abc import Iterator
from itertools import compress, count

import msgspec

from covey.model.task_spec import Span

PAGE_IDS = 4096

encode_values = msgspec.msgpack.Encoder().encode
decode_values = msgspec.msgpack.Decoder(list[bytes]).decode
"""These two convert the results of a mask's tasks, in the order of their ids, to and from the bytes that travel."""

_DIGITS_TO_FLAGS = bytes.maketrans(b"01", b"\0\1")


def mask_between(low: int, high: int) -> int:
    """Return the mask that has the bits from `low` up to, and without, `high`."""
    return (1 << high) - (1 << low)


def lowest_bit(mask: int) -> int:
    """Return the position of the lowest bit that is set. It is also defined for the complement of a mask."""
    return (mask & -mask).bit_length() - 1


def count_spans(mask: int) -> int:
    """Return how many spans `spans_in` would give."""
    return (mask & ~(mask << 1)).bit_count()


def spans_in(first: int, mask: int) -> list[Span]:
    """Return the ids of a mask as the fewest spans, in order."""
    if not mask:
        return []
    skipped = lowest_bit(mask)
    first += skipped
    return [(first + run.start(), first + run.end()) for run in re.finditer("1+", _digits(mask >> skipped))]


def ids_in(first: int, mask: int) -> Iterator[int]:
    """Return the ids of a mask that is not empty, in order, with no loop in Python."""
    skipped = lowest_bit(mask)
    return compress(count(first + skipped), _digits(mask >> skipped).encode().translate(_DIGITS_TO_FLAGS))


def pack_mask(mask: int) -> bytes:
    return mask.to_bytes((mask.bit_length() + 7) // 8, "little")


def unpack_mask(data: bytes) -> int:
    return int.from_bytes(data, "little")


def _digits(mask: int) -> str:
    """Return a mask's binary digits, the lowest first."""
    return bin(mask)[:1:-1]
