"""This module decides which tasks may pass the first one in a node's queue, while that waits for resources.

Another task may pass if it will be over before the first could possibly start, or if it uses only what the first will
not need, in whatever order the running tasks end.
"""

from collections.abc import Iterable

from covey.core.events import ResourceLease
from covey.core.launcher.allocator import NodeAllocator, amounts_of
from covey.model.nodes import Amounts, add_amounts
from covey.model.task_spec import Needs

_GPUS = 1  # This is their position in Amounts.


class BackfillReservation:
    """Protects the first task that does not fit, for one turn."""

    def __init__(
        self, allocator: NodeAllocator, needs: Needs, running: Iterable[tuple[float, ResourceLease]], now: float
    ) -> None:
        """`running` gives each lease with the time when it is expected back. Unknown counts as now."""
        self._capacity = allocator.capacity
        returns = sorted((time, amounts_of(lease)) for time, lease in running)
        self._unneeded = _never_needed(allocator, needs, [amounts for _, amounts in returns])
        self._seconds_left = _earliest_start(allocator, needs, returns, now) - now

    def take_unneeded(self, needs: Needs) -> bool:
        """Give a task what the first will not need, and tell whether enough of that was left."""
        left = [unneeded - need for unneeded, need in zip(self._unneeded, self._capacity.demand(needs), strict=True)]
        if min(left) < 0:
            return False
        self._unneeded = left
        return True

    def outlasts(self, seconds: float | None) -> bool:
        """Tell whether the first task will still be waiting after so long."""
        return seconds is not None and seconds <= self._seconds_left


def _never_needed(allocator: NodeAllocator, needs: Needs, leased: list[Amounts]) -> list[int]:
    """Return how much of each resource can be given away without delaying a task that has to wait."""
    demand = allocator.capacity.demand(needs)
    shortages = allocator.shortages(needs)
    # Some task that has the scarce resource must end first, and gives back all else that it has.
    scarce = shortages.index(True)
    must_end = [amounts for amounts in leased if amounts[scarce]]
    unneeded = []
    for resource, free in enumerate(allocator.free):
        surely_back = min((amounts[resource] for amounts in must_end), default=0)
        unneeded.append(0 if shortages[resource] else free + surely_back - demand[resource])
    if demand[_GPUS]:  # Thousandths that add up need not lie on the right devices.
        unneeded[_GPUS] = 0
    return unneeded


def _earliest_start(allocator: NodeAllocator, needs: Needs, returns: list[tuple[float, Amounts]], now: float) -> float:
    """Return when a task could start, if the leases come back as expected."""
    demand = allocator.capacity.demand(needs)
    free = allocator.free
    start = now
    for time, amounts in returns:
        if all(have >= need for have, need in zip(free, demand, strict=True)):
            break
        free = add_amounts((free, amounts))
        start = time
    return start
