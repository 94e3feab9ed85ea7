"""This module takes the dataspace calls of groups' copies, and deals with the copies that lag or diverge.

- A copy whose call differs from the logged one, or that has had answers which the log has lost, is dismissed.
- A copy is too far behind if the leader can do the work between two checkpoints before it gets to the last one, or if
  it holds back too much of the log. It is dismissed, and its successor starts from the checkpoint.
- A rank's log is kept only as far back as its checkpoint or its slowest copy, whichever is earlier.
"""

import math
from collections.abc import Callable, Iterable

from covey.core.replication.copy_table import CopyTable
from covey.core.replication.dataspace_service import DataspaceService
from covey.core.replication.state import SPARE, Copy, Rank, ReplicatedTask
from covey.model import limits
from covey.model.dataspace_calls import CallPosition
from covey.model.tree_messages import DataspaceRequest

LAG = 10.0
"""Seconds that a copy has, at the least, to reach a checkpoint that another has made."""


def has_sound_history(copy: Copy, position: CallPosition) -> bool:
    """Tell whether a copy at this position has had the very answers that its rank's log holds."""
    assert copy.task.dataspace
    return position.rank == copy.rank and copy.task.dataspace.log_of(copy.rank).leads_to(position)


class GroupCalls:
    """Passes calls on to each group's DataspaceService, and keeps track of how far each copy has come."""

    def __init__(self, copies: CopyTable, on_divergence: Callable[[Copy, str, float], None]) -> None:
        self.alarm = math.inf  # when a blocked call, or a copy that lags, may next run out of time
        self._copies = copies
        self._on_divergence = on_divergence

    def handle(self, copy: Copy, request: DataspaceRequest, now: float) -> None:
        dataspace = copy.task.dataspace
        assert dataspace
        position = request.position
        if position is None:
            self._begin(copy, dataspace, request)
            return
        if not has_sound_history(copy, position) or position.number < dataspace.log_of(copy.rank).base:
            self._copies.dismiss(copy)
            return
        rank = copy.task.ranks[copy.rank]
        copy.note_progress(position.number, dataspace.log_of(rank.number).checkpoint_number)
        if request.call.verb == "checkpoint":
            self._checkpoint(rank, dataspace, request, position, now)
        else:
            self._call(copy, dataspace, request, position, now)
        self._trim_log(rank, dataspace)

    def expire(self, tasks: Iterable[ReplicatedTask], now: float) -> None:
        """Dismiss the copies that have not caught up in time, and answer the calls whose time has run out."""
        self.alarm = math.inf
        for task in tasks:
            if not task.dataspace:
                continue
            for copy in task.all_copies():
                if copy.deadline <= now:
                    task.ranks[copy.rank].avoid(copy.node)
                    self._copies.dismiss(copy)
                else:
                    self.alarm = min(self.alarm, copy.deadline)
            task.dataspace.expire(now)
            self.alarm = min(self.alarm, task.dataspace.alarm)

    def _begin(self, copy: Copy, dataspace: DataspaceService, request: DataspaceRequest) -> None:
        if copy.rank == SPARE:
            copy.wait_for_rank(request)
            return
        position = dataspace.begin(request, copy.rank, len(copy.task.ranks))
        if copy.calls_made is None:  # Otherwise the request is a repeat, and the copy may have had the first answer.
            copy.note_progress(position.number, None)

    def _checkpoint(
        self, rank: Rank, dataspace: DataspaceService, request: DataspaceRequest, position: CallPosition, now: float
    ) -> None:
        if not dataspace.checkpoint(request, position):
            return
        deadline = now + max(LAG, rank.note_checkpoint(now))
        for copy in rank.copies.values():
            if copy.is_behind(position.number):
                copy.hurry(deadline)
                self.alarm = min(self.alarm, deadline)

    def _call(
        self, copy: Copy, dataspace: DataspaceService, request: DataspaceRequest, position: CallPosition, now: float
    ) -> None:
        rank = copy.task.ranks[copy.rank]
        if position.number == dataspace.log_of(rank.number).end:
            if rank.votes:
                self._on_divergence(copy, f"it went on with {request.call} where another copy had ended", now)
                return
            rank.note_advance()
        if difference := dataspace.divergence(request.call, position):
            self._on_divergence(copy, difference, now)
            return
        dataspace.call(request, position, now)
        self.alarm = min(self.alarm, dataspace.alarm)

    def _trim_log(self, rank: Rank, dataspace: DataspaceService) -> None:
        log = dataspace.log_of(rank.number)
        checkpoint = log.checkpoint_number
        if checkpoint is None or checkpoint <= log.base:
            return
        if log.size > limits.LOG_BYTES:
            for copy in [copy for copy in rank.copies.values() if copy.is_behind(checkpoint)]:
                self._copies.dismiss(copy)
        positions = [copy.calls_made for copy in rank.copies.values() if copy.calls_made is not None]
        log.trim(min(positions, default=checkpoint))
