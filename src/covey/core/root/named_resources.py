"""Resources that are counted over the whole run, such as licences. A task holds them while it is handed down."""

from collections import Counter

from covey.core.task_queue import TaskQueue
from covey.model.errors import unknown
from covey.model.task_spec import Block, Needs


def throttle_size(name: str) -> int | None:
    """An array's `%4` is a resource of its own, named `%4@` and the submission's first id."""
    size = name[1:].partition("@")[0]
    return int(size) if name.startswith("%") and size.isdecimal() else None


class NamedResources:
    def __init__(self, totals: dict[str, int], queue: TaskQueue) -> None:
        self._totals = totals
        self._used: Counter[str] = Counter()
        self.queue = queue

    def why_unfit(self, needs: Needs) -> str | None:
        for name, amount in needs.resources:
            if not self._total(name):
                return f"needs an {unknown('resource', name, self._totals)}"
            if amount > self._total(name):
                return f"needs {name}={amount}, and the run has {self._total(name)}"
        return None

    def take(self, needs: Needs, count: int) -> None:
        """With a negative count, give back."""
        for name, amount in needs.resources:
            self._used[name] += amount * count

    def release(self) -> list[Block]:
        """The waiting tasks that can be served now. One that cannot keeps later ones off what it waits for."""
        blocks: list[Block] = []
        while needs := self._next():
            blocks.append(self.queue.pop(needs, min(self._left(name) // n for name, n in needs.resources)))
            self.take(needs, blocks[-1].count)
        return blocks

    def _next(self) -> Needs | None:
        reserved: set[str] = set()
        for needs in self.queue.shapes():
            short = {name for name, amount in needs.resources if amount > self._left(name)}
            if not short and not any(name in reserved for name, _ in needs.resources):
                return needs
            reserved |= short
        return None

    def _total(self, name: str) -> int:
        return throttle_size(name) or self._totals.get(name, 0)

    def _left(self, name: str) -> int:
        return self._total(name) - self._used[name]
