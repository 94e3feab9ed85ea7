"""This module holds the table of which child has which tasks. Every outcome passes through it on its way up.

- A task in the table is placed with exactly one child, or is unconfirmed: somewhere below, until an audit tells.
- An outcome counts only if it comes from the child that the task is placed with, and in the task's epoch.
  Anything else is stale, and is dropped.
- A task that is cancelled or taken back stays in the table until its child has answered for it.
- Each child's load is the sum of its tasks here, but for those that have released their cores, and for gangs,
  whose reservations count in their place.
- What is reported in bulk is held, as held_reports.py describes. A held success stays in the table, and no longer
  counts as load. Held tasks are released before anything else is done with them.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from covey.core.bulk_reports import ReportPart
from covey.core.children.record import ChildRecord
from covey.core.manager.held_reports import HeldReports
from covey.model.id_ranges import RangeMap
from covey.model.task_spec import EACH, Block, Context, Failure, Needs, Span, narrow_awaited
from covey.model.tree_messages import Await, Cancellation, ReleaseCores

CANCELLED = Failure("cancelled")


class OutcomeListener(Protocol):
    """Hears what becomes of a dispatcher's tasks. Each call is about the ids `first` to `end`, within the block."""

    def started(self, block: Block, first: int, end: int) -> None: ...

    def done(self, block: Block, first: int, end: int, values: list[bytes] | None) -> None: ...

    def failed(
        self, block: Block, first: int, end: int, failure: Failure, cancellation: Cancellation | None, streak: int
    ) -> None:
        """`cancellation` is what had been asked for these tasks. `streak` counts failures in a row on their node."""


class BulkListener(OutcomeListener, Protocol):
    """Also hears of tasks in bulk. Those never come to `started` or `done`."""

    def take_in_bulk(self, block: Block, part: ReportPart) -> bool:
        """Act on a report and return True, or else return False to hear of its tasks span by span."""

    def released(self, block: Block, first: int, end: int, is_done: bool) -> None:
        """Hear again, as a span, of starts or successes that were taken in bulk."""


class Placement(Struct, frozen=True, gc=False):
    """Where some tasks of a block are, and what has been asked for them since they were handed down."""

    child: ChildRecord | None  # None while they are unconfirmed
    block: Block
    cancellation: Cancellation | None = None
    cores_released: bool = False
    is_gang: bool = False


PlacedSpan = tuple[int, int, Placement]
"""The first id and the end of some tasks, with their placement."""


