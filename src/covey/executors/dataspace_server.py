"""Where the copies on a node call their dataspaces: a Unix socket that has no file, and serves only this user."""

import os
import socket
from collections import deque
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from covey.core.events import AnswerDataspaceCall, DataspaceCalled, StartBatch
from covey.model.dataspace_calls import DataspaceCall
from covey.system.channel import Channel
from covey.system.loop import Loop
from covey.system.peers import peer_of

_decode = msgspec.msgpack.Decoder(tuple[int, DataspaceCall]).decode


class DataspaceServer:
    def __init__(self, loop: Loop, node: str, post: Callable[[DataspaceCalled], object]) -> None:
        self._loop, self._node, self._post = loop, node, post
        self._askers: dict[int, deque[Channel]] = {}  # by copy, in the order of their calls
        self._name = f"covey-{os.urandom(12).hex()}"
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self._socket.bind("\0" + self._name)
        self._socket.listen(4096)
        loop.on_readable(self._socket.fileno(), self._on_knock)

    def introduce(self, order: StartBatch, cores: int) -> StartBatch:
        """Tell a process of a group where to call, and as whom. Those of a crowded group roam over all `cores`."""
        (block,), booking = order.blocks, order.booking
        template = block.template
        if not template.copies or not template.copies.size:
            return order
        env = dict(template.env) | {
            b"COVEY_SPACE": f"{block.first}:{template.plain}:{self._name}:{self._node}".encode()
        }
        if template.origin and template.origin.crowded:
            env.setdefault(b"OMP_NUM_THREADS", b"%d" % len(booking.cores))
            booking = replace(booking, cores=tuple(range(cores)))
        return replace(
            order, blocks=[replace(block, template=replace(template, env=tuple(env.items())))], booking=booking
        )

    def respond(self, action: AnswerDataspaceCall) -> None:
        if askers := self._askers.get(action.id):
            askers.popleft().send((action.position, action.value))
            if not askers:
                del self._askers[action.id]

    def _on_knock(self) -> None:
        try:
            line, _ = self._socket.accept()
        except OSError:  # The caller has given up.
            return
        with line:
            if peer_of(line)[1] == os.geteuid():
                fd = line.detach()
                channel: Channel = Channel(self._loop, fd, fd, lambda data: self._on_call(channel, data), self._sweep)

    def _on_call(self, channel: Channel, data: bytes) -> None:
        id, call = _decode(data)
        self._askers.setdefault(id, deque()).append(channel)
        self._post(DataspaceCalled(id, call))

    def _sweep(self) -> None:
        """A copy that was stopped in a call gets no answer to it."""
        if len(self._askers) > 4096:
            self._askers = {id: each for id, each in self._askers.items() if not all(c.closed for c in each)}
