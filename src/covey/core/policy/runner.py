"""This module asks one machine's policies, and answers for what they say. A run with no policy never loads it.

- A policy that raises, or answers what cannot be done, is not asked again. The machine then starts and routes nothing,
  and reports Aborted. Its records stay sound, so the run can be resumed.
- What is learned of durations goes up in DurationStats messages, and down in the forecasts of the tasks.
- Ranks are revised when something that they may depend on has changed, but take at most a tenth of the time.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, groupby
from typing import TypeVar

from msgspec.structs import replace

from covey.core.children.record import ChildRecord
from covey.core.policy.critical_path import CriticalPaths, Dependencies
from covey.core.policy.learned_durations import Durations, Learned, has_distinct_names
from covey.core.policy.ranked_queue import RankedQueue
from covey.core.task_queue import CopyShape, TaskQueue
from covey.model.nodes import NOTHING, ROOT, Amounts, Node, add_amounts
from covey.model.task_spec import Block, Forecast, Needs
from covey.model.tree_messages import Aborted, DurationStats
from covey.policies import views
from covey.policies.order import Order
from covey.policies.routing import Routing

MOST_RANKED_SINGLY = 100_000
"""A block of more tasks than this is ranked as one, whatever the policy reads."""

_PAUSE_PER_RANK = 1e-4  # Two revisions of all ranks are this many seconds apart for each rank, ten times their cost.
_FEW_RANKS = 256  # So few are revised with no pause.
_LONG_SECONDS = 0.25  # A task that takes this long gains nothing from being prefetched.

T = TypeVar("T")


class InvalidPolicyResult(Exception):
    """What a policy has answered cannot be done."""


def describe_fault(kind: str, where: str, error: BaseException) -> str:
    """Return what to tell the user about a policy's error. `kind` is "routing" or "order", and `where` a node."""
    from traceback import format_exception

    if isinstance(error, InvalidPolicyResult):
        return f"the {kind} policy in {where} {error}"
    return f"the {kind} policy in {where} failed:\n{''.join(format_exception(error)).rstrip()}"


def routing_at(routings: Sequence[Routing], level: int) -> Routing:
    """Return the routing policy for a level, where the root's is 0. Past the last one named, each names the next."""
    routing = routings[min(level, len(routings) - 1)]
    for _ in range(level + 1 - len(routings)):
        routing = routing.below()
    if not isinstance(routing, Routing):
        raise InvalidPolicyResult(f"gave {routing!r} for the level below; expected a Routing")
    return routing


class _WatchedNode:
    """Shows an order policy the resources below a machine, and notices when those that it has read have changed."""

    def __init__(self, name: str, size: Callable[[], views.Size], free: Callable[[], Amounts]) -> None:
        self.view = views.Node(name, self._read_size, self._read_free)
        self._size = size
        self._free = free
        self._size_read: views.Size | None = None
        self._free_read: Amounts | None = None

    def take_change(self) -> bool:
        """Tell whether anything has changed since the policy read it. If so, it next reads the present value."""
        changed = False
        if self._size_read and self._size_read != self._size():
            self._size_read = None
            changed = True
        if self._free_read and self._free_read != self._free():
            self._free_read = None
            changed = True
        return changed

    def _read_size(self) -> views.Size:
        self._size_read = self._size_read or self._size()
        return self._size_read

    def _read_free(self) -> Amounts:
        self._free_read = self._free_read or self._free()
        return self._free_read


