"""Asks one machine's policies, and answers for what they say. A run with the default policies has none of this.

- A policy that raises, or answers nonsense, is not asked again. The machine then starts and routes nothing, and
  reports Aborted. Its records stay sound, so the run can be resumed.
- What is learned of durations goes up in Timed messages, and down in the forecasts of the tasks.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import TypeVar

from msgspec.structs import replace

from covey.core.dependency_graph import Graph
from covey.core.manager.child import ChildRecord
from covey.core.policy.critical_path import CriticalPaths
from covey.core.policy.learned_durations import Durations, is_mixed
from covey.core.policy.ranked_queue import RankedQueue
from covey.core.task_queue import TaskQueue
from covey.model.nodes import ROOT, Amounts, Node
from covey.model.task_spec import Block, Forecast, Needs
from covey.model.tree_messages import Aborted, DurationStats
from covey.policies import views
from covey.policies.order import Order
from covey.policies.routing import Routing

SINGLY = 100_000
"""A block of more tasks than this is ranked as one, whatever the policy reads."""

_PAUSE = 1e-4  # seconds between two revisions of all ranks, for each rank. A tenth of that is spent on it.
_FEW = 256  # ranks that are revised at once, whenever they may have changed
_LONG = 0.25  # seconds
T = TypeVar("T")


class InvalidPolicyResult(Exception):
    """What a policy has answered cannot be done."""


def describe_fault(kind: str, where: str, error: BaseException) -> str:
    from traceback import format_exception

    if isinstance(error, InvalidPolicyResult):
        return f"the {kind} policy in {where} {error}"
    return f"the {kind} policy in {where} failed:\n{''.join(format_exception(error)).rstrip()}"


class PolicyRunner:
    def __init__(self, node: Node, routings: Sequence[Routing], orders: Sequence[Order]) -> None:
        """The policies are listed from the root down. A launcher takes the last order."""
        level = 0 if node.role == "root" else 1 if node.parent == ROOT else 2
        self.name = node.name
        self.fault = ""
        self._reported = False
        self.routing = None
        if routings and node.role != "launcher":
            self.routing = self.ask("routing", routing_at, routings, level)
        self._order = orders[-1 if node.role == "launcher" else min(level, len(orders) - 1)] if orders else None
        self.backfill = not self._order or self._order.backfill
        self.durations = Durations()
        self._paths: CriticalPaths | None = None
        self._queues: list[RankedQueue] = []
        self._node = views.Node(node.name, self._size, self._free)
        self._look_at_size: Callable[[], views.Size]
        self._look_at_free: Callable[[], Amounts]
        self._seen_size: views.Size | None = None  # once the order has read it, as is the next
        self._seen_free: Amounts | None = None
        self._stale = self._revising = False
        self._not_before = -math.inf

    def ask(self, kind: str, call: Callable[..., T], *args: object) -> T | None:
        if not self.fault:
            try:
                return call(*args)
            except (Exception, SystemExit) as error:
                self.fault = describe_fault(kind, self.name, error)
        return None

    # Setting up.

    def queue(self) -> TaskQueue:
        if not self._order:
            return TaskQueue()
        self._queues.append(RankedQueue(self._rank))
        return self._queues[-1]

    def watch(self, size: Callable[[], views.Size], free: Callable[[], Amounts]) -> None:
        self._look_at_size, self._look_at_free = size, free

    def watch_children(self, children: Mapping[str, ChildRecord]) -> None:
        each = children.values()
        self.watch(
            lambda: (sum([child.size[0] for child in each]), _add([child.size[1] for child in each])),
            lambda: _add([child.free for child in each]),
        )

    def follow(self, graph: Graph) -> None:
        """Only the root knows which tasks wait for which."""
        if self._order:
            self._paths = CriticalPaths(graph, self._seconds)

    # In each turn.

    def learn(self, block: Block, start: float, ends: list[float]) -> None:
        if self._order:
            self.durations.learn(block, start, ends)

    def hear(self, message: DurationStats) -> None:
        for width, name, count, seconds in message.kinds:
            self.durations.add((width, name), count, seconds)

    def revise(self, now: float) -> None:
        """Before the machine decides anything."""
        if self._seen_size and self._seen_size != self._look_at_size():
            self._stale, self._seen_size = True, None
        if self._seen_free and self._seen_free != self._look_at_free():
            self._stale, self._seen_free = True, None
        stale = self._stale or self.durations.revised or (self._paths and self._paths.is_outdated)
        if stale and not self._revising and now >= self._not_before:
            self._stale = self.durations.revised = False
            count = sum([queue.outdate() for queue in self._queues]) + (self._paths.forget() if self._paths else 0)
            self._revising, self._not_before = True, now + _PAUSE * count * (count > _FEW)
        if self._revising:
            self._revising = any([queue.revise() for queue in self._queues])  # noqa: C419

    def is_lean(self, queue: TaskQueue, needs: Needs, children: list[ChildRecord]) -> bool:
        """Whether launchers should get only what they can start.

        A long task gains nothing from lying in a launcher's stock, and would lose its place in the order there.
        But where shapes differ, only a launcher can keep cores for a wide task.
        """
        if not self._order or needs.avoid or queue.count(needs) < len(queue):
            return False
        if (queue.head(needs).template.expected or 0) < _LONG:
            return False
        return all(child.is_launcher and len(child.held) == (needs in child.held) for child in children)

    def news(self) -> list[DurationStats | Aborted]:
        """After it has decided: what its parent is to hear."""
        timed = self.durations.news()
        news: list[DurationStats | Aborted] = [timed] if timed else []
        if self.fault and not self._reported:
            self._reported = True
            news.append(Aborted(self.fault))
        return news

    def report_again(self) -> None:
        """A new session has begun, and what was sent in the last may never have arrived."""
        self._reported = False

    # Ranking.

    def _size(self) -> views.Size:
        self._seen_size = self._seen_size or self._look_at_size()
        return self._seen_size

    def _free(self) -> Amounts:
        self._seen_free = self._seen_free or self._look_at_free()
        return self._seen_free

    def _seconds(self, block: Block) -> float:
        if block.template.estimate:
            return block.template.estimate
        known = self.durations.of(block)
        return known[1] if known else self.durations.typical

    def _rank(self, block: Block) -> list[tuple[Block, float]]:
        ranked = self.ask("order", self._cut_and_rank, block)
        return ranked or [(block, 0.0)]

    def _cut_and_rank(self, whole: Block) -> list[tuple[Block, float]]:
        forecast = whole.template.forecast
        tails = self._paths.cut(whole) if self._paths else [(whole, forecast.tail if forecast else 0.0)]
        ranked = []
        for block in [each for part, tail in tails for each in self._with_forecasts(part, tail)]:
            task = views.Task(block)
            rank = self._priority(task)
            if task._singled_out and 1 < block.count <= SINGLY:
                ranked += _cut(block, lambda one: self._priority(views.Task(one)))
            else:
                ranked.append((block, rank))
        return ranked

    def _with_forecasts(self, block: Block, tail: float) -> list[Block]:
        template, durations = block.template, self.durations
        old = template.forecast or Forecast()
        if template.estimate or not durations:
            parts: list[tuple[Block, tuple[int, float] | None]] = [(block, None)]
        else:
            parts = _cut(block, durations.of) if is_mixed(block) else [(block, durations.of(block))]
        blocks = []
        for part, known in parts:
            width, seconds = known if known and known[0] <= old.width else (old.width, old.seconds)
            new = Forecast(tail, seconds, width)
            blocks.append(part if new == old else replace(part, template=replace(template, forecast=new)))
        return blocks

    def _priority(self, task: views.Task) -> float:
        assert self._order
        answer = self._order.priority(task, self._node)
        if not hasattr(answer, "__float__") or math.isnan(answer):
            raise InvalidPolicyResult(f"gave {answer!r} as the priority of {task!r}; expected a number")
        return float(answer)


def routing_at(routings: Sequence[Routing], level: int) -> Routing:
    routing = routings[min(level, len(routings) - 1)]
    for _ in range(level + 1 - len(routings)):
        routing = routing.below()
    if not isinstance(routing, Routing):
        raise InvalidPolicyResult(f"gave {routing!r} for the level below; expected a Routing")
    return routing


def _add(amounts: list[Amounts]) -> Amounts:
    cores, gpus, memory = map(sum, zip((0, 0, 0), *amounts, strict=True))
    return cores, gpus, memory


def _cut(block: Block, value_of: Callable[[Block], T]) -> list[tuple[Block, T]]:
    """Into the fewest parts whose tasks have one value."""
    parts, first = [], block.first
    for value, run in groupby(value_of(block.part(id, id + 1)) for id in range(block.first, block.end)):
        end = first + sum(1 for _ in run)
        parts.append((block.part(first, end), value))
        first = end
    return parts
