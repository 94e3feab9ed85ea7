"""Whole shares of a number of tasks."""


def apportion(count: int, weights: list[int], capped: bool) -> list[int]:
    """Shares in proportion to the weights, rounded in favour of the first. If `capped`, none exceeds its weight."""
    total = sum(weights)
    if capped and count >= total:
        return weights
    shares = []
    for weight in weights:
        shares.append(-(-count * weight // total) if weight else 0)
        count, total = count - shares[-1], total - weight
    return shares
