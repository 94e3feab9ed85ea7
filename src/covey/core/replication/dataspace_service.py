"""This module answers the calls that the copies of one group make to its dataspace.

- Calls are numbered for each rank. The first arrival of a number takes effect, and is written before it is answered.
- Every later arrival gets the logged answer and changes nothing. So a call may be repeated at any time.
- A blocked call is not in the journal. After a restart, its launcher asks again.
- Blocked calls on one tag are served in the order of their arrival.
"""

import math
from collections.abc import Callable

from msgspec.structs import replace

from covey.core.dataspace import CallLog, DataspaceEntry, DataspaceState
from covey.model.dataspace_calls import CallPosition, DataspaceCall
from covey.model.journal_records import CheckpointSaved, DataspaceCallApplied, Record
from covey.model.tree_messages import DataspaceReply, DataspaceRequest

_RANKS_NAMED = 8  # in the message about a deadlock


class _BlockedCall:
    """A `get` or `read` that waits for its tag to have a value, with the copies that have made it."""

    def __init__(self, call: DataspaceCall, deadline: float) -> None:
        self.call = call
        self.deadline = deadline
        self.requests: dict[int, DataspaceRequest] = {}  # by copy


class DataspaceService:
    """One group's dataspace, with the calls that are blocked on it."""

    def __init__(
        self,
        task_id: int,
        state: DataspaceState,
        incarnation: int,
        write: Callable[[Record], object],
        send: Callable[[DataspaceReply], object],
    ) -> None:
        self.alarm = math.inf  # when a blocked call may next run out of time
        self._task_id = task_id
        self._state = state
        self._incarnation = incarnation
        self._write = write
        self._send = send
        self._blocked: dict[int, _BlockedCall] = {}  # by rank
        self._waiting_ranks: dict[str, dict[int, None]] = {}  # by tag

    def log_of(self, rank: int) -> CallLog:
        return self._state.logs[rank]

    def begin(self, request: DataspaceRequest, rank: int, size: int) -> CallPosition:
        """Tell a new copy its rank and the checkpoint to go on from, and return the position that this gives it."""
        checkpoint = self.log_of(rank).checkpoint
        position = checkpoint.position if checkpoint else CallPosition(rank, size)
        self._send(DataspaceReply(request.id, request.node, None, position, checkpoint.state if checkpoint else None))
        return position

    def checkpoint(self, request: DataspaceRequest, before: CallPosition) -> bool:
        """Keep a checkpoint if it is its rank's newest, and tell whether it is. A lagging copy's is of no use."""
        after = replace(before, checkpoints=before.checkpoints + 1)
        last = self.log_of(before.rank).checkpoint
        is_newest = not last or (after.number, after.checkpoints) > (last.position.number, last.position.checkpoints)
        if is_newest:
            record = CheckpointSaved(self._task_id, after, request.call.value)
            self._state.save(record)
            self._write(record)
        self._send(DataspaceReply(request.id, request.node, before, after, b""))
        return is_newest

    def divergence(self, call: DataspaceCall, before: CallPosition) -> str | None:
        """If another copy has made a different call with this number, say how they differ."""
        number = before.number + 1
        earlier: DataspaceCall | DataspaceEntry | None = self.log_of(before.rank).entries.get(number)
        if earlier is None and before.rank in self._blocked:
            earlier = self._blocked[before.rank].call
        if earlier is None:
            return None
        if (call.verb, call.tag) != (earlier.verb, earlier.tag):
            return f"its call {number} was {call}, and another copy's was {earlier.verb}({earlier.tag})"
        if call.digest != earlier.digest:
            return f"its call {number} was {call} with another value than that of another copy"
        return None

    def call(self, request: DataspaceRequest, before: CallPosition, now: float) -> None:
        """Answer a `put`, `get` or `read` that does not diverge, or block it."""
        rank, call = before.rank, request.call
        if before.number < self.log_of(rank).end:
            self._answer(request)
        elif rank in self._blocked:
            self._blocked[rank].requests[request.id] = request
        elif call.verb == "put" or call.tag in self._state.values:
            self._apply(rank, call, expired=False)
            self._answer(request)
            while call.tag in self._waiting_ranks and call.tag in self._state.values:
                self._unblock(next(iter(self._waiting_ranks[call.tag])), expired=False)
        else:
            self._block(rank, request, now)

    def forget_copy(self, rank: int, copy_id: int) -> None:
        """Answer this copy no more. A call that it is blocked in stands, for its successor to find."""
        if blocked := self._blocked.get(rank):
            blocked.requests.pop(copy_id, None)

    def has_calls_after(self, rank: int, number: int) -> bool:
        """Tell whether some copy of this rank has made a later call than this one."""
        return number < self.log_of(rank).end or rank in self._blocked

    def expire(self, now: float) -> None:
        """Answer the blocked calls whose time has run out."""
        for rank in [rank for rank, blocked in self._blocked.items() if blocked.deadline <= now]:
            self._unblock(rank, expired=True)
        self.alarm = min((blocked.deadline for blocked in self._blocked.values()), default=math.inf)

    def deadlock(self, unfinished_ranks: int) -> str | None:
        """Describe the deadlock, if all the unfinished ranks are blocked with no timeout."""
        if not unfinished_ranks or len(self._blocked) < unfinished_ranks:
            return None
        if any(blocked.deadline < math.inf for blocked in self._blocked.values()):
            return None
        waits = [f"rank {rank} in {self._blocked[rank].call}" for rank in sorted(self._blocked)]
        more = f", and {len(waits) - _RANKS_NAMED} more" if len(waits) > _RANKS_NAMED else ""
        return f"every process that is left is blocked: {', '.join(waits[:_RANKS_NAMED])}{more}"

    def _apply(self, rank: int, call: DataspaceCall, expired: bool) -> None:
        record = DataspaceCallApplied(self._task_id, rank, self._incarnation, call, expired)
        self._state.apply(record)
        self._write(record)

    def _block(self, rank: int, request: DataspaceRequest, now: float) -> None:
        call = request.call
        blocked = self._blocked[rank] = _BlockedCall(call, math.inf if call.timeout is None else now + call.timeout)
        blocked.requests[request.id] = request
        self._waiting_ranks.setdefault(call.tag, {})[rank] = None
        self.alarm = min(self.alarm, blocked.deadline)

    def _unblock(self, rank: int, expired: bool) -> None:
        blocked = self._blocked.pop(rank)
        waiting = self._waiting_ranks[blocked.call.tag]
        del waiting[rank]
        if not waiting:
            del self._waiting_ranks[blocked.call.tag]
        self._apply(rank, blocked.call, expired)
        for request in blocked.requests.values():
            self._answer(request)

    def _answer(self, request: DataspaceRequest) -> None:
        """Send the logged answer to a call."""
        before = request.position
        assert before
        log = self.log_of(before.rank)
        number = before.number + 1
        after = CallPosition(before.rank, before.size, number, log.incarnation_at(number), before.checkpoints)
        self._send(DataspaceReply(request.id, request.node, before, after, log.entries[number].answer))