class PlacementTable:
    """The tasks that a dispatcher has handed down, by id."""

    def __init__(self, listener: BulkListener) -> None:
        self.listener: OutcomeListener = listener
        self.entries: RangeMap[Placement] = RangeMap()
        self.held = HeldReports()
        self.contexts: dict[str, Context] = {}  # by key
        self.unconfirmed = 0
        self._bulk_listener = listener
        self._mark: Callable[[Block], list[Block]] | None = None

    def mark_blocks_with(self, mark: Callable[[Block], list[Block]]) -> None:
        """Let this function say, of each block that is handed down, which parts are awaited."""
        self._mark = mark

    def redirect(self, listener: OutcomeListener) -> None:
        """Pass outcomes to this listener from now on."""
        self.listener = listener

    def add_context(self, context: Context) -> None:
        self.contexts[context.key] = context

    def check(self, children: Iterable[ChildRecord]) -> None:
        counted: Counter[tuple[ChildRecord, Needs]] = Counter()
        for first, end, placement in self.entries:
            unended = end - first - self.held.count_done(first, end)
            assert unended, "nothing will release these held successes"
            if placement.child and not placement.cores_released and not placement.is_gang:
                counted[placement.child, placement.block.template.needs] += unended
        loads = {(child, needs): count for child in children for needs, count in child.load.assigned.items()}
        assert dict(counted) == loads, "the children's loads are out of step with the tasks placed"

    # Adding tasks.

    def assign(self, child: ChildRecord, block: Block) -> None:
        """Hand tasks down to a child."""
        template = block.template
        for part in self._mark(block) if self._mark and not template.is_urgent else (block,):
            self.entries.put(part.first, part.first + part.count, Placement(child, part))
            child.link.assign(part, self.contexts)
        child.load.add(template.needs, block.count)
        if child.load.priorities.get(template.needs) != (template.priority, template.priority):
            child.load.note_priority(template.needs, template.priority)

    def put(self, first: int, end: int, placement: Placement) -> None:
        """Note where tasks are, without sending them."""
        self.entries.put(first, end, placement)
        self._count(placement, end - first)

    # Changing what is asked of them.

    def cancel(self, spans: list[Span], cancellation: Cancellation) -> None:
        for child, parts in self._amend(spans, cancellation, release_cores=False).items():
            child.link.send(cancellation.of(parts))

    def release_cores(self, spans: list[Span]) -> None:
        for child, parts in self._amend(spans, None, release_cores=True).items():
            child.link.send(ReleaseCores(parts))

    def _amend(
        self, spans: list[Span], cancellation: Cancellation | None, release_cores: bool
    ) -> dict[ChildRecord, list[Span]]:
        """Note a request for these tasks, and return those of them that each child has."""
        concerned: dict[ChildRecord, list[Span]] = {}
        for span in spans:
            self.release(*span)
            for first, end, old in self.entries.take(*span):
                self._count(old, first - end)
                merged = cancellation.after(old.cancellation) if cancellation else old.cancellation
                self.put(
                    first, end, replace(old, cancellation=merged, cores_released=old.cores_released or release_cores)
                )
                if old.child:
                    concerned.setdefault(old.child, []).append((first, end))
        return concerned

    def await_tasks(self, message: Await) -> None:
        """Mark those of these tasks that are here as awaited, and tell the children that have them."""
        if message.together == EACH:
            self.release(message.first, message.end)
        for cut in message.first, message.end:  # A block that is cut here may be left with only successes on one side.
            self._release_done(cut, cut)
        children: dict[ChildRecord, None] = {}
        for first, end, old in self.entries.get(message.first, message.end):
            if not old.block.template.is_urgent:
                block = replace(old.block, awaited=narrow_awaited(old.block.awaited, message.together))
                self.entries.assign(first, end, replace(old, block=block))
                if old.child:
                    children[old.child] = None
        for child in children:
            child.link.send(message)

    # What is reported in bulk.

    def hold(self, child: ChildRecord, part: ReportPart, placement: Placement) -> bool:
        """Take in a report on the tasks of one placement, or return False if each of them needs to be looked at."""
        block = placement.block
        is_current = placement.child is child and block.epoch == part.epoch and not self.held.repeats(part)
        if not is_current or placement.cancellation or block.is_urgent:
            return False
        if not self._bulk_listener.take_in_bulk(block, part):
            return False
        if part.done:
            self._count(placement, -part.done.bit_count())
        if self.held.add(part):
            self._release_done(part.first, part.end)
        return True

    def release(self, first: int, end: int) -> None:
        """Bring the table, and the listener, up to date with what is held of these tasks."""
        if self.held.pages:
            for span in self.held.take_running(first, end):
                for low, high, placement in self.entries.get(*span):
                    self._bulk_listener.released(placement.block, low, high, is_done=False)
            self._release_done(first, end)

    def release_all_of(self, child: ChildRecord) -> None:
        if self.held.pages:
            for first, end, _ in self.placed_with(child):
                self.release(first, end)

    def _release_done(self, first: int, end: int) -> None:
        for span in self.held.take_done(first, end):
            for low, high, placement in self.entries.take(*span):
                self._bulk_listener.released(placement.block, low, high, is_done=True)

    # What is reported span by span.

    def note_started(self, child: ChildRecord, first: int, end: int, epoch: int) -> None:
        """Pass on that tasks have started. It is then too late to withdraw them."""
        self.release(first, end)
        for low, high, placement in self.entries.get(first, end):
            if placement.block.epoch == epoch and placement.child in (child, None):
                if placement.cancellation and placement.cancellation.mode == "withdraw":
                    self.entries.assign(low, high, replace(placement, cancellation=None))
                self.listener.started(placement.block, low, high)

    def settle(self, child: ChildRecord | None, first: int, end: int, epoch: int) -> list[PlacedSpan]:
        """Remove and return those of these tasks that this child may answer for."""
        if self.held.pages:
            self.release(first, end)
        settled = []
        for span in self.entries.take(first, end):
            low, high, placement = span
            if placement.block.epoch == epoch and (placement.child is child or placement.child is None):
                self._count(placement, low - high)
                settled.append(span)
            else:
                self.entries.put(low, high, placement)
        return settled

    def fail(self, first: int, end: int, placement: Placement, failure: Failure) -> None:
        """Remove tasks that no child will answer for, and pass them up as failed."""
        self.settle(placement.child, first, end, placement.block.epoch)
        self.listener.failed(placement.block, first, end, failure, placement.cancellation, 0)

    def lose_all_of(self, child: ChildRecord) -> None:
        """Pass up as lost all that is placed with this child."""
        self.release_all_of(child)
        lost = Failure("lost", f"node {child.name} was lost", node=child.name)
        for first, end, placement in self.placed_with(child):
            self.fail(first, end, placement, lost)

    def clear(self) -> None:
        """Forget all tasks, and tell nobody."""
        self.release(0, sys.maxsize)
        for first, end, placement in self.entries.take(0, sys.maxsize):
            self._count(placement, first - end)

    def placed_with(self, child: ChildRecord | None) -> list[PlacedSpan]:
        """Return the tasks of this child, or with None those that are unconfirmed."""
        return [(first, end, placement) for first, end, placement in self.entries if placement.child is child]

    def _count(self, placement: Placement, count: int) -> None:
        if placement.child is None:
            self.unconfirmed += count
        elif not placement.cores_released and not placement.is_gang:
            placement.child.load.add(placement.block.template.needs, count)
        elif not placement.is_gang:
            placement.child.load.add_released(placement.block.template.needs, count)
