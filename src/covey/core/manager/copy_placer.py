"""This module is the part of the root's dispatcher that hands down the copies of replicated tasks.

- A task that lacks copies waits in the dispatcher's queue among all others, under a CopyShape. When its turn comes,
  its coordinator says which copies it wants and which nodes they must keep off, and copy_nodes.py chooses the nodes.
- Where copies are quick, the first of several like tasks takes the others along, so nodes are chosen once for all.
- A copy is pinned to its node, so managers and launchers treat it as any other task. The choice is made at the root
  because only the root sees all the copies of a process.
- A copy that waits on a busy node while another could start it is withdrawn. Its task then gets a new one.
- The outcomes of copies go to their coordinator, and all others to the root.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Protocol

from msgspec.structs import replace

from covey.core.children.record import ChildRecord
from covey.core.manager.copy_nodes import CopyRequest, NodeChoice, NodeChooser
from covey.core.manager.load_reports import LoadReports
from covey.core.manager.placement_table import PlacementTable
from covey.core.task_queue import DEPTH, CopyShape, TaskQueue, without_copy_shape
from covey.model.id_ranges import merge_spans, spans_of_ids
from covey.model.task_spec import Block, Failure, Needs, Replication, Span
from covey.model.tree_messages import WITHDRAWAL, Cancellation

if TYPE_CHECKING:
    from covey.core.policy.routing import Router
    from covey.core.policy.runner import PolicyRunner

_REPORT_TIMEOUT = 0.5  # After so many seconds, copies are placed without the first load reports, and moved if need be.
_LARGEST_COHORT = 512  # So many tasks get their copies in one step, at most.
_PAUSE_PER_COPY = 1e-4  # Having looked at copies in vain, the search rests for about ten times as long as that took.

_Kind = tuple[Needs, Replication | None, float]
"""A copy's needs, its task's options and its least seconds. The same nodes suit all copies of one kind."""


class CopyCoordinator(Protocol):
    """Knows which copies each replicated task should have, and what their outcomes mean."""

    def add_copies(self, block: Block, shape: CopyShape, now: float) -> bool:
        """Place copies of the first of these tasks, and maybe of the next ones. Tell whether any was placed."""

    def request_for(self, copy_id: int, now: float) -> CopyRequest:
        """Return what would be asked for a copy that took this one's place."""

    def copy_started(self, copy_id: int) -> None: ...

    def copy_ended(self, copy_id: int, value: bytes | None, failure: Failure | None, now: float) -> None: ...


class _IdleRooms:
    """The room that idle nodes have for copies that wait elsewhere, less what has been promised to such copies."""

    def __init__(self, chooser: NodeChooser, promised: Counter[str], now: float) -> None:
        self.nodes = {name: None for name, cores in chooser.idle_cores().items() if cores > promised[name]}
        self._chooser = chooser
        self._promised = promised
        self._now = now
        self._by_kind: dict[_Kind, dict[str, int]] = {}  # Nodes may have idle cores and no idle GPU for a whole run.

    def take(self, request: CopyRequest) -> str | None:
        """Return a node that could take this copy now, and promise it the room."""
        template = request.block.template
        kind = template.needs, template.replication, template.least_seconds
        if request.oversubscribed:
            return None
        if kind not in self._by_kind:
            self._by_kind[kind] = self._chooser.idle_room(request, self.nodes, self._promised, self._now)
        rooms = self._by_kind[kind]
        for name, room in rooms.items():
            if name in self.nodes and name not in request.sibling_nodes and name not in request.avoided_nodes:
                self._promised[name] += 1
                if self._promised[name] >= room:
                    del rooms[name]
                    del self.nodes[name]
                return name
        return None


