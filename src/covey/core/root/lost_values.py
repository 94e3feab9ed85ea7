"""Has a lost result made again, by the task that made it, once a task or a client has failed to load it.

- The root remembers nothing of a task that has ended. So it has the task's lineage read back from the journals, and
  the tasks concerned are PENDING meanwhile. One reading is under way at a time.
- A loss is reported with the reference that failed. If the task has a newer result by now, it does not run again.
- A task that is taken up again may lack its own inputs, so each reading goes one step further back.
"""

from collections import Counter
from collections.abc import Callable

from msgspec.structs import replace

from covey.core.events import Action, KeptChecked, Lineage, LineageRead, ReadLineage
from covey.core.root.clients import Clients
from covey.core.root.held_values import HeldValues
from covey.core.root.lifecycle import Lifecycle
from covey.core.task_table import DONE, TaskTable
from covey.model import client_messages as r
from covey.model.nodes import LOSSES
from covey.model.task_spec import Block, Failure
from covey.model.value_refs import extent_of

_REMEMBERED_LOSSES = 100_000

_Lineages = dict[int, Lineage]


class LostValues:
    """Collects the losses of a turn, and acts on them when their lineage has been read."""

    def __init__(
        self, tasks: TaskTable, lifecycle: Lifecycle, held: HeldValues, clients: Clients, actions: list[Action]
    ) -> None:
        self._tasks = tasks
        self._lifecycle = lifecycle
        self._held = held
        self._clients = clients
        self._actions = actions
        self._unread: list[tuple[int, Callable[[_Lineages], None]]] = []  # A task, and what to do with its lineage.
        self._being_read: list[tuple[int, Callable[[_Lineages], None]]] = []
        self._losses: Counter[tuple[int, int]] = Counter()  # By the task that has missed a result, and its maker.

    @property
    def is_busy(self) -> bool:
        return bool(self._unread or self._being_read)

    def on_input_lost(self, block: Block, failure: Failure) -> None:
        """Take back one task whose attempt could not load an input. That costs it no retry."""
        self._lifecycle.set_aside(block)
        self._unread.append((block.first, lambda lineages: self._readmit(block.first, failure, lineages)))

    def on_remake(self, request: r.Remake, client: int) -> None:
        self._unread.append((request.id, lambda lineages: self._serve_client(request, client, lineages)))

    def on_kept_checked(self, event: KeptChecked) -> None:
        self._held.on_kept(event.present)
        for id, value in event.absent.items():
            if not self._held.can_still_be_kept(id, value):
                self._expect_loss(id, value)

    def _expect_loss(self, id: int, value: bytes) -> None:
        def remake(lineages: _Lineages) -> None:
            if not self._held.can_still_be_kept(id, value):
                self._remake(lineages[id])

        self._unread.append((id, remake))

    def advance(self) -> None:
        if self._unread and not self._being_read:
            self._being_read, self._unread = self._unread, []
            self._actions.append(ReadLineage([id for id, _ in self._being_read]))

    def on_lineage_read(self, event: LineageRead) -> None:
        lineages = {}
        for lineage in event.lineages:  # The root's host may not see a launcher's latest records yet.
            id = lineage.block.first
            lineages[id] = replace(lineage, value=self._held.value_of(id) or lineage.value)
        steps, self._being_read = self._being_read, []
        for _, step in steps:
            step(lineages)

    def _remake(self, lineage: Lineage) -> None:
        """Take up a task that has succeeded. It is admitted once its own inputs have been looked at."""
        id = lineage.block.first
        if self._tasks.state(id) is DONE:
            self._held.on_remaking(id)
            self._lifecycle.set_aside(lineage.block)
            self._unread.append((id, lambda lineages: self._readmit(id, None, lineages)))

    def _readmit(self, id: int, failure: Failure | None, lineages: _Lineages) -> None:
        """Let a task that is set aside wait for its inputs, and take up the makers of those that are lost."""
        block = self._lifecycle.take_set_aside(id)
        if block is None:  # It has been cancelled.
            return
        submission = lineages[id].submission
        makers = [lineages[maker] for maker, _ in submission.inputs]
        missed = [maker for maker in makers if failure and maker.value == failure.lost_value]
        if failure and self._is_lost_too_often(id, missed[0].block.first if missed else 0):
            detail = f"could not load an input {LOSSES} times: {failure.detail}"
            self._lifecycle.fail(block, Failure("lost", detail, node=failure.node))
            return
        for maker in (*missed, *filter(self._is_known_to_be_gone, makers)):
            self._remake(maker)
        inputs = tuple((maker.block.first, self._present_value(maker)) for maker in makers)
        self._lifecycle.admit(block, replace(submission, inputs=inputs))

    def _is_lost_too_often(self, id: int, maker: int) -> bool:
        if len(self._losses) > _REMEMBERED_LOSSES:
            self._losses.clear()
        self._losses[id, maker] += 1
        return self._losses[id, maker] >= LOSSES

    def _is_known_to_be_gone(self, lineage: Lineage) -> bool:
        extent = extent_of(lineage.value or b"")
        return bool(extent and not extent.digest and not self._held.is_on_its_node(lineage.block.first))

    def _present_value(self, lineage: Lineage) -> bytes | None:
        return lineage.value if self._tasks.state(lineage.block.first) is DONE else None

    def _serve_client(self, request: r.Remake, client: int, lineages: _Lineages) -> None:
        """Have the client sent the task's next result, or its present one if that is newer than what it has."""
        id = request.id
        lineage = lineages[id]
        if lineage.value == request.value:
            self._remake(lineage)
        if client not in self._clients.collectors_of(id):
            self._clients.collect(id, id + 1, client)
        if self._tasks.state(id) is DONE:
            self._held.hold(id, client)
            if not self._held.is_being_kept(id):
                self._clients.on_ended(id, id + 1, None, [lineage.value] if lineage.value else None)
        elif self._tasks.has_ended(id):
            self._clients.on_ended(
                id, id + 1, Failure("lost", "its result was lost, and it did not succeed again"), None
            )
