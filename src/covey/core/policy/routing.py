"""This module hands out a dispatcher's tasks as its routing policy says, and plans the tree as policies split it."""

import math
from collections.abc import Callable, Mapping, Sequence
from operator import index

from covey.core.children.record import ChildRecord
from covey.core.policy.default_routing import Delivery, prefetch_room
from covey.core.policy.runner import InvalidPolicyResult, PolicyRunner, describe_fault, routing_at
from covey.core.task_queue import DEPTH, TaskQueue
from covey.model.errors import RunError
from covey.model.nodes import ROOT, Amounts, TreeSpec, manager_name
from covey.model.task_spec import Block, Needs
from covey.policies import views
from covey.policies.routing import Routing

IDLE_TIMEOUT = 60.0
"""Seconds for which a policy may route nothing while all children are idle."""

START_TIMEOUT = 60.0
"""Seconds for which a policy that takes nothing back waits for nodes that are starting."""

_Shares = list[tuple[ChildRecord, int]]


class _TaskRoom:
    """The room that children have for ordinary tasks of the shape that is being routed."""

    def __init__(self, able: set[ChildRecord], delivery: Delivery) -> None:
        self.able = able
        self._delivery = delivery

    def idle_slots(self, child: ChildRecord, needs: Needs) -> int:
        return child.load.idle_slots(needs) if child in self.able else 0

    def room(self, child: ChildRecord, block: Block) -> int:
        if child not in self.able:
            return 0
        if self._delivery == "push":
            return block.count
        if self._delivery == "idle_only":
            return child.load.idle_slots(block.template.needs)
        return prefetch_room(child, block.template.needs, block.template.priority)


class _CopyRoom:
    """The room that children have for one copy, on the nodes that it may go to."""

    def __init__(self, able: set[ChildRecord], idle_slots: dict[ChildRecord, int]) -> None:
        self.able = able
        self._idle_slots = idle_slots

    def idle_slots(self, child: ChildRecord, needs: Needs) -> int:
        return self._idle_slots.get(child, 0)

    def room(self, child: ChildRecord, block: Block) -> int:
        return 1 if child in self._idle_slots else 0


class _ChildAccount:
    """Answers a policy's questions about one child. It is the `Account` behind a `views.Child`."""

    __slots__ = ("_child", "_router", "view")

    def __init__(self, router: "Router", child: ChildRecord) -> None:
        self._router = router
        self._child = child
        self.view = views.Child(child.name, _levels_of_managers(child), self)

    def size(self) -> views.Size:
        return self._child.subtree.launchers_up, self._child.subtree.total

    def free(self) -> Amounts:
        return self._child.load.free

    def held(self) -> int:
        return sum(self._child.load.assigned.values())

    def input_bytes(self, block: Block) -> int:
        return sum(size for _, node, size in block.held_inputs if node in self._child.subtree.nodes)

    def slots(self, needs: Needs) -> int:
        if self._child not in self._router.rooms.able:
            return 0
        # A child may be able although it has no slots, if all its nodes are ones that the task would rather avoid.
        return self._child.subtree.slots(needs) or 1

    def idle(self, needs: Needs) -> int:
        return self._router.rooms.idle_slots(self._child, needs)

    def load(self, needs: Needs) -> float:
        return self._child.load.utilisation(needs)

    def room(self, block: Block) -> int:
        return self._router.rooms.room(self._child, block)