class PolicyRunner:
    """The order and the routing policy of one root, manager or launcher."""

    def __init__(self, node: Node, routings: Sequence[Routing], orders: Sequence[Order]) -> None:
        """The policies are listed from the root down. A launcher takes the last order."""
        self.fault = ""  # why the policies are no longer asked
        self._name = node.name
        self._fault_is_reported = False
        level = _level_of(node)
        self.routing: Routing | None = None
        if routings and node.role != "launcher":
            self.routing = self.ask("routing", routing_at, routings, level)
        self._order: Order | None = None
        if orders:
            self._order = orders[-1] if node.role == "launcher" else orders[min(level, len(orders) - 1)]
        self.backfill = not self._order or self._order.backfill
        self.durations = Durations()
        self._paths: CriticalPaths | None = None
        self._queues: list[RankedQueue] = []
        self._node = _WatchedNode(node.name, lambda: (0, NOTHING), lambda: NOTHING)
        self._node_has_changed = False  # since the last revision began
        self._is_revising = False
        self._next_revision = -math.inf

    def ask(self, kind: str, call: Callable[..., T], *args: object) -> T | None:
        """Return the result of a call into a policy, or None if this or an earlier one has failed."""
        if not self.fault:
            try:
                return call(*args)
            except (Exception, SystemExit) as error:
                self.fail(describe_fault(kind, self._name, error))
        return None

    def fail(self, reason: str) -> None:
        """Ask the policies no more, and have the run stopped."""
        self.fault = reason

    # Setting up.

    def new_queue(self) -> TaskQueue:
        """Return a queue that is kept in the order of the policy."""
        if not self._order:
            return TaskQueue()
        queue = RankedQueue(self._rank)
        self._queues.append(queue)
        return queue

    def watch_node(self, size: Callable[[], views.Size], free: Callable[[], Amounts]) -> None:
        """Show the order policy these resources as its node."""
        self._node = _WatchedNode(self._name, size, free)

    def watch_children(self, children: Mapping[str, ChildRecord]) -> None:
        """Show the order policy all that is below a dispatcher as its node."""

        def size() -> views.Size:
            subtrees = [child.subtree for child in children.values()]
            return sum([each.launchers_up for each in subtrees]), add_amounts([each.total for each in subtrees])

        self.watch_node(size, lambda: add_amounts([child.load.free for child in children.values()]))

    def follow(self, dependencies: Dependencies) -> None:
        """Work out the tails of tasks from these dependencies, which only the root knows."""
        if self._order:
            self._paths = CriticalPaths(dependencies, self._expected_seconds)

    # In each turn.

    def learn(self, block: Block, start: float, ends: list[float]) -> None:
        """Learn from the block's first tasks, which have run here one after the other."""
        if self._order:
            self.durations.learn(block, start, ends)

    def add_durations(self, message: DurationStats) -> None:
        """Learn what a child has."""
        for width, name, count, seconds in message.kinds:
            self.durations.add((width, name), count, seconds)

    def revise_ranks(self, now: float) -> None:
        """Revise some of the ranks that may be out of date. Call this before the machine decides anything."""
        if self._node.take_change():
            self._node_has_changed = True
        are_outdated = (
            self._node_has_changed or self.durations.have_changed or (self._paths and self._paths.is_outdated)
        )
        if are_outdated and not self._is_revising and now >= self._next_revision:
            self._begin_revision(now)
        if self._is_revising:
            unfinished = [queue for queue in self._queues if queue.revise_some()]
            self._is_revising = bool(unfinished)

    def _begin_revision(self, now: float) -> None:
        self._node_has_changed = False
        self.durations.acknowledge_changes()
        count = sum([queue.outdate_ranks() for queue in self._queues])
        if self._paths:
            count += self._paths.forget()
        self._is_revising = True
        self._next_revision = now + _PAUSE_PER_RANK * count if count > _FEW_RANKS else now

    def forbids_prefetch(self, queue: TaskQueue, needs: Needs, children: Iterable[ChildRecord]) -> bool:
        """Tell whether nodes should get only those tasks of this shape that they can start.

        A long task gains nothing from waiting in a launcher, and would lose its place in the order there. But where
        tasks differ in what they take, only a launcher can keep cores for a wide one.
        """
        if not self._order or needs.avoid:
            return False
        if (queue.head(queue.front()).template.expected or 0) < _LONG_SECONDS:
            return False
        footprint = _footprint(needs)
        shapes = chain(queue.shapes(), *[child.load.assigned for child in children])
        return all(shape == needs or _footprint(shape) == footprint for shape in shapes)

    def take_news(self) -> list[DurationStats | Aborted]:
        """Return what the parent has yet to hear. Call this after the machine has decided."""
        news: list[DurationStats | Aborted] = []
        if stats := self.durations.take_news():
            news.append(stats)
        if self.fault and not self._fault_is_reported:
            self._fault_is_reported = True
            news.append(Aborted(self.fault))
        return news

    def report_again(self) -> None:
        """Repeat the report of any fault, since a new session has begun and the last may have lost it."""
        self._fault_is_reported = False

    # Ranking.

    def _expected_seconds(self, block: Block) -> float:
        if block.template.estimate:
            return block.template.estimate
        learned = self.durations.of(block)
        return learned.seconds if learned else self.durations.typical

    def _rank(self, block: Block) -> list[tuple[Block, float]]:
        return self.ask("order", self._cut_and_rank, block) or [(block, 0.0)]

    def _cut_and_rank(self, whole: Block) -> list[tuple[Block, float]]:
        """Cut a block into parts whose tasks have one rank, and return each with its rank and its new forecast."""
        if self._paths:
            tails = self._paths.cut(whole)
        else:
            forecast = whole.template.forecast
            tails = [(whole, forecast.tail if forecast else 0.0)]
        ranked = []
        for part, tail in tails:
            for block in self._with_forecasts(part, tail):
                task = views.Task(block)
                rank = self._priority(task)
                if task._singled_out and 1 < block.count <= MOST_RANKED_SINGLY:
                    ranked += _cut(block, lambda one: self._priority(views.Task(one)))
                else:
                    ranked.append((block, rank))
        return ranked

    def _with_forecasts(self, block: Block, tail: float) -> list[Block]:
        """Return a block in parts, each with this tail and with the duration that has been learned for it."""
        template = block.template
        parts: list[tuple[Block, Learned | None]]
        if template.estimate or not self.durations:
            parts = [(block, None)]
        elif has_distinct_names(block):
            parts = _cut(block, self.durations.of)
        else:
            parts = [(block, self.durations.of(block))]
        old = template.forecast or Forecast()
        blocks = []
        for part, learned in parts:
            # What was learned above, under a narrower name, is worth more than what was learned here.
            if learned and learned.width <= old.width:
                new = Forecast(tail, learned.seconds, learned.width)
            else:
                new = Forecast(tail, old.seconds, old.width)
            blocks.append(part if new == old else replace(part, template=replace(template, forecast=new)))
        return blocks

    def _priority(self, task: views.Task) -> float:
        assert self._order
        answer = self._order.priority(task, self._node.view)
        if not hasattr(answer, "__float__") or math.isnan(answer):
            raise InvalidPolicyResult(f"gave {answer!r} as the priority of {task!r}; expected a number")
        return float(answer)


def _level_of(node: Node) -> int:
    """Return 0 for the root, 1 for its children, and 2 for all that are further down."""
    if node.role == "root":
        return 0
    return 1 if node.parent == ROOT else 2


def _footprint(needs: Needs) -> Needs:
    """Return the shape that a replicated task, or a copy that is pinned to a node, has in common with a plain task."""
    if type(needs) is CopyShape:
        return needs.of_copy
    return replace(needs, only=(), waits_for_peers=False) if len(needs.only) == 1 else needs


def _cut(block: Block, value_of: Callable[[Block], T]) -> list[tuple[Block, T]]:
    """Cut a block into the fewest parts whose tasks have one value, and return each with that value."""
    parts = []
    first = block.first
    for value, run in groupby(value_of(block.part(id, id + 1)) for id in range(block.first, block.end)):
        end = first + sum(1 for _ in run)
        parts.append((block.part(first, end), value))
        first = end
    return parts
