"""A launcher's account of the copies that call their group's dataspace.

It keeps each copy's position, so that a program can make every call from a new process. One call of a copy is on
its way at a time. That one is asked again after each audit, since it or its answer may have been lost.
"""

from collections import deque
from collections.abc import Callable

import msgspec

from covey.core.events import Respond
from covey.model.calls import Call, Position
from covey.model.messages import Answered, Asked
from covey.model.tasks import Block


class _Caller:
    def __init__(self, epoch: int) -> None:
        self.epoch = epoch
        self.position: Position | None = None
        self.restored: bytes | None = None
        self.calls: deque[Call] = deque()


class Callers:
    def __init__(self, node: str, send: Callable[[Asked], object], respond: Callable[[Respond], object]) -> None:
        self._node, self._send, self._respond = node, send, respond
        self._callers: dict[int, _Caller] = {}

    def add(self, block: Block) -> None:
        self._callers[block.first] = _Caller(block.epoch)

    def remove(self, id: int) -> Position | None:
        caller = self._callers.pop(id, None)
        return caller.position if caller else None

    def seal(self, id: int, value: bytes) -> bytes:
        """A copy's result, with the position at which it ended."""
        return msgspec.msgpack.encode((self.remove(id), value))

    def call(self, id: int, call: Call) -> None:
        if caller := self._callers.get(id):
            caller.calls.append(call)
            if len(caller.calls) == 1:
                self._ask(id, caller)

    def answered(self, message: Answered) -> None:
        caller = self._callers.get(message.id)
        if caller and caller.calls and caller.position == message.before:
            caller.position = message.after
            if message.before is None:
                caller.restored = message.value
            else:
                caller.calls.popleft()
                self._respond(Respond(message.id, message.after, message.value))
            self._ask(message.id, caller)

    def ask_again(self) -> None:
        for id, caller in self._callers.items():
            self._ask(id, caller)

    def _ask(self, id: int, caller: _Caller) -> None:
        while caller.position and caller.calls and caller.calls[0].verb == "begin":
            caller.calls.popleft()
            self._respond(Respond(id, caller.position, caller.restored))
        if caller.calls:
            call = caller.calls[0] if caller.position else Call("begin")
            self._send(Asked(id, caller.epoch, self._node, call, caller.position))


def unseal(data: bytes) -> tuple[Position | None, bytes]:
    return msgspec.msgpack.decode(data, type=tuple[Position | None, bytes])
