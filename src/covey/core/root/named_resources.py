"""The tasks that are THROTTLED, because they wait for a resource that is counted over the whole run, such as a licence.

A task holds its resources for as long as it is READY or RUNNING. An array's limit, as in `1-100%4`, is a resource too.
"""

from collections import Counter

from msgspec.structs import replace

from covey.core.task_queue import TaskQueue
from covey.model.errors import unknown
from covey.model.task_spec import Block, Needs


def throttle_size(name: str) -> int | None:
    """Return how many tasks of an array may run at once, if this resource is an array's limit."""
    size = name[1:].partition("@")[0]
    return int(size) if name.startswith("%") and size.isdecimal() else None


def with_own_throttle(needs: Needs, first: int) -> Needs:
    """Give the array that begins at `first` a limit of its own, by renaming its resource `%4` to `%4@FIRST`."""
    resources = tuple((f"{name}@{first}" if throttle_size(name) else name, amount) for name, amount in needs.resources)
    return replace(needs, resources=resources)


class NamedResources:
    """Counts the use of each named resource, and holds back the tasks for which too little is left."""

    def __init__(self, totals: dict[str, int], queue: TaskQueue) -> None:
        self._totals = totals
        self._used: Counter[str] = Counter()
        self._queue = queue

    def __len__(self) -> int:
        return len(self._queue)

    def why_unfit(self, needs: Needs) -> str | None:
        """Return the reason why such a task could not run even with all resources free, if there is one."""
        for name, amount in needs.resources:
            if not self._total(name):
                return f"needs an {unknown('resource', name, self._totals)}"
            if amount > self._total(name):
                return f"needs {name}={amount}, and the run has {self._total(name)}"
        return None

    def add(self, block: Block) -> None:
        self._queue.push(block)

    def remove(self, first: int, end: int) -> list[Block]:
        """Remove and return those of these tasks that wait here."""
        return self._queue.remove(first, end)

    def acquire(self, needs: Needs, count: int) -> None:
        """Count the resources of so many tasks as used."""
        for name, amount in needs.resources:
            self._used[name] += amount * count

    def release(self, needs: Needs, count: int) -> None:
        """Count the resources of so many tasks as free again."""
        for name, amount in needs.resources:
            self._used[name] -= amount * count

    def take_served(self) -> list[Block]:
        """Remove and return the waiting tasks whose resources are free, and acquire those for them."""
        served = []
        while needs := self._next_to_serve():
            room = min(self._free(name) // amount for name, amount in needs.resources)
            block = self._queue.pop(needs, room)
            self.acquire(needs, block.count)
            served.append(block)
        return served

    def _next_to_serve(self) -> Needs | None:
        """Return the first shape that can be served. One that cannot keeps later ones off what it lacks."""
        reserved: set[str] = set()
        for needs in self._queue.shapes():
            lacking = {name for name, amount in needs.resources if amount > self._free(name)}
            if not lacking and not any(name in reserved for name, _ in needs.resources):
                return needs
            reserved |= lacking
        return None

    def _total(self, name: str) -> int:
        return throttle_size(name) or self._totals.get(name, 0)

    def _free(self, name: str) -> int:
        return self._total(name) - self._used[name]
