"""What policies see. Each view is read-only, and looks at the scheduler's own records."""

from collections.abc import Callable, Sequence
from typing import Protocol

from covey.model.commands import name_of
from covey.model.nodes import Amounts
from covey.model.task_spec import GPU, Block, Command, Needs
from covey.stored import stored_name

Size = tuple[int, Amounts]
"""A number of nodes, and what they have in all."""


@stored_name
class Task:
    """A task, which may stand for `count` that are alike and have consecutive ids."""

    __slots__ = ("_block", "_singled_out")

    def __init__(self, block: Block) -> None:
        self._block = block
        self._singled_out = False  # something has been read in which the others differ

    @property
    def id(self) -> int:
        self._singled_out = True
        copy_of = self._block.template.origin
        return copy_of.id if copy_of else self._block.first

    @property
    def name(self) -> str:
        """As `covey tasks` shows it."""
        self._singled_out |= isinstance(self._block.template.work, Command)
        return self._name

    @property
    def count(self) -> int:
        return self._block.count

    @property
    def attempt(self) -> int:
        return self._block.attempt

    @property
    def tags(self) -> tuple[str, ...]:
        return self._block.template.tags

    @property
    def cores(self) -> int:
        """Of all its ranks together, as are `gpus` and `memory`."""
        return self._needs.cores * (self._needs.ranks or 1)

    @property
    def gpus(self) -> float:
        return self._needs.gpus * (self._needs.ranks or 1) / GPU

    @property
    def memory(self) -> int:
        return self._needs.memory * (self._needs.ranks or 1)

    @property
    def nodes(self) -> int:
        """Whole nodes, or 0 if it shares one."""
        return self._needs.nodes

    @property
    def duration(self) -> float | None:
        """Seconds: its `estimate`, or else what has been learned of its kind, or else None."""
        return self._block.template.expected

    @property
    def tail(self) -> float:
        """Seconds that the longest chain of tasks which wait for it will take."""
        forecast = self._block.template.forecast
        return forecast.tail if forecast else 0.0

    @property
    def _name(self) -> str:
        try:
            return name_of(self._block, 0)
        except IndexError:  # A restarted manager is not told the arguments of the tasks that are below it.
            return self._block.template.name or ""

    @property
    def _needs(self) -> Needs:
        return self._block.template.needs

    def __repr__(self) -> str:
        return f"<Task {self._block.first} {self._name}, count={self.count}>"


@stored_name
class Node:
    """A launcher's node, or all the `nodes` below a manager taken together."""

    __slots__ = ("_free", "_name", "_size")

    def __init__(self, name: str, size: Callable[[], Size], free: Callable[[], Amounts]) -> None:
        self._name, self._size, self._free = name, size, free

    @property
    def name(self) -> str:
        return self._name

    @property
    def nodes(self) -> int:
        return self._size()[0]

    @property
    def cores(self) -> int:
        return self._size()[1][0]

    @property
    def gpus(self) -> int:
        return self._size()[1][1] // GPU

    @property
    def memory(self) -> int:
        return self._size()[1][2]

    @property
    def free_cores(self) -> int:
        return self._free()[0]

    @property
    def free_gpus(self) -> float:
        return self._free()[1] / GPU

    @property
    def free_memory(self) -> int:
        return self._free()[2]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._name}>"


class Account(Protocol):
    """What a manager knows of a child's work."""

    def size(self) -> Size: ...
    def free(self) -> Amounts: ...
    def slots(self, needs: Needs) -> int: ...
    def idle(self, needs: Needs) -> int: ...
    def room(self, block: Block) -> int: ...
    def load(self, needs: Needs) -> float: ...
    def held(self) -> int: ...


@stored_name
class Child(Node):
    """A launcher, or a manager with the nodes that are up below it."""

    __slots__ = ("_account", "_depth")

    def __init__(self, name: str, depth: int, account: Account) -> None:
        super().__init__(name, account.size, account.free)
        self._depth, self._account = depth, account

    @property
    def depth(self) -> int:
        """Levels of managers, from this one down. 0 for a launcher."""
        return self._depth

    @property
    def held(self) -> int:
        """Tasks of any shape that it has been given, and has not reported as ended."""
        return self._account.held()

    def slots(self, task: Task) -> int:
        """How many such tasks it could run at once. 0 if they do not fit, or if it cannot be reached."""
        return self._account.slots(task._needs)

    def idle(self, task: Task) -> int:
        """How many more it could start now."""
        return self._account.idle(task._needs)

    def room(self, task: Task) -> int:
        """How many more it will take. All of them under push; under pull, a small stock."""
        return self._account.room(task._block)

    def load(self, task: Task) -> float:
        """What it holds over what it has, in the busiest resource that this task uses. 1 is full."""
        return self._account.load(task._needs)


Children = Sequence[Child]
