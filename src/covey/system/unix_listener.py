"""A Unix socket that has no file and no port, and accepts only the processes of certain users."""

import os
import socket
from collections.abc import Callable, Container

from covey.system.loop import Loop
from covey.system.peers import peer_of

_BACKLOG = 4096


class UnixListener:
    """Listens under a `name`, by default a random one, in Linux's abstract namespace.

    A peer connects to `"\\0" + name`.
    Such a socket has no permissions, so the kernel is asked who each peer is. `on_accept` gets the descriptor of every
    connection from one of `users`, and owns it from then on. Other connections are closed.
    """

    def __init__(self, loop: Loop, users: Container[int], on_accept: Callable[[int], object], name: str = "") -> None:
        self._loop = loop
        self._users = users
        self._on_accept = on_accept
        self.name = name or f"covey-{os.urandom(12).hex()}"
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self._socket.bind("\0" + self.name)
        self._socket.listen(_BACKLOG)
        loop.on_readable(self._socket.fileno(), self._accept)

    def close(self) -> None:
        """Stop listening. Connections that were accepted stay open."""
        self._loop.forget(self._socket.fileno())
        self._socket.close()

    def _accept(self) -> None:
        try:
            connection, _ = self._socket.accept()
        except OSError:  # The peer has given up, or there is no descriptor left for it.
            return
        with connection:
            _, user = peer_of(connection)
            if user in self._users:
                self._on_accept(connection.detach())
