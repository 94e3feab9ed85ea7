"""The parser of Slurm's array syntax: `1-1000`, `0-15:4`, `1,3,5-9`, and `%4` after any of them.

To Slurm the indices are a set: one that is named twice runs once, and the order they are named in is lost.
"""

import math
import re

from covey.model import limits
from covey.model.errors import InputError

_RANGE = re.compile(r"\s*([0-9]{1,18})(?:\s*-\s*([0-9]{1,18})(?:\s*:\s*([0-9]{1,18}))?)?\s*")
_MOST_CUTS = 200_000  # This bounds the work of separating ranges that overlap.


def parse_array(spec: str) -> tuple[list[range], int]:
    """Return ranges that share no index, and how many tasks may run at once. As in Slurm, 0 means any number."""
    unbracketed = spec.strip().removeprefix("[").removesuffix("]")
    indices, percent, throttle = unbracketed.partition("%")
    if percent and not re.fullmatch(r"\s*[0-9]{1,9}\s*", throttle):
        raise InputError(f'"%{throttle}" is not a number of tasks to run at once; write it last, as in 1-100%4')
    ranges = _disjoint([parse_range(part) for part in indices.removesuffix("]").split(",")])
    if sum(map(len, ranges)) > limits.ARRAY_TASKS:
        raise InputError(f"more than {limits.ARRAY_TASKS:,} tasks; split the array")
    return ranges, int(throttle or 0)


def parse_range(text: str) -> range:
    """Return the indices in `7`, `1-100` or `0-15:4`."""
    match = _RANGE.fullmatch(text)
    if not match:
        raise InputError(f'"{text}" is not an index or a range; write whole numbers, as in 7, 1-100 or 0-15:4')
    first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
    if last < first:
        raise InputError(f'"{text}" runs backwards; write {last}-{first}')
    if not step:
        raise InputError(f'"{text}" has a step of 0; use 1 or more')
    return range(first, last + 1, step)


def _disjoint(ranges: list[range]) -> list[range]:
    """Return the same indices as ranges that do not overlap, in the order of their starts."""
    disjoint: list[range] = []
    unfinished: list[range] = []  # The earlier ranges that reach past the start of the new one.
    cuts = 0
    for new in sorted(ranges, key=lambda each: (each.start, each.step, -each.stop)):
        unfinished = [old for old in unfinished if old.stop > new.start]
        pieces = [new]
        for old in unfinished:
            remaining = []
            for piece in pieces:
                rest = _without(piece, old)
                remaining += rest
                cuts += 1 + len(rest)
                if cuts > _MOST_CUTS:
                    raise InputError("the ranges overlap in too many places; name each index once")
            pieces = remaining
        if pieces:
            unfinished.append(new)
            disjoint += pieces
    return sorted(disjoint, key=lambda each: each.start)


def _without(kept: range, other: range) -> list[range]:
    """Return the indices of `kept` that are not in `other`, without visiting them."""
    shared = _shared_positions(kept, other)
    if not shared:
        return [kept]
    period = shared.step
    # What lies between the shared positions can be cut in two ways. Take the one that gives fewer ranges.
    if period < len(shared):
        between = [kept[shared[0] + skip : shared[-1] : period] for skip in range(1, period)]
    else:
        between = [kept[position + 1 : position + period] for position in shared[:-1]]
    before, after = kept[: shared[0]], kept[shared[-1] + 1 :]
    return [piece for piece in (before, *between, after) if piece]


def _shared_positions(kept: range, other: range) -> range:
    """Return the positions in `kept` of the indices that `other` has too."""
    divisor = math.gcd(kept.step, other.step)
    gap, remainder = divmod(other.start - kept.start, divisor)
    if remainder:
        return range(0)
    # Every `period`th position, from `phase` on, would be in the other range if that had no ends.
    period = other.step // divisor
    phase = gap * pow(kept.step // divisor, -1, period) % period
    low = len(range(kept.start, other.start, kept.step))
    high = min(len(kept), len(range(kept.start, other.stop, kept.step)))
    return range(low + (phase - low) % period, high, period)
