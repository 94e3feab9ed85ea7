"""Which of the waiting tasks goes first."""

from covey.policies.views import Node, Task
from covey.stored import stored_name

_UNKNOWN = 1e9
"""Seconds for a task of a kind that has never been timed. It goes early, so that its kind is soon known."""


@stored_name
class Order:
    """Override `priority`. Every process that holds a queue has a copy of its own.

    With `backfill`, a task may pass one that has to wait for resources, if that cannot delay it. `history` is the
    directory of an earlier run, from which durations are learned before this one has any.
    """

    backfill: bool = True
    history: str | None = None

    def __init__(self, *, backfill: bool | None = None, history: object = None) -> None:
        if backfill is not None:
            self.backfill = backfill
        if history is not None:
            self.history = str(history)

    def priority(self, task: Task, node: Node) -> float:
        """Higher goes first, and of equals the lower id. A task's own `priority` option comes before this."""
        return 0.0


@stored_name
class Fifo(Order):
    """In the order of submission."""


@stored_name
class Shortest(Order):
    def priority(self, task: Task, node: Node) -> float:
        return -(task.duration or 0.0)


@stored_name
class Longest(Order):
    def priority(self, task: Task, node: Node) -> float:
        return _duration(task)


@stored_name
class Largest(Order):
    """By duration times width. The width is the task's greatest share of a node's cores, GPUs or memory."""

    def priority(self, task: Task, node: Node) -> float:
        shares = (task.cores / (node.cores or 1), task.gpus / (node.gpus or 1), task.memory / (node.memory or 1e18))
        return _duration(task) * (task.nodes or max(shares) * (node.nodes or 1))


@stored_name
class Learned(Largest):
    """As Largest, and with no `history` it learns from the newest run under `.covey`."""


@stored_name
class CriticalPath(Order):
    """The task that heads the longest chain of work goes first."""

    def priority(self, task: Task, node: Node) -> float:
        return (task.duration or 0.0) + task.tail


def _duration(task: Task) -> float:
    return _UNKNOWN if task.duration is None else task.duration
