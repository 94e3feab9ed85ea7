"""A launcher's account of the copies that call their group's dataspace.

It keeps each copy's position, so that a program can make every call from a new process. One call of a copy is on
its way at a time. That one is asked again after each audit, since it or its answer may have been lost.
"""

from collections import deque
from collections.abc import Callable

from covey.core.events import AnswerDataspaceCall
from covey.model.dataspace_calls import CallPosition, DataspaceCall, pack_final_result
from covey.model.task_spec import Block
from covey.model.tree_messages import DataspaceReply, DataspaceRequest


class _Caller:
    def __init__(self, epoch: int) -> None:
        self.epoch = epoch
        self.position: CallPosition | None = None
        self.restored: bytes | None = None
        self.calls: deque[DataspaceCall] = deque()


class DataspaceProxy:
    def __init__(
        self, node: str, send: Callable[[DataspaceRequest], object], respond: Callable[[AnswerDataspaceCall], object]
    ) -> None:
        self._node, self._send, self._respond = node, send, respond
        self._callers: dict[int, _Caller] = {}

    def add(self, block: Block) -> None:
        self._callers[block.first] = _Caller(block.epoch)

    def remove(self, id: int) -> CallPosition | None:
        caller = self._callers.pop(id, None)
        return caller.position if caller else None

    def seal(self, id: int, value: bytes) -> bytes:
        """A copy's result, with the position at which it ended."""
        return pack_final_result(self.remove(id), value)

    def call(self, id: int, call: DataspaceCall) -> None:
        if caller := self._callers.get(id):
            caller.calls.append(call)
            if len(caller.calls) == 1:
                self._ask(id, caller)

    def answered(self, message: DataspaceReply) -> None:
        caller = self._callers.get(message.id)
        if caller and caller.calls and caller.position == message.before:
            caller.position = message.after
            if message.before is None:
                caller.restored = message.value
            else:
                caller.calls.popleft()
                self._respond(AnswerDataspaceCall(message.id, message.after, message.value))
            self._ask(message.id, caller)

    def ask_again(self) -> None:
        for id, caller in self._callers.items():
            self._ask(id, caller)

    def _ask(self, id: int, caller: _Caller) -> None:
        while caller.position and caller.calls and caller.calls[0].verb == "begin":
            caller.calls.popleft()
            self._respond(AnswerDataspaceCall(id, caller.position, caller.restored))
        if caller.calls:
            call = caller.calls[0] if caller.position else DataspaceCall("begin")
            self._send(DataspaceRequest(id, caller.epoch, self._node, call, caller.position))
