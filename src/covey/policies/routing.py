"""This module holds the routing policies, which split nodes among a manager's children and give tasks to those."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

from covey.model.apportion import apportion
from covey.model.errors import InputError
from covey.model.nodes import split_evenly
from covey.model.units import parse_number
from covey.policies.views import Child, Children, Node, Task
from covey.stored import stored_name

Shares = Child | Mapping[Child, int]
"""What `route` returns: the one child that gets all the tasks, or how many each child gets."""


@stored_name
class Routing:
    """The base class of routing policies. A subclass must define `route`, and may define the other methods.

    The root and each manager have their own instance, which may keep state. It runs in the scheduler's loop, so it must
    not block.

    If `push` is true, a child takes at once all that it is given. If it is false, the child takes only a few tasks in
    advance. None pushes to managers, but not to launchers. With `take_back`, tasks that wait in one child while another
    is idle are routed again.
    """

    push: bool | None = None
    take_back: bool = False

    def __init__(self, *, push: bool | None = None) -> None:
        if push is not None:
            self.push = push

    def route(self, task: Task, children: Children) -> Shares:
        """Return the child that gets all `task.count` tasks, or a dict that says how many each child gets.

        Tasks that are left over, or that exceed a child's `room`, are offered again.
        """
        raise NotImplementedError(f"{type(self).__name__} has no method route(task, children)")

    def ended(self, task: Task, child: Child, succeeded: bool) -> None:
        """Take note that `task.count` tasks have left this child. It is not called for tasks that are taken back."""

    def split(self, nodes: Sequence[Node], depth: int) -> Sequence[Sequence[Node]]:
        """Return the nodes of each child of a manager that has `depth` levels of managers, itself included.

        It is called when the tree is planned, and must return each node exactly once.
        """
        return [nodes[share] for share in split_evenly(len(nodes), depth)]

    def below(self) -> "Routing":
        """Return the policy for the next level down, if the run names none for it. By default it is this one."""
        return self


@stored_name
class Adaptive(Routing):
    """Gives tasks to the children that have idle resources, and favours the least loaded. This is the default.

    If no child has any, the tasks are shared among the children in proportion to their size.
    """

    take_back = True

    def route(self, task: Task, children: Children) -> Shares:
        candidates = sorted((child for child in children if child.room(task)), key=lambda child: child.load(task))
        startable = [min(child.idle(task), child.room(task)) for child in candidates]
        if any(startable):
            return dict(zip(candidates, apportion(task.count, startable, capped=True), strict=True))
        return _share_by_size(task, candidates)


@stored_name
class BinPacking(Routing):
    """Gives a task to the fullest child that can start it, which keeps whole nodes free for wide tasks.

    If no child can start it, the tasks are shared among the children in proportion to their size.
    """

    take_back = True

    def route(self, task: Task, children: Children) -> Shares:
        candidates = [child for child in children if child.room(task)]
        can_start = [child for child in candidates if child.idle(task)]
        if can_start:
            fullest = min(can_start, key=lambda child: (child.idle(task), -child.load(task)))
            return {fullest: min(task.count, fullest.idle(task))}
        return _share_by_size(task, sorted(candidates, key=lambda child: child.load(task)))


@stored_name
class Uniform(Routing):
    """Gives tasks to each child in turn, whatever its load."""

    push = True
    _turn = 0

    def route(self, task: Task, children: Children) -> Shares:
        shares, self._turn = _share_round_robin(task, children, self._turn)
        return shares


@stored_name
class Static(Routing):
    """Gives each tag its own children. `Static({"train": 3, "score": 1})` gives `train` three quarters of the nodes.

    Without `shares`, each new tag gets the next child in turn. A task may go to any child if it has none of the tags,
    or if none of its tag's children can hold it. Below this level, routing is adaptive.
    """

    push = True

    def __init__(self, shares: Mapping[str, float] | None = None, *, push: bool | None = None) -> None:
        super().__init__(push=push)
        # A run stores its policies by pickling them, so these attributes must keep their names.
        self._shares = {tag: parse_number(share) for tag, share in (shares or {}).items()}
        if any(share <= 0 for share in self._shares.values()):
            raise InputError(f"expected a positive share for each tag, got {shares}")
        self._seen: dict[str, int] = {}  # Without shares, this numbers the tags in the order of their appearance.
        self._turns: dict[str | None, int] = {}  # This says, for each tag, which of its children is next.

    def split(self, nodes: Sequence[Node], depth: int) -> Sequence[Sequence[Node]]:
        if not self._can_divide(len(nodes)):
            return super().split(nodes, depth)
        return [nodes[first:end] for first, end in self._divide(len(nodes))]

    def route(self, task: Task, children: Children) -> Shares:
        tag = self._tag_of(task)
        candidates = children if tag is None else self._children_of(tag, children)
        if not any(child.slots(task) for child in candidates):
            candidates = children
        shares, self._turns[tag] = _share_round_robin(task, candidates, self._turns.get(tag, 0))
        return shares

    def below(self) -> Routing:
        return Adaptive()

    def _tag_of(self, task: Task) -> str | None:
        """Return the first of a task's tags that has a share, or its very first if the policy has no shares."""
        for tag in task.tags:
            if not self._shares or tag in self._shares:
                return tag
        return None

    def _children_of(self, tag: str, children: Children) -> Children:
        index = list(self._shares).index(tag) if self._shares else self._seen.setdefault(tag, len(self._seen))
        if not self._can_divide(len(children)):
            return [children[index % len(children)]]
        first, end = self._divide(len(children))[index]
        return children[first:end]

    def _can_divide(self, count: int) -> bool:
        """Return whether there are shares, and `count` nodes or children are enough for each tag to have one."""
        return 0 < len(self._shares) <= count

    def _divide(self, count: int) -> list[tuple[int, int]]:
        """Return each tag's range of `count` nodes or children, in proportion to its share but never empty."""
        total = sum(self._shares.values())
        later_tags = len(self._shares)
        cuts = [0]
        for shares_so_far in accumulate(self._shares.values()):
            later_tags -= 1
            proportional = round(count * shares_so_far / total)
            lowest = cuts[-1] + 1
            highest = count - later_tags
            cuts.append(min(max(proportional, lowest), highest))
        return list(pairwise(cuts))


def _share_by_size(task: Task, children: Children) -> Shares:
    """Return shares in proportion to how many such tasks each child can run at once."""
    sizes = [child.slots(task) for child in children]
    return dict(zip(children, apportion(task.count, sizes, capped=False), strict=True))


def _share_round_robin(task: Task, children: Children, turn: int) -> tuple[Shares, int]:
    """Return equal shares for the children that have room, and the index of the child whose turn is next.

    What does not divide evenly goes one task each to the child at index `turn` and to those after it.
    """
    rotated = [(turn + step) % len(children) for step in range(len(children))]
    indices = [index for index in rotated if children[index].room(task)]
    if not indices:
        return {}, turn
    each, remainder = divmod(task.count, len(indices))
    shares = {children[index]: each + 1 for index in indices[:remainder]}
    if each:
        shares.update({children[index]: each for index in indices[remainder:]})
    last_served = indices[remainder - 1] if remainder else indices[-1]
    return shares, last_served + 1
