"""The links between a caller and an actor on different hosts. A run on one machine never loads this. See links.py.

A ZeroMQ socket's descriptor signals only changes, and a send may swallow one. So the loop's owner must call `receive`
before each wait, and all calls must come from its thread.
"""

from collections.abc import Callable
from typing import cast

import zmq

from covey.executors.actor.links import OnMessage
from covey.store.run_directory import RunDir
from covey.system import network
from covey.system.channel import encode
from covey.system.loop import Loop
from covey.system.network import Socket

_HEARTBEAT_MS = 5_000
_SILENCE_MS = 60_000


def keyed_socket(context: zmq.Context[Socket], kind: int, run: RunDir, name: str, is_server: bool) -> Socket:
    """Return one end of the links that have this name, which never drops a message for lack of room."""
    servers_key, clients_key = run.secret(f"server of {name}"), run.secret(f"client of {name}")
    if is_server:
        socket = network.curve_socket(context, kind, servers_key)
    else:
        socket = network.curve_socket(context, kind, clients_key, servers_key)
    socket.hwm = socket.linger = 0
    socket.handshake_ivl = 0  # An actor admits new callers only between its calls, however long those take.
    return socket


def _has_message(socket: Socket) -> bool:
    return bool(cast(int, socket.getsockopt(zmq.EVENTS)) & zmq.POLLIN)


class KeyedListener:
    """A ROUTER socket, and the handler that admits only those who have the clients' key for its name."""

    def __init__(self, run: RunDir, name: str) -> None:
        context = zmq.Context()
        self.handler = network.open_zap_handler(context)
        self.socket = keyed_socket(context, zmq.ROUTER, run, name, is_server=True)
        self._known = {network.public_key(run.secret(f"client of {name}"))}

    def admit(self) -> None:
        network.check_keys(self.handler, self._known)


class RemoteCaller:
    """An actor's end of the link to one caller on another host."""

    def __init__(self, socket: Socket, identity: bytes) -> None:
        self._socket = socket
        self._identity = identity

    def send(self, message: object) -> None:
        self._socket.send(self._identity, zmq.SNDMORE)
        self._socket.send(encode(message))

    def close(self) -> None:
        """Do nothing, since all callers share one socket."""


class RemoteListener:
    """Takes an actor's calls from other hosts, at `addresses`."""

    def __init__(self, loop: Loop, run: RunDir, name: str, on_message: Callable[[RemoteCaller, bytes], object]) -> None:
        self._listener = KeyedListener(run, name)
        self._on_message = on_message
        self._callers: dict[bytes, RemoteCaller] = {}
        self.addresses = network.bind(self._listener.socket, public=True)
        loop.on_readable(self._listener.socket.FD, self.receive)
        loop.on_readable(self._listener.handler.FD, self._listener.admit)
        self._listener.admit()

    def receive(self) -> None:
        socket = self._listener.socket
        while _has_message(socket):
            identity = socket.recv()
            if identity not in self._callers:
                self._callers[identity] = RemoteCaller(socket, identity)
            self._on_message(self._callers[identity], socket.recv())


class RemoteActor:
    """A caller's end of the link to an actor on another host. It never reconnects, since calls may be lost."""

    def __init__(
        self, loop: Loop, run: RunDir, name: str, address: str, on_message: OnMessage, on_end: Callable[[], object]
    ) -> None:
        self._loop = loop
        self._on_message = on_message
        self._on_end = on_end
        self._socket = keyed_socket(zmq.Context.instance(), zmq.DEALER, run, name, is_server=False)
        self._socket.reconnect_ivl = -1
        self._socket.heartbeat_ivl = _HEARTBEAT_MS
        self._socket.heartbeat_timeout = _SILENCE_MS
        self._monitor = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED)
        self._socket.connect(f"tcp://{address}")
        loop.on_readable(self._socket.FD, self.receive)
        loop.on_readable(self._monitor.FD, self._check_connection)
        loop.later(0, self._check_connection)

    def send(self, message: object) -> None:
        try:  # noqa: SIM105
            self._socket.send(encode(message), zmq.DONTWAIT)
        except zmq.Again:  # The connection has ended, as the monitor is about to say.
            pass

    def receive(self) -> None:
        socket = self._socket
        while not socket.closed and _has_message(socket):
            self._on_message(socket.recv())

    def close(self) -> None:
        if not self._socket.closed:
            self._loop.forget(self._socket.FD)
            self._loop.forget(self._monitor.FD)
            self._socket.disable_monitor()
            self._monitor.close(linger=0)
            self._socket.close()

    def _check_connection(self) -> None:
        if not self._socket.closed and self._monitor.poll(0):
            self.receive()
            self.close()
            self._on_end()
