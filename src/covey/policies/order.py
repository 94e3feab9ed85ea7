"""This module holds the order policies, which decide which of the waiting tasks starts first."""

from covey.policies.views import Node, Task
from covey.stored import stored_name

_UNKNOWN_SECONDS = 1e9
"""A kind of task that has never been timed counts as this long. So it starts early, and is soon timed."""


@stored_name
class Order:
    """The base class of order policies. A subclass defines `priority`.

    Every process that has a queue of tasks has its own instance, so processes share no state. A plain function of
    `task` and `node` can take the place of a subclass.

    With `backfill`, which is the default, a task may pass one that waits for resources, provided that this cannot
    delay it. `history` is the directory of an earlier run, from which durations are learned before this run has any.
    """

    backfill: bool = True
    history: str | None = None

    def __init__(self, *, backfill: bool | None = None, history: object = None) -> None:
        if backfill is not None:
            self.backfill = backfill
        if history is not None:
            self.history = str(history)

    def priority(self, task: Task, node: Node) -> float:
        """Return a number for a waiting task. The highest starts first, and among equals the one with the lowest id.

        A task's own `priority` option takes precedence. covey asks again if durations change, or if something changes
        that this method has read from `node`. It runs in the scheduler's loop, so it must not block.
        """
        return 0.0


@stored_name
class Fifo(Order):
    """Starts tasks in the order in which they were submitted. This is the default."""


@stored_name
class Shortest(Order):
    """Starts the task with the shortest duration first. A task whose duration is unknown goes before all others."""

    def priority(self, task: Task, node: Node) -> float:
        return -(task.duration or 0.0)


@stored_name
class Longest(Order):
    """Starts the task with the longest duration first. A task whose duration is unknown goes before all others."""

    def priority(self, task: Task, node: Node) -> float:
        return _duration(task)


@stored_name
class Largest(Order):
    """Starts the task with the greatest duration times width first.

    The width is the task's number of whole nodes, or else its greatest share of a node's cores, GPUs or memory.
    """

    def priority(self, task: Task, node: Node) -> float:
        return _duration(task) * _width(task, node)


@stored_name
class Learned(Largest):
    """Orders tasks as `Largest` does. Unless it is given a `history`, it learns from the newest run under `.covey`."""


@stored_name
class CriticalPath(Order):
    """Starts the task that heads the longest chain of work first."""

    def priority(self, task: Task, node: Node) -> float:
        return (task.duration or 0.0) + task.tail


def _duration(task: Task) -> float:
    return _UNKNOWN_SECONDS if task.duration is None else task.duration


def _width(task: Task, node: Node) -> float:
    """Return how many nodes' worth a task takes. In a manager, `node` stands for several, and has their sums."""
    if task.nodes:
        return task.nodes
    core_share = task.cores / (node.cores or 1)
    gpu_share = task.gpus / (node.gpus or 1)
    memory = node.memory
    memory_share = task.memory / memory if memory else 0.0
    return max(core_share, gpu_share, memory_share) * (node.nodes or 1)
