"""Answers the calls of one group's copies.

- Calls are numbered per process. The first arrival of a number takes effect, and is written before it is answered.
- Every later arrival gets the logged answer and changes nothing. So a call may be repeated at any time.
- A blocked call is not in the journal. After a restart, its launcher asks again.
- Blocked calls on one tag are served in the order of their arrival.
"""

import math
from collections.abc import Callable

from msgspec.structs import replace

from covey.core.dataspace import DataspaceEntry, DataspaceState
from covey.model.dataspace_calls import CallPosition, DataspaceCall
from covey.model.journal_records import CheckpointSaved, DataspaceCallApplied, Record
from covey.model.tree_messages import DataspaceReply, DataspaceRequest

_NAMED = 8  # blocked processes in a message


class _Blocked:
    def __init__(self, call: DataspaceCall, deadline: float) -> None:
        self.call, self.deadline = call, deadline
        self.askers: dict[int, DataspaceRequest] = {}  # by copy


class DataspaceService:
    def __init__(
        self,
        id: int,
        space: DataspaceState,
        era: int,
        write: Callable[[Record], object],
        send: Callable[[DataspaceReply], object],
    ) -> None:
        self.space = space
        self.alarm = math.inf
        self._id, self._era, self._write, self._send = id, era, write, send
        self._blocked: dict[int, _Blocked] = {}  # by rank
        self._queues: dict[str, dict[int, None]] = {}  # the ranks that wait for each tag

    def begin(self, asked: DataspaceRequest, rank: int, size: int) -> CallPosition:
        saved = self.space.logs[rank].saved
        position = saved.position if saved else CallPosition(rank, size)
        self._send(DataspaceReply(asked.id, asked.node, None, position, saved.state if saved else None))
        return position

    def checkpoint(self, asked: DataspaceRequest, before: CallPosition) -> bool:
        """Tell whether it is the process's newest. That of a copy which lags is of no use."""
        after, saved = replace(before, saves=before.saves + 1), self.space.logs[before.rank].saved
        newest = not saved or (after.number, after.saves) > (saved.position.number, saved.position.saves)
        if newest:
            self.space.save(record := CheckpointSaved(self._id, after, asked.call.value))
            self._write(record)
        self._send(DataspaceReply(asked.id, asked.node, before, after, b""))
        return newest

    def call(self, asked: DataspaceRequest, before: CallPosition, now: float) -> str | None:
        """If another copy has made a different call with this number, say how they differ."""
        rank, call = before.rank, asked.call
        entry, blocked = self.space.logs[rank].entries.get(before.number + 1), self._blocked.get(rank)
        if (earlier := entry or (blocked and blocked.call)) and (difference := _compare(call, earlier)):
            return f"its call {before.number + 1} was {difference}"
        if entry:
            self._answer(asked)
        elif blocked:
            blocked.askers[asked.id] = asked
        elif call.verb == "put" or call.tag in self.space.values:
            self._log(rank, call)
            self._answer(asked)
            while call.tag in self._queues and call.tag in self.space.values:
                self._unblock(next(iter(self._queues[call.tag])), expired=False)
        else:
            blocked = self._blocked[rank] = _Blocked(call, math.inf if call.timeout is None else now + call.timeout)
            blocked.askers[asked.id] = asked
            self._queues.setdefault(call.tag, {})[rank] = None
            self.alarm = min(self.alarm, blocked.deadline)
        return None

    def forget(self, rank: int, copy: int) -> None:
        """The call itself stands, for the copy's successor to find."""
        if blocked := self._blocked.get(rank):
            blocked.askers.pop(copy, None)

    def has_more(self, rank: int, number: int) -> bool:
        """Whether some copy of this process has made a later call."""
        return number < self.space.logs[rank].end or rank in self._blocked

    def expire(self, now: float) -> None:
        for rank in [rank for rank, blocked in self._blocked.items() if blocked.deadline <= now]:
            self._unblock(rank, expired=True)
        self.alarm = min((blocked.deadline for blocked in self._blocked.values()), default=math.inf)

    def deadlock(self, unfinished: int) -> str | None:
        if not unfinished or len(self._blocked) < unfinished:
            return None
        if any(blocked.deadline < math.inf for blocked in self._blocked.values()):
            return None
        waits = [f"rank {rank} in {self._blocked[rank].call}" for rank in sorted(self._blocked)]
        more = f", and {len(waits) - _NAMED} more" if len(waits) > _NAMED else ""
        return f"every process that is left is blocked: {', '.join(waits[:_NAMED])}{more}"

    def _log(self, rank: int, call: DataspaceCall, expired: bool = False) -> None:
        self.space.apply(record := DataspaceCallApplied(self._id, rank, self._era, call, expired))
        self._write(record)

    def _unblock(self, rank: int, expired: bool) -> None:
        blocked = self._blocked.pop(rank)
        queue = self._queues[blocked.call.tag]
        del queue[rank]
        if not queue:
            del self._queues[blocked.call.tag]
        self._log(rank, blocked.call, expired)
        for asked in blocked.askers.values():
            self._answer(asked)

    def _answer(self, asked: DataspaceRequest) -> None:
        before = asked.position
        assert before
        log, number = self.space.logs[before.rank], before.number + 1
        after = CallPosition(before.rank, before.size, number, log.era_at(number), before.saves)
        self._send(DataspaceReply(asked.id, asked.node, before, after, log.entries[number].answer))


def _compare(call: DataspaceCall, earlier: DataspaceCall | DataspaceEntry) -> str | None:
    if (call.verb, call.tag) != (earlier.verb, earlier.tag):
        return f"{call}, and another copy's was {earlier.verb}({earlier.tag})"
    if call.digest != earlier.digest:
        return f"{call} with another value than that of another copy"
    return None
