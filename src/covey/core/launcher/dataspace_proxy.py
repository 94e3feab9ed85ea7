"""This module passes the dataspace calls of the copies on one node up to the root, and their answers back.

- It keeps each copy's position, so that a program can make every call from a new process.
- One call of a copy is on its way at a time. That one is sent again after each audit, as it or its answer may be lost.
"""

from collections import deque
from collections.abc import Callable

from covey.core.events import AnswerDataspaceCall
from covey.model.dataspace_calls import CallPosition, DataspaceCall, pack_final_result
from covey.model.task_spec import Block
from covey.model.tree_messages import DataspaceReply, DataspaceRequest


class _Caller:
    """A running copy of a group's process."""

    def __init__(self, epoch: int) -> None:
        self.epoch = epoch
        self.position: CallPosition | None = None  # until the root has answered its `begin`
        self.restored: bytes | None = None  # the checkpoint that it goes on from
        self.calls: deque[DataspaceCall] = deque()  # The first is on its way.


class DataspaceProxy:
    """Stands for the dataspaces of all groups on one node."""

    def __init__(
        self, node: str, send: Callable[[DataspaceRequest], object], answer: Callable[[AnswerDataspaceCall], object]
    ) -> None:
        self._node = node
        self._send = send
        self._answer = answer
        self._callers: dict[int, _Caller] = {}  # by id

    def add_copy(self, block: Block) -> None:
        self._callers[block.first] = _Caller(block.epoch)

    def remove_copy(self, id: int) -> None:
        self._callers.pop(id, None)

    def finish_copy(self, id: int, result: bytes) -> bytes:
        """Remove a copy that has succeeded, and return its result together with the position at which it ended."""
        caller = self._callers.pop(id, None)
        return pack_final_result(caller.position if caller else None, result)

    def call(self, id: int, call: DataspaceCall) -> None:
        if caller := self._callers.get(id):
            caller.calls.append(call)
            if len(caller.calls) == 1:
                self._send_next(id, caller)

    def accept_reply(self, reply: DataspaceReply) -> None:
        """Pass an answer on, unless it repeats an earlier one."""
        caller = self._callers.get(reply.id)
        if not caller or not caller.calls or caller.position != reply.before:
            return
        caller.position = reply.after
        if reply.before is None:
            caller.restored = reply.value
        else:
            caller.calls.popleft()
            self._answer(AnswerDataspaceCall(reply.id, reply.after, reply.value))
        self._send_next(reply.id, caller)

    def send_again(self) -> None:
        """Repeat every call that is on its way."""
        for id, caller in self._callers.items():
            self._send_next(id, caller)

    def _send_next(self, id: int, caller: _Caller) -> None:
        """Send a copy's oldest call. Only its first `begin` goes to the root, and that one precedes any other call."""
        while caller.position and caller.calls and caller.calls[0].verb == "begin":
            caller.calls.popleft()
            self._answer(AnswerDataspaceCall(id, caller.position, caller.restored))
        if caller.calls:
            call = caller.calls[0] if caller.position else DataspaceCall("begin")
            self._send(DataspaceRequest(id, caller.epoch, self._node, call, caller.position))
