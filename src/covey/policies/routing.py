"""How nodes are split among a manager's children, and which child gets which tasks."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

from covey.model.apportion import apportion
from covey.model.errors import InputError
from covey.model.nodes import split_evenly
from covey.model.units import parse_number
from covey.policies.views import Child, Children, Node, Task
from covey.stored import stored_name

Shares = Child | Mapping[Child, int]


@stored_name
class Routing:
    """Override `route`. Every manager has a copy of its own, which may keep state.

    With `push`, a child takes all that it is given at once; without, only a small stock. None means push to
    managers and not to launchers. With `take_back`, what waits in one child while another is idle is routed again.
    """

    push: bool | None = None
    take_back: bool = False

    def __init__(self, *, push: bool | None = None) -> None:
        if push is not None:
            self.push = push

    def route(self, task: Task, children: Children) -> Shares:
        """A child for all `task.count` tasks, or how many each child gets. What is left over is offered again."""
        raise NotImplementedError(f"{type(self).__name__} has no method route(task, children)")

    def ended(self, task: Task, child: Child, succeeded: bool) -> None:
        """`task.count` tasks have left this child, other than by being taken back."""

    def split(self, nodes: Sequence[Node], depth: int) -> Sequence[Sequence[Node]]:
        """The nodes of each child of a manager that has `depth` levels of managers, itself included."""
        return [nodes[share] for share in split_evenly(len(nodes), depth)]

    def below(self) -> "Routing":
        """The policy of the next level down, if the run names none for it."""
        return self


@stored_name
class Adaptive(Routing):
    """Idle resources first, those of the least loaded child before the others'. The default."""

    take_back = True

    def route(self, task: Task, children: Children) -> Shares:
        able = sorted((child for child in children if child.room(task)), key=lambda child: child.load(task))
        idle = [min(child.idle(task), child.room(task)) for child in able]
        if any(idle):
            return dict(zip(able, apportion(task.count, idle, capped=True), strict=True))
        return _stock(task, able)


@stored_name
class BinPacking(Routing):
    """The fullest child that can start a task gets it, which keeps whole nodes free for wide tasks."""

    take_back = True

    def route(self, task: Task, children: Children) -> Shares:
        able = [child for child in children if child.room(task)]
        if startable := [child for child in able if child.idle(task)]:
            best = min(startable, key=lambda child: (child.idle(task), -child.load(task)))
            return {best: min(task.count, best.idle(task))}
        return _stock(task, sorted(able, key=lambda child: child.load(task)))


@stored_name
class Uniform(Routing):
    """Each child in turn, whatever its load."""

    push = True
    _turn = 0

    def route(self, task: Task, children: Children) -> Shares:
        shares, self._turn = _deal(task, children, self._turn)
        return shares


@stored_name
class Static(Routing):
    """Each tag has children of its own: `Static({"train": 3, "score": 1})` gives one three quarters of the nodes.

    With no shares, tags are dealt out to the children as they appear. A task with no such tag may go anywhere,
    as may one that none of its tag's children can hold. Below this level, routing is adaptive.
    """

    push = True

    def __init__(self, shares: Mapping[str, float] | None = None, *, push: bool | None = None) -> None:
        super().__init__(push=push)
        self._shares = {tag: parse_number(share) for tag, share in (shares or {}).items()}
        if any(share <= 0 for share in self._shares.values()):
            raise InputError(f"expected a positive share for each tag, got {shares}")
        self._seen: dict[str, int] = {}
        self._turns: dict[str | None, int] = {}

    def split(self, nodes: Sequence[Node], depth: int) -> Sequence[Sequence[Node]]:
        if not 0 < len(self._shares) <= len(nodes):
            return super().split(nodes, depth)
        return [nodes[first:end] for first, end in self._spans(len(nodes))]

    def route(self, task: Task, children: Children) -> Shares:
        tag = next((tag for tag in task.tags if tag in self._shares or not self._shares), None)
        own = children if tag is None else self._children_of(tag, children)
        if not any(child.slots(task) for child in own):
            own = children
        shares, self._turns[tag] = _deal(task, own, self._turns.get(tag, 0))
        return shares

    def below(self) -> Routing:
        return Adaptive()

    def _children_of(self, tag: str, children: Children) -> Children:
        place = list(self._shares).index(tag) if self._shares else self._seen.setdefault(tag, len(self._seen))
        if not 0 < len(self._shares) <= len(children):
            return [children[place % len(children)]]
        first, end = self._spans(len(children))[place]
        return children[first:end]

    def _spans(self, count: int) -> list[tuple[int, int]]:
        """Cut `count` things in proportion to the shares, with at least one for each tag."""
        total = sum(self._shares.values())
        cuts = [0]
        for left, share in zip(range(len(self._shares) - 1, -1, -1), accumulate(self._shares.values()), strict=True):
            cuts.append(min(max(round(count * share / total), cuts[-1] + 1), count - left))
        return list(pairwise(cuts))


def _stock(task: Task, children: Children) -> Shares:
    """In proportion to size."""
    return dict(
        zip(children, apportion(task.count, [child.slots(task) for child in children], capped=False), strict=True)
    )


def _deal(task: Task, children: Children, turn: int) -> tuple[Shares, int]:
    """Equal shares, beginning with the child whose turn it is. Also gives whose turn is next."""
    places = [n % len(children) for n in range(turn, turn + len(children)) if children[n % len(children)].room(task)]
    if not places:
        return {}, turn
    each, more = divmod(task.count, len(places))
    shares = {children[place]: each + (n < more) for n, place in enumerate(places if each else places[:more])}
    return shares, places[more - 1] + 1