class CopyPlacer:
    """Stands between the dispatcher's other parts and the coordinator of replicated tasks."""

    def __init__(
        self,
        coordinator: CopyCoordinator,
        children: Mapping[str, ChildRecord],
        queue: TaskQueue,
        table: PlacementTable,
        load_reports: LoadReports,
        policies: "PolicyRunner | None",
        router: "Router | None",
        clock: Callable[[], float],
    ) -> None:
        self.chooser = NodeChooser(children, router)
        self.wants_round = False  # Something has changed that may let a waiting task have a copy.
        self.alarm = math.inf  # A round is due then, even if nothing has changed.
        self._coordinator = coordinator
        self._children = children
        self._queue = queue
        self._table = table
        self._root = table.listener
        self._load_reports = load_reports
        self._policies = policies
        self.routes_by_tags = router is not None
        self._takes_back = not router or router.takes_back
        self._clock = clock
        self._movable: dict[str, dict[int, None]] = {}  # by node, the copies that are not known to have started
        self._withdrawing: dict[int, str] = {}  # by copy, the idle node for whose sake it is withdrawn
        self._await_loads_until = 0.0
        self._next_take_back = 0.0

    # From the coordinator, about the queue.

    def enqueue(self, block: Block, shape: CopyShape) -> None:
        """Let tasks wait for the copies that the shape tells of."""
        self._queue.push(replace(block, template=replace(block.template, needs=shape)))
        self.wants_round = True

    def dequeue(self, first: int, end: int) -> None:
        self._queue.remove(first, end)

    def waiting(self) -> Iterator[tuple[CopyShape, Block]]:
        """Yield each shape of replicated tasks that is next in the queue, with its first task."""
        for shape in self._queue.shapes():
            if type(shape) is CopyShape:
                yield shape, without_copy_shape(self._queue.peek_some(shape, 1))

    def drop_waiting(self, shape: CopyShape) -> list[Block]:
        return [without_copy_shape(block) for block in self._queue.pop_blocks(shape, self._queue.count(shape))]

    def watch(self, now: float) -> None:
        if now >= self.alarm:
            self.alarm = math.inf
            self.wants_round = True

    def nodes_changed(self) -> None:
        self.chooser.nodes_changed()
        self.wants_round = True

    # From the coordinator, about copies.

    def assign(self, copies: Block, choice: NodeChoice) -> None:
        """Hand down copies that are pinned to the chosen node."""
        self.adopt(copies, choice)
        self._table.assign(self.chooser.child_above(choice.node), copies)

    def adopt(self, copies: Block, choice: NodeChoice) -> None:
        """Count the room that copies take. An earlier root may have handed them down."""
        self.chooser.book(copies, choice.node)
        if choice.is_movable and self._takes_back:
            self._movable.setdefault(choice.node, {}).update(dict.fromkeys(range(copies.first, copies.end)))

    def forget(self, copy_id: int) -> None:
        """Free the room of a copy that has ended, or is about to be killed."""
        self._leave_in_place(copy_id)
        self.chooser.release(copy_id)
        self.wants_round = True

    def kill(self, copies: list[Span], cancellation: Cancellation) -> None:
        self._table.cancel(merge_spans(copies), cancellation)

    def release_cores(self, copy_ids: list[int]) -> None:
        self._table.release_cores([(id, id + 1) for id in copy_ids])
        self.wants_round = True

    # From the distributor.

    def begin_round(self) -> None:
        self.wants_round = False
        self.chooser.begin_round()

    def awaits_loads(self, now: float) -> bool:
        """Tell whether it is not yet known which nodes are idle. The managers are asked, if they have not been."""
        if not self._load_reports.are_on:
            self._load_reports.switch(True)
            self._await_loads_until = now + _REPORT_TIMEOUT
        if now >= self._await_loads_until:
            return False
        if any(child.is_ready and not child.load.knows_each_node() for child in self._children.values()):
            return True
        self._await_loads_until = now
        return False

    def serve_next(self, shape: CopyShape, now: float) -> bool:
        """Give the first tasks of this shape their turn, and tell whether they got any copy."""
        most = _LARGEST_COHORT
        if shape.stage == "new":  # A few tasks are spread over all nodes, since they may be slower than the last ones.
            most = min(most, math.ceil(self._queue.count(shape) * shape.missing_copies / self.chooser.node_count))
        head = self._queue.peek_some(shape, most)
        forbids_prefetch = False
        if self._policies:
            forbids_prefetch = self._policies.forbids_prefetch(self._queue, shape, self._children.values())
        self.chooser.begin_turn(self._queue.precedence(shape), forbids_prefetch)
        return self._coordinator.add_copies(without_copy_shape(head), shape, now)

    def take_back(self, now: float) -> None:
        """Withdraw the copies that wait on a busy node while another could start them, but no more than half."""
        if not self._movable:
            return
        if now < self._next_take_back:
            self.alarm = self._next_take_back
            return
        rooms = _IdleRooms(self.chooser, Counter(self._withdrawing.values()), now)
        if not rooms.nodes:
            return
        withdrawn: list[int] = []
        in_vain = 0
        for name in [name for name in self._movable if self.chooser.is_overloaded(name)]:
            movable = self._movable[name]
            most = len(withdrawn) + (len(movable) + 1) // 2
            # The newest copies are the likeliest to be waiting. One that has started ignores its withdrawal.
            for copy_id in reversed(movable):
                if len(withdrawn) == most or not rooms.nodes:
                    break
                request = self._coordinator.request_for(copy_id, now)
                # If the node has all that this copy needs, its task would choose the same node again, without end.
                is_held_up = self.chooser.is_overloaded(name, request.block.template.needs)
                if is_held_up and (target := rooms.take(request)):
                    self._withdrawing[copy_id] = target
                    withdrawn.append(copy_id)
                else:
                    in_vain += 1
        for copy_id in withdrawn:
            self._make_immovable(copy_id)
        self._table.cancel(spans_of_ids(withdrawn), WITHDRAWAL)
        if in_vain > DEPTH:
            self._next_take_back = now + in_vain * _PAUSE_PER_COPY

    def review_load_reports(self) -> None:
        """Have the nodes' loads reported while there are copies, and no longer. This is due once in each heartbeat."""
        are_needed = self.chooser.has_copies or any(self.waiting())
        if are_needed != self._load_reports.are_on:
            self._load_reports.switch(are_needed)
            self._await_loads_until = self._clock() + _REPORT_TIMEOUT

    def _leave_in_place(self, copy_id: int) -> None:
        """Make no further attempt to move a copy."""
        self._withdrawing.pop(copy_id, None)
        self._make_immovable(copy_id)

    def _make_immovable(self, copy_id: int) -> None:
        node = self.chooser.node_of(copy_id)
        if node in self._movable:
            self._movable[node].pop(copy_id, None)
            if not self._movable[node]:
                del self._movable[node]

    # From the placement table.

    def started(self, block: Block, first: int, end: int) -> None:
        if block.template.copy_of:
            for id in range(first, end):
                self._leave_in_place(id)
                self._coordinator.copy_started(id)
        else:
            self._root.started(block, first, end)

    def done(self, block: Block, first: int, end: int, values: list[bytes] | None) -> None:
        if block.template.copy_of:
            now = self._clock()
            self.chooser.note_successes(block.template.needs.only[0], end - first, now)
            for id in range(first, end):
                self._coordinator.copy_ended(id, values[id - first] if values else b"", None, now)
        else:
            self._root.done(block, first, end, values)

    def failed(
        self, block: Block, first: int, end: int, failure: Failure, cancellation: Cancellation | None, streak: int
    ) -> None:
        shape = block.template.needs
        if block.template.copy_of:
            for id in range(first, end):
                self._coordinator.copy_ended(id, None, failure, self._clock())
        # A task that has had copies is its coordinator's to end, even if it was cancelled while it waited for more.
        elif type(shape) is not CopyShape or shape.stage == "new":
            self._root.failed(without_copy_shape(block), first, end, failure, cancellation, streak)