class Router:
    """Asks one dispatcher's routing policy, and checks its answers."""

    def __init__(self, policies: PolicyRunner, routing: Routing, children: Mapping[str, ChildRecord]) -> None:
        self.takes_back = routing.take_back
        self.rooms: _TaskRoom | _CopyRoom = _TaskRoom(set(), "push")  # for what is being routed
        self._policies = policies
        self._routing = routing
        self._children = children
        self._accounts: dict[ChildRecord, _ChildAccount] = {}
        self._views: tuple[views.Child, ...] = ()
        self._waiting_for_nodes_since = math.inf
        self._idle_since = math.inf

    @property
    def pushes(self) -> bool | None:
        """Whether children take all that they are given at once, or None if the policy leaves that open."""
        return self._routing.push

    def hand_out(
        self,
        queue: TaskQueue,
        needs: Needs,
        most: int,
        able: list[ChildRecord],
        delivery: Delivery,
        assign: Callable[[ChildRecord, Block], None],
        now: float,
    ) -> int:
        """Offer the blocks of one shape in order until `most` tasks have gone, and return how many have.

        Blocks that the policy leaves do not delay the next few.
        """
        if self._waits_for_nodes(now):
            return 0
        self.rooms = _TaskRoom(set(able), delivery)
        self._update_views()
        given = 0
        declined: list[Block] = []
        while given < most and queue.count(needs) and len(declined) < DEPTH and not self._policies.fault:
            block = queue.peek(needs)
            if not any(self.rooms.room(child, block) for child in able):
                break
            shares = self._policies.ask("routing", self._route, block, now)
            if not shares:
                declined.append(queue.pop(needs, block.count))
                continue
            for child, count in shares:
                assign(child, queue.pop(needs, count))
                given += count
        for block in declined:
            queue.push(block)
        return given

    def choose_for_copy(
        self, block: Block, able: set[ChildRecord], idle_slots: dict[ChildRecord, int], now: float
    ) -> ChildRecord | None:
        """Return the child for one copy of this task. `idle_slots` lists the children that have room for it."""
        if self._waits_for_nodes(now):
            return None
        self.rooms = _CopyRoom(able, idle_slots)
        self._update_views()
        shares = self._policies.ask("routing", self._route, block, now)
        return shares[0][0] if shares else None

    @property
    def hears_of_ends(self) -> bool:
        return type(self._routing).ended is not Routing.ended

    def ended(self, child: ChildRecord, block: Block, succeeded: bool) -> None:
        """Tell the policy that tasks have left a child, if it wants to know."""
        account = self._accounts.get(child)
        if account and self.hears_of_ends:
            self._policies.ask("routing", self._routing.ended, views.Task(block), account.view, succeeded)

    def _waits_for_nodes(self, now: float) -> bool:
        """Tell whether to route nothing yet. With no take-back, the first node to start would keep all the work."""
        self._waiting_for_nodes_since = min(self._waiting_for_nodes_since, now)
        if self._routing.take_back or now >= self._waiting_for_nodes_since + START_TIMEOUT:
            return False
        if any(node.state == "starting" for child in self._children.values() for node in child.visible_nodes()):
            return True
        self._waiting_for_nodes_since = -math.inf  # It never waits again.
        return False

    def _update_views(self) -> None:
        """Keep one view for each child, since a policy may use them as keys."""
        children = list(self._children.values())
        if list(self._accounts) != children:
            self._accounts = {child: self._accounts.get(child) or _ChildAccount(self, child) for child in children}
            self._views = tuple(account.view for account in self._accounts.values())

    def _route(self, block: Block, now: float) -> _Shares:
        task = views.Task(block)
        shares = self._shares_from(self._routing.route(task, self._views), task, block)
        if shares or any(child.load.assigned for child in self._children.values()):
            self._idle_since = math.inf
            return shares
        self._idle_since = min(self._idle_since, now)
        if now > self._idle_since + IDLE_TIMEOUT:
            raise InvalidPolicyResult(
                f"has given {task!r} to no child that can take it for {IDLE_TIMEOUT:g} s, and all are idle"
            )
        return shares

    def _shares_from(self, answer: object, task: views.Task, block: Block) -> _Shares:
        """Check a policy's answer, and cut each share down to the room that its child has."""
        if isinstance(answer, views.Child):
            answer = {answer: block.count}
        if not isinstance(answer, Mapping):
            raise InvalidPolicyResult(
                f"answered {answer!r} for {task!r}; expected a child, or a dict of children and counts"
            )
        shares = []
        total = 0
        for view, count in answer.items():
            child = self._children.get(view.name) if isinstance(view, views.Child) else None
            if child is None or not hasattr(count, "__index__") or count < 0:
                raise InvalidPolicyResult(
                    f"answered {view!r}: {count!r} for {task!r}; expected a child and a whole number"
                )
            total += count
            share = min(index(count), self.rooms.room(child, block)) if count else 0
            if share:
                shares.append((child, share))
        if total > block.count:
            raise InvalidPolicyResult(f"handed out {total} tasks for {task!r}")
        return shares


def _levels_of_managers(child: ChildRecord) -> int:
    """Count the levels of managers from a child down. A pilot whose nodes are not known yet counts as one."""
    if child.is_launcher:
        return 0
    nodes = child.subtree.nodes
    node = next((node for node in nodes.values() if node.role == "launcher"), None)
    levels = 0
    while node and node.name != child.name:
        levels += 1
        node = nodes.get(node.parent or "")
    return max(levels, 1)


def pulls(routings: Sequence[Routing]) -> bool:
    """Tell whether managers have to tell their parents how much they get through."""
    return any(routing.push is False for routing in routings)


def split_tree(
    launchers: Sequence[TreeSpec], depth: int, routings: Sequence[Routing], name: str = ROOT, level: int = 0
) -> TreeSpec:
    """Plan a tree as `plan_tree` does, with the nodes of each child chosen by the policy of its parent's level."""
    host = launchers[0].host if launchers else ""
    if depth <= 1 or not launchers:
        return TreeSpec(name, None, tuple(launchers), host)
    specs = {_view_of(spec): spec for spec in launchers}
    try:
        groups = [list(group) for group in routing_at(routings, level).split(tuple(specs), depth)]
        if not all(groups) or sorted(map(id, specs)) != sorted(id(node) for group in groups for node in group):
            raise InvalidPolicyResult(
                f"split {len(specs)} nodes as {groups!r:.300}; expected each node once, and no empty group"
            )
    except (Exception, SystemExit) as error:
        raise RunError(describe_fault("routing", name, error)) from None
    children = [
        split_tree([specs[node] for node in group], depth - 1, routings, manager_name(name, number), level + 1)
        for number, group in enumerate(groups, 1)
    ]
    return TreeSpec(name, None, tuple(children), host)


def _view_of(launcher: TreeSpec) -> views.Node:
    assert launcher.hardware
    amounts = launcher.hardware.capacity.amounts
    return views.Node(launcher.name, lambda: (1, amounts), lambda: amounts)
