"""Hands out a manager's tasks as its routing policy says, and plans the tree as the policies split it."""

import math
from collections.abc import Callable, Mapping, Sequence
from operator import index

from covey.core.manager.child import ChildRecord
from covey.core.policy.default_routing import room_of
from covey.core.policy.runner import InvalidPolicyResult, PolicyRunner, describe_fault, routing_at
from covey.core.task_queue import DEPTH, TaskQueue
from covey.model.errors import RunError
from covey.model.nodes import ROOT, Amounts, TreeSpec
from covey.model.task_spec import Block, Needs
from covey.policies import views
from covey.policies.routing import Routing

PATIENCE = 60.0
"""Seconds for which a policy may route nothing while all children are idle, and for which it waits for nodes."""


class _Account:
    __slots__ = ("_child", "_router", "view")

    def __init__(self, router: "Router", child: ChildRecord) -> None:
        self._router, self._child = router, child
        self.view = views.Child(child.name, _depth(child), self)

    def size(self) -> views.Size:
        return self._child.size

    def free(self) -> Amounts:
        return self._child.free

    def held(self) -> int:
        return sum(self._child.held.values())

    def slots(self, needs: Needs) -> int:
        return (self._child.slots(needs) or 1) if self._child in self._router.able else 0

    def idle(self, needs: Needs) -> int:
        return self._child.spare(needs) if self._child in self._router.able else 0

    def load(self, needs: Needs) -> float:
        return self._child.use(needs)

    def room(self, block: Block) -> int:
        router, needs = self._router, block.template.needs
        if self._child not in router.able:
            return 0
        if router.push:
            return block.count
        return self._child.spare(needs) if router.lean else room_of(self._child, needs, block.template.priority, 0)


class Router:
    def __init__(self, steering: PolicyRunner, routing: Routing, children: Mapping[str, ChildRecord]) -> None:
        self._steering, self._routing, self._children = steering, routing, children
        self._accounts: dict[ChildRecord, _Account] = {}
        self._views: tuple[views.Child, ...] = ()
        self.takes_back = routing.take_back
        self.able: set[ChildRecord] = set()  # for the shape that is being routed, as are the next two
        self.push = self.lean = False
        self._waiting_since = self._idle_since = math.inf

    def hand_out(
        self,
        queue: TaskQueue,
        needs: Needs,
        able: list[ChildRecord],
        push: bool,
        lean: bool,
        assign: Callable[[ChildRecord, Block], None],
        now: float,
    ) -> int:
        """Offer the blocks of one shape in order. Those that the policy leaves do not hold up the next few."""
        if self._awaits_nodes(now):
            return 0
        self.able, self.lean = set(able), lean
        self.push = push if self._routing.push is None else self._routing.push
        self._meet_children()
        given, left = 0, list[Block]()
        while queue.count(needs) and len(left) < DEPTH and not self._steering.fault:
            block = queue.peek(needs)
            if not any(self._accounts[child].room(block) for child in able):
                break
            shares = self._steering.ask("routing", self._route, block, now)
            for child, count in shares or ():
                assign(child, queue.pop(needs, count))
                given += 1
            if not shares:
                left.append(queue.pop(needs, block.count))
        for block in left:
            queue.push(block)
        return given

    def ended(self, child: ChildRecord, block: Block, succeeded: bool) -> None:
        if type(self._routing).ended is not Routing.ended and (account := self._accounts.get(child)):
            self._steering.ask("routing", self._routing.ended, views.Task(block), account.view, succeeded)

    def _awaits_nodes(self, now: float) -> bool:
        """Where nothing is taken back, the first node to start would keep all the work."""
        self._waiting_since = min(self._waiting_since, now)
        if not self._routing.take_back and now < self._waiting_since + PATIENCE:
            if any(node.state == "starting" for child in self._children.values() for node in child.visible_nodes()):
                return True
            self._waiting_since = -math.inf
        return False

    def _meet_children(self) -> None:
        children = list(self._children.values())
        if list(self._accounts) != children:
            self._accounts = {child: self._accounts.get(child) or _Account(self, child) for child in children}
            self._views = tuple(account.view for account in self._accounts.values())

    def _route(self, block: Block, now: float) -> list[tuple[ChildRecord, int]]:
        task = views.Task(block)
        answer = self._routing.route(task, self._views)
        if isinstance(answer, views.Child):
            answer = {answer: block.count}
        if not isinstance(answer, Mapping):
            raise InvalidPolicyResult(
                f"answered {answer!r} for {task!r}; expected a child, or a dict of children and counts"
            )
        shares, total = [], 0
        for view, count in answer.items():
            child = self._children.get(view.name) if isinstance(view, views.Child) else None
            if child is None or not hasattr(count, "__index__") or count < 0:
                raise InvalidPolicyResult(
                    f"answered {view!r}: {count!r} for {task!r}; expected a child and a whole number"
                )
            total += count
            if count and (count := min(index(count), self._accounts[child].room(block))):
                shares.append((child, count))
        if total > block.count:
            raise InvalidPolicyResult(f"handed out {total} tasks for {task!r}")
        if shares or any(child.held for child in self._children.values()):
            self._idle_since = math.inf
        elif now > (since := min(self._idle_since, now)) + PATIENCE:
            raise InvalidPolicyResult(
                f"has given {task!r} to no child that can take it for {PATIENCE:g} s, and all are idle"
            )
        else:
            self._idle_since = since
        return shares


def _depth(child: ChildRecord) -> int:
    depth, node = 0, next((node for node in child.nodes.values() if node.role == "launcher"), None)
    while node and node.name != child.name:
        depth, node = depth + 1, child.nodes.get(node.parent or "")
    return depth or int(not child.is_launcher)


def pulls(routings: Sequence[Routing]) -> bool:
    """Whether managers have to tell their parents how much they get through."""
    return any(routing.push is False for routing in routings)


def split_tree(
    launchers: Sequence[TreeSpec], depth: int, routings: Sequence[Routing], name: str = ROOT, level: int = 0
) -> TreeSpec:
    """As `plan_tree`, with the nodes of each child chosen by the policy of its parent's level."""
    host = launchers[0].host if launchers else ""
    if depth <= 1 or not launchers:
        return TreeSpec(name, None, tuple(launchers), host)
    plans = {_view(plan): plan for plan in launchers}
    try:
        groups = [list(group) for group in routing_at(routings, level).split(tuple(plans), depth)]
        if not all(groups) or sorted(map(id, plans)) != sorted(id(node) for group in groups for node in group):
            raise InvalidPolicyResult(
                f"split {len(plans)} nodes as {groups!r:.300}; expected each node once, and no empty group"
            )
    except (Exception, SystemExit) as error:
        raise RunError(describe_fault("routing", name, error)) from None
    prefix = "m" if name == ROOT else f"{name}-"
    children = (
        split_tree([plans[node] for node in group], depth - 1, routings, f"{prefix}{number}", level + 1)
        for number, group in enumerate(groups, 1)
    )
    return TreeSpec(name, None, tuple(children), host)


def _view(plan: TreeSpec) -> views.Node:
    assert plan.hardware
    amounts = plan.hardware.capacity.amounts
    return views.Node(plan.name, lambda: (1, amounts), lambda: amounts)
