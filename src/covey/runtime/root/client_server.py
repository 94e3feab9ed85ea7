"""Serves the clients on the root's host, over a Unix socket that has no file and no port."""

import os
from collections.abc import Callable

import msgspec

from covey.core.events import ClientLeft, ClientSent, Event
from covey.model.client_messages import Closed, Refused, Reply, Request
from covey.system.channel import Channel, encode
from covey.system.loop import Loop
from covey.system.unix_listener import UnixListener

OWNER = 0
"""The number of the client that started the root. Its socket was made with the process, so it needs no token."""

_SUPERUSER = 0
_LAST_REPLIES_TIMEOUT = 30.0
_WRONG_KEY = "the run's root does not accept the file `key` in its directory, which has changed since the root started"
_decode = msgspec.msgpack.Decoder(list[Request]).decode


class ClientServer:
    """Numbers the clients, posts their requests as `ClientSent`, and carries their replies.

    A client's first message must be the run's token. Nothing that it sends is decoded before that.
    """

    def __init__(self, loop: Loop, token: Callable[[], bytes], post: Callable[[Event], None]) -> None:
        self._loop = loop
        self._token = token
        self._post = post
        self._channels: dict[int, Channel] = {}  # by client
        self._unauthenticated: set[int] = set()
        self._unsent: list[tuple[int, list[Reply]]] = []
        self._last_client = OWNER
        self._listener = UnixListener(loop, {_SUPERUSER, os.geteuid()}, self._on_accept)
        self.socket_name = self._listener.name

    def add_owner(self, fd: int, on_end: Callable[[], object]) -> None:
        """Serve the client that started the root, and call `on_end` when it has left."""

        def drop_owner() -> None:
            self._drop(OWNER)
            on_end()

        self._open_channel(OWNER, fd, drop_owner)

    def send(self, client: int, replies: list[Reply]) -> None:
        """Have the next `flush` send replies. A launcher in this process thus starts its tasks first."""
        self._unsent.append((client, replies))

    def flush(self) -> None:
        """Send the waiting replies to those clients that have not left."""
        if self._unsent:
            unsent, self._unsent = self._unsent, []
            for client, replies in unsent:
                if channel := self._channels.get(client):
                    channel.send(replies)

    def close(self) -> None:
        """Accept no more clients, let the others take their last replies, and disconnect them."""
        self._listener.close()
        self._loop.run_until(lambda: all(channel.flushed for channel in self._channels.values()), _LAST_REPLIES_TIMEOUT)
        for client, channel in self._channels.items():
            if client != OWNER:  # The owner waits for this process to end.
                channel.close()

    def _on_accept(self, fd: int) -> None:
        self._last_client += 1
        client = self._last_client
        self._unauthenticated.add(client)
        self._open_channel(client, fd, lambda: self._drop(client))

    def _open_channel(self, client: int, fd: int, on_end: Callable[[], object]) -> None:
        self._channels[client] = Channel(self._loop, fd, fd, lambda data: self._on_message(client, data), on_end)

    def _on_message(self, client: int, data: bytes) -> None:
        if client not in self._unauthenticated:
            self._post(ClientSent(client, _decode(data)))
        elif self._is_token(data):
            self._unauthenticated.remove(client)
            self._post(ClientSent(client, []))  # From this the root learns that the client is there.
        else:
            self._channels[client].send([Refused(_WRONG_KEY), Closed(_WRONG_KEY)])
            self._drop(client)

    def _is_token(self, data: bytes) -> bool:
        from hmac import compare_digest  # It loads OpenSSL, which a root with no client but its owner can do without.

        return compare_digest(data, encode(self._token()))

    def _drop(self, client: int) -> None:
        self._channels.pop(client).close()
        self._unauthenticated.discard(client)
        self._post(ClientLeft(client))
