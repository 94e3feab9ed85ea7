"""Count the primes below a limit with a parallel sieve of Eratosthenes.

Rank 0 finds the primes up to the square root, and puts them in the dataspace. Every process then sieves its own
stretch of numbers, a segment at a time, and the counts are added up along a binary tree.
"""

import argparse
from itertools import compress
from math import isqrt

import covey

SEGMENT = 1 << 19


def survivors(low, high, primes):
    """A flag for each number from `low` up to `high`: whether it is prime."""
    flags = bytearray([1]) * (high - low)
    for prime in primes:
        first = max(prime * prime, -(-low // prime) * prime) - low
        flags[first::prime] = bytes(len(range(first, high - low, prime)))
    return flags


def primes_below(limit):
    if limit <= 2:
        return []
    return list(compress(range(2, limit), survivors(2, limit, primes_below(isqrt(limit - 1) + 1))))


def sieve(space, limit):
    start, end = (max(2, limit * rank // space.size) for rank in (space.rank, space.rank + 1))
    if space.restored:
        primes, start, count = space.restored
    else:
        if space.rank == 0:
            space.put("primes", primes_below(isqrt(limit) + 1))
        primes, count = space.read("primes"), 0

    for low in range(start, end, SEGMENT):
        high = min(end, low + SEGMENT)
        count += survivors(low, high, primes).count(1)
        space.checkpoint((primes, high, count))

    for child in (2 * space.rank + 1, 2 * space.rank + 2):
        if child < space.size:
            count += space.get(("count", child))
    space.put(("count", space.rank), count)
    return count


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--limit", type=int, default=10**8)
    parser.add_argument("--size", type=int, default=32)
    parser.add_argument("--replicas", type=int, default=1)
    parser.add_argument("--pilot", action="append", default=[])
    args = parser.parse_args()
    with covey.Ensemble(pilots=args.pilot) as ens:
        counts = ens.options(replicas=args.replicas).group(sieve, args.size, args.limit).result()
    print(f"{counts[0]:,} primes below {args.limit:,}")
