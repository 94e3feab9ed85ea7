"""This module divides a number of tasks into whole shares."""


def apportion(count: int, weights: list[int], capped: bool) -> list[int]:
    """Return shares in proportion to the weights, rounded in favour of the first. `capped` ones are at most those."""
    total = sum(weights)
    if capped and count >= total:
        return weights
    shares = []
    for weight in weights:
        share = (count * weight + total - 1) // total if weight else 0
        shares.append(share)
        count -= share
        total -= weight
    return shares
