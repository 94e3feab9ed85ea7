"""This module answers the audit with which a launcher's parent opens each session.

- A task that the audit does not claim, or claims in another epoch, is dropped from the queue, or killed if it runs.
- A claimed task that is not here may have ended, so its outcome is looked for in the node's journals, and reported.
- The reply comes last, and lists the claimed tasks that are still here. The parent takes all others to be lost.
"""

from msgspec.structs import replace

from covey.core.launcher.gang_reservations import GangReservations
from covey.core.launcher.slot_table import SlotTable
from covey.core.parent_link import ParentLink
from covey.core.task_queue import TaskQueue
from covey.model import tree_messages as m
from covey.model.id_ranges import RangeMap
from covey.model.journal_records import Finished
from covey.model.nodes import Node
from covey.model.task_spec import Block, Span


class AuditResponder:
    """Compares what one node has with what its parent expects."""

    def __init__(self, queue: TaskQueue, slots: SlotTable, gangs: GangReservations, parent: ParentLink) -> None:
        self.number = 0  # of the last audit
        self._queue = queue
        self._slots = slots
        self._gangs = gangs
        self._parent = parent

    def drop_unclaimed(self, audit: m.Audit) -> list[m.Claim]:
        """Begin an audit, and return its claims on tasks that are not here."""
        self.number = audit.number
        claims: RangeMap[int] = RangeMap()
        for first, end, epoch in audit.claims:
            claims.put(first, end, epoch)
        for block in list(self._queue):
            for first, end in _match(block, claims):
                self._queue.remove(first, end)
        for slot in self._slots.by_number.values():
            self._slots.ask_in(slot, [span for block in slot.blocks for span in _match(block, claims)], "disown")
        return list(claims)

    def reply(self, ended: list[Finished], node: Node) -> None:
        """Finish the audit, given the records of the claimed tasks that have ended."""
        for record in ended:
            if record.failure:
                self._parent.send(m.Failed(record.first, record.end, record.epoch, record.failure))
            else:
                self._parent.send(m.Done(record.first, record.end, record.epoch, record.values))
        blocks = list(self._queue)
        for slot in self._slots.by_number.values():
            blocks += [part for part, requests in slot.split_by_requests(slot.blocks) if "disown" not in requests]
            if slot.phase != "batch":
                started = slot.blocks[0]
                self._parent.report_started(started, started.first, started.end)
        self._parent.send(
            m.AuditReply(
                self.number,
                [replace(block, args=None, inputs=None) for block in blocks],
                [node],
                tuple(self._gangs.requests.values()),
                tuple(self._gangs.grants.values()),
            )
        )


def _match(block: Block, claims: RangeMap[int]) -> list[Span]:
    """Strike off the claims that this block answers, and return its tasks that are not claimed in its epoch."""
    unclaimed = claims.gaps(block.first, block.end)
    for first, end, epoch in claims.get(block.first, block.end):
        if epoch == block.epoch:
            claims.take(first, end)
        else:
            unclaimed.append((first, end))
    return unclaimed
