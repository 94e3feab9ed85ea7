"""This module hands out the tasks whose inputs lie on nodes, in a run with no routing policy.

- A task goes to the children that have most of its input, as far as they have idle cores.
- If other children are idle, the task waits here for as long as moving its input would take, and then goes to them.
  So no more time is lost in waiting than the move would have cost.
- A child that has been given a task is taken to have its inputs from then on.
"""

import math
from collections.abc import Callable

from covey.core.children.record import ChildRecord
from covey.core.policy.default_routing import Delivery, share_out
from covey.core.task_queue import DEPTH, TaskQueue
from covey.model.task_spec import Block, Needs

BYTES_PER_SECOND = 200e6
"""About how fast a value moves over an encrypted link."""

_WORTH_WAITING = 0.005
_REMEMBERED_COPIES = 10_000


class InputLocality:
    """Knows which of a dispatcher's children have which inputs, and places tasks by that."""

    def __init__(self, queue: TaskQueue, assign: Callable[[ChildRecord, Block], None]) -> None:
        self.alarm = math.inf  # A task is then to stop waiting.
        self._queue = queue
        self._assign = assign
        self._shapes: set[Needs] = set()  # Tasks with such inputs have been queued under these.
        self._idle_since: dict[Needs, float] = {}  # Since then, cores have been left idle for tasks of this shape.
        self._copies: dict[int, set[str]] = {}  # The children that have been sent each input, by its task's id.

    def note_queued(self, block: Block) -> None:
        self._shapes.add(block.template.needs)

    def note_returned(self, child: ChildRecord, block: Block) -> None:
        """Note that tasks have come back unstarted, so that the child may never have fetched their inputs."""
        for id, _, _ in block.held_inputs:
            self._copies.get(id, set()).discard(child.name)
            self.note_queued(block)

    def concerns(self, needs: Needs) -> bool:
        return bool(self._shapes) and needs in self._shapes

    def begin_round(self) -> None:
        self.alarm = math.inf
        if self._shapes:
            self._shapes = {needs for needs in self._shapes if self._queue.count(needs)}
            self._idle_since = {needs: since for needs, since in self._idle_since.items() if needs in self._shapes}

    def bytes_on(self, child: ChildRecord, block: Block) -> int:
        """Return how much of a task's input this child has, or has below it."""
        nodes, copies = child.subtree.nodes, self._copies
        return sum([size for id, node, size in block.held_inputs if node in nodes or child.name in copies.get(id, ())])

    def assign(self, child: ChildRecord, block: Block) -> None:
        """Hand tasks to a child, and note that it will have their inputs."""
        for id, _, _ in block.held_inputs:
            if id not in self._copies and len(self._copies) >= _REMEMBERED_COPIES:
                del self._copies[next(iter(self._copies))]
            self._copies.setdefault(id, set()).add(child.name)
        self._assign(child, block)

    def hand_out(self, needs: Needs, most: int, able: list[ChildRecord], delivery: Delivery, now: float) -> int:
        """Offer the blocks of one shape in order until `most` tasks have gone, and return how many have."""
        queue = self._queue
        given = 0
        waiting: list[Block] = []
        idle_since = self._idle_since.pop(needs, now)
        while given < most and queue.count(needs) and len(waiting) < DEPTH:
            block = queue.peek(needs)
            shares = self._shares(block, able, delivery, idle_since, now)
            for child, count in shares:
                self.assign(child, queue.pop(needs, count))
                given += count
            if not shares:
                if not share_out(needs, 1, block.template.priority, able, delivery):
                    break
                waiting.append(queue.pop(needs, block.count))
        for block in waiting:
            queue.push(block)
        return given

    def _shares(
        self, block: Block, able: list[ChildRecord], delivery: Delivery, idle_since: float, now: float
    ) -> list[tuple[ChildRecord, int]]:
        """Return where some of a block's tasks go now, or nothing if they are to wait."""
        needs, priority = block.template.needs, block.template.priority
        held = {child: self.bytes_on(child, block) for child in able} if block.held_inputs else {}
        most_held = max(held.values(), default=0)
        if not most_held:
            return share_out(needs, block.count, priority, able, delivery)
        nearest = [child for child in able if held[child] == most_held]
        if shares := share_out(needs, block.count, priority, nearest, "idle_only"):
            return shares
        idle = [child for child in able if child.load.idle_slots(needs)]
        if not idle:
            return share_out(needs, block.count, priority, nearest, delivery)
        next_most = max(held[child] for child in idle)
        seconds = (most_held - next_most) / BYTES_PER_SECOND
        if seconds > _WORTH_WAITING and now < idle_since + seconds:
            self._idle_since[needs] = idle_since
            self.alarm = min(self.alarm, idle_since + seconds)
            return []
        return share_out(needs, block.count, priority, [each for each in idle if held[each] == next_most], "idle_only")
