"""The root's one way into the scheduler, for the tasks that are READY or RUNNING.

The dispatcher places every task and every copy. A replicated task also needs the replica coordinator, which turns it
into copies and their outcomes into one. This module spares the rest of the root that difference, and spares a run
without such tasks the coordinator's import.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from covey.core.manager.root_dispatcher import RootDispatcher
from covey.core.replay import ReplayedCopies
from covey.model.task_spec import Block, Span
from covey.model.tree_messages import Cancellation, DataspaceRequest, Printed

if TYPE_CHECKING:
    from covey.core.replication.coordinator import ReplicaCoordinator


class Scheduler:
    """The dispatcher, together with the replica coordinator once the run needs one."""

    def __init__(self, dispatcher: RootDispatcher, new_coordinator: "Callable[[], ReplicaCoordinator]") -> None:
        self._dispatcher = dispatcher
        self._new_coordinator = new_coordinator
        self._coordinator: ReplicaCoordinator | None = None

    @property
    def alarm(self) -> float:
        return min(self._dispatcher.alarm, self._coordinator.alarm) if self._coordinator else self._dispatcher.alarm

    def _need_coordinator(self) -> "ReplicaCoordinator":
        if self._coordinator is None:
            self._coordinator = self._new_coordinator()
        return self._coordinator

    # Orders.

    def enqueue(self, block: Block) -> None:
        if block.template.replication:
            self._need_coordinator().admit(block)
        else:
            self._dispatcher.enqueue(block)

    def recover(self, blocks: list[Block], copies: dict[int, ReplayedCopies]) -> None:
        """Take over tasks that an earlier root may have handed out. Those that no node has will fail as lost."""
        unconfirmed = [block for block in blocks if not block.template.replication]
        for block in blocks:
            if block.template.replication:
                unconfirmed += self._need_coordinator().restore(block, copies)
        self._dispatcher.begin_recovery(unconfirmed)

    def cancel(self, spans: list[Span], cancellation: Cancellation) -> None:
        """Ask for tasks back. Each comes back as a failed attempt with this cancellation, at once or later."""
        self._dispatcher.cancel(spans, cancellation)
        if self._coordinator:
            self._coordinator.cancel(spans, cancellation)

    def release_cores(self, spans: list[Span]) -> None:
        self._dispatcher.release_cores(spans)
        if self._coordinator:
            self._coordinator.release_cores(spans)

    def advance(self, now: float) -> bool:
        """Act on this turn's events, and return whether there may be more to do."""
        if self._dispatcher.is_recovering:
            self._dispatcher.try_finish_recovery()
        return self._coordinator is not None and self._coordinator.advance(now)

    # News.

    def on_nodes_changed(self) -> None:
        """Note that the run's nodes, or those that it may yet get, have changed."""
        if self._coordinator:
            self._coordinator.nodes_changed()

    def on_dataspace_request(self, request: DataspaceRequest, now: float) -> None:
        self._need_coordinator().dataspace_called(request, now)

    def attribute_output(self, message: Printed) -> Printed | None:
        """Return output under the id of the task that it belongs to, or None if it is from a copy that is not shown."""
        if self._coordinator is None:
            return message
        id = self._coordinator.task_behind(message.id)
        return replace(message, id=id) if id else None

    def task_behind(self, id: int) -> int | None:
        """Return the task that this id speaks for: itself, or that of a copy. A copy that is not shown gives None."""
        return self._coordinator.task_behind(id) if self._coordinator else id

    # Questions.

    def stranded_replicated_task(self) -> int | None:
        """Return a replicated task that the nodes that are left cannot finish, if there is one."""
        return self._coordinator.stranded_task() if self._coordinator else None

    def is_idle(self) -> bool:
        """Return whether no node has a task, and no replicated task is in a state to go on."""
        if self._dispatcher.has_placed_tasks:
            return False
        if self._coordinator is None:
            return True
        return bool(self._coordinator.stranded_task()) or not self._coordinator.has_tasks()

    def queued_spans(self) -> list[Span]:
        return self._dispatcher.queued_spans()

    def handed_out_spans(self) -> list[Span]:
        return self._dispatcher.placed_spans() + (self._coordinator.open_spans() if self._coordinator else [])
