"""Slurm's array syntax: `1-1000`, `0-15:4`, `1,3,5-9`, and `%4` after any of them.

To Slurm the indices are a set: one that is named twice runs once, and the order they are named in is lost.
"""

import math
import re

from covey.model import limits
from covey.model.errors import InputError

_RANGE = re.compile(r"\s*([0-9]{1,18})(?:\s*-\s*([0-9]{1,18})(?:\s*:\s*([0-9]{1,18}))?)?\s*")
_MOST_CUTS = 200_000


def parse_array(spec: str) -> tuple[list[range], int]:
    """Ranges that share no index, and how many tasks may run at once (0: any number, as in Slurm)."""
    indices, percent, throttle = spec.strip().removeprefix("[").removesuffix("]").partition("%")
    if percent and not re.fullmatch(r"\s*[0-9]{1,9}\s*", throttle):
        raise InputError(f'"%{throttle}" is not a number of tasks to run at once; write it last, as in 1-100%4')
    ranges = _disjoint([parse_range(part) for part in indices.removesuffix("]").split(",")])
    if sum(map(len, ranges)) > limits.ARRAY_TASKS:
        raise InputError(f"more than {limits.ARRAY_TASKS:,} tasks; split the array")
    return ranges, int(throttle or 0)


def parse_range(text: str) -> range:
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
    result: list[range] = []
    reaching: list[range] = []
    cuts = 0
    for new in sorted(ranges, key=lambda each: (each.start, each.step, -each.stop)):
        reaching = [old for old in reaching if old.stop > new.start]
        pieces = [new]
        for old in reaching:
            whole, pieces = pieces, []
            for piece in whole:
                pieces += (rest := _without(piece, old))
                cuts += 1 + len(rest)
                if cuts > _MOST_CUTS:
                    raise InputError("the ranges overlap in too many places; name each index once")
        if pieces:
            reaching.append(new)
            result += pieces
    return sorted(result, key=lambda each: each.start)


def _without(kept: range, other: range) -> list[range]:
    """The indices of `kept` that are not in `other`, without visiting them."""
    divisor = math.gcd(kept.step, other.step)
    gap, odd = divmod(other.start - kept.start, divisor)
    if odd:
        return [kept]
    # Positions in `kept`: every `period`th one, from `phase`, lies on the other range's grid.
    period = other.step // divisor
    phase = gap * pow(kept.step // divisor, -1, period) % period
    low = len(range(kept.start, other.start, kept.step))
    high = min(len(kept), len(range(kept.start, other.stop, kept.step)))
    shared = range(low + (phase - low) % period, high, period)
    if not shared:
        return [kept]
    if period < len(shared):
        between = [kept[shared[0] + skip : shared[-1] : period] for skip in range(1, period)]
    else:
        between = [kept[position + 1 : position + period] for position in shared[:-1]]
    return [piece for piece in (kept[: shared[0]], *between, kept[shared[-1] + 1 :]) if piece]
