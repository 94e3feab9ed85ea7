"""Where clients on the root's host come in: a Unix socket that has no file and no port."""

import os
import socket
from collections.abc import Callable
from hmac import compare_digest

import msgspec

from covey.core.events import ClientLeft, ClientSent, Event
from covey.model.client_messages import Reply, Request
from covey.system.channel import Channel, encode
from covey.system.loop import Loop
from covey.system.peers import peer_of

OWNER = 0
"""The client that started the root. Its socket was made with the process, so it needs no token."""

_decode = msgspec.msgpack.Decoder(list[Request]).decode


class ClientServer:
    def __init__(self, loop: Loop, token: bytes, post: Callable[[Event], None]) -> None:
        self._loop, self._token, self._post = loop, encode(token), post
        self._channels: dict[int, Channel] = {}
        self._strangers: set[int] = set()
        self._serial = OWNER
        self.name = f"covey-{os.urandom(12).hex()}"
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self._socket.bind("\0" + self.name)
        self._socket.listen(4096)
        loop.on_readable(self._socket.fileno(), self._on_knock)

    def admit(self, client: int, fd: int, on_end: Callable[[], object] = lambda: None) -> None:
        def leave() -> None:
            self._leave(client)
            on_end()

        self._channels[client] = Channel(self._loop, fd, fd, lambda data: self._on_message(client, data), leave)

    def _on_knock(self) -> None:
        try:
            line, _ = self._socket.accept()
        except OSError:  # The client has given up, or there is no descriptor left for it.
            return
        with line:
            if peer_of(line)[1] in (0, os.geteuid()):
                self._serial += 1
                self._strangers.add(self._serial)
                self.admit(self._serial, line.detach())

    def _on_message(self, client: int, data: bytes) -> None:
        if client not in self._strangers:
            self._post(ClientSent(client, _decode(data)))
        elif compare_digest(data, self._token):
            self._strangers.remove(client)
            self._post(ClientSent(client, []))
        else:
            self._leave(client)

    def _leave(self, client: int) -> None:
        self._channels.pop(client).close()
        self._strangers.discard(client)
        self._post(ClientLeft(client))

    def tell(self, client: int, replies: list[Reply]) -> None:
        if channel := self._channels.get(client):
            channel.send(replies)

    def close(self) -> None:
        """Let clients take their last replies."""
        self._loop.forget(self._socket.fileno())
        self._socket.close()
        self._loop.run_until(lambda: all(channel.flushed for channel in self._channels.values()), 30)
        for client, channel in self._channels.items():
            if client != OWNER:  # The owner waits for this process to end.
                channel.close()
