"""Carries the connections of shims on other hosts to the server.

A launcher on such a host starts a proxy (`main`), which listens on the socket that the server has on its own host.
The server runs a gateway in a thread (`open_gateway`), which opens a connection to the server for each of the proxy's.

All connections of one proxy share one encrypted link. On it, a connection's number alone announces a new connection.
The number with some bytes carries data, and the number with no bytes ends the connection.
"""

import itertools
import math
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress

import zmq

from covey.model.nodes import ROOT
from covey.slurm_compat.install import ShimFolder
from covey.store.run_directory import RunDir
from covey.system import log
from covey.system.network import Socket, bind, check_keys, choose_address, curve_socket, open_zap_handler, public_key
from covey.system.peers import peer_of

# These labels of the run's secrets are stored, and must stay.
_GATEWAY_SECRET = "gateway"
_PROXY_SECRET = "branch"

_ADDRESS_FILE = "gateway"
_ADDRESS_CHECK_SECONDS = 2
_CHUNK = 1 << 16

_Key = tuple[bytes, ...]
"""The frames that identify a connection on the link: its number, and at the gateway the proxy's identity before it."""


class _Multiplexer:
    """Copies bytes between the link and many local connections. Its owner polls `poller`, and reads the link."""

    def __init__(self, link: Socket) -> None:
        link.sndhwm = link.rcvhwm = 0
        self.link = link
        self.poller = zmq.Poller()
        self.poller.register(link, zmq.POLLIN)
        self._connections: dict[_Key, socket.socket] = {}
        self._keys: dict[int, _Key] = {}  # by descriptor
        self._unsent: dict[_Key, bytearray] = {}

    def add(self, key: _Key, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._connections[key] = connection
        self._keys[connection.fileno()] = key
        self._unsent[key] = bytearray()
        self.poller.register(connection.fileno(), zmq.POLLIN)

    def on_link_data(self, key: _Key, data: bytes) -> None:
        """Queue bytes from the link for a local connection, or close it if there are none."""
        if key not in self._connections:
            return
        if data:
            self._unsent[key] += data
            self.poller.modify(self._connections[key].fileno(), zmq.POLLIN | zmq.POLLOUT)
        else:
            self._drop(key)

    def on_connection_ready(self, fd: int, events: int) -> None:
        """Write queued bytes to a local connection, or else pass what it has sent to the link."""
        key = self._keys.get(fd)
        if key is None:
            return
        try:
            if self._unsent[key] and events == zmq.POLLOUT:
                self._flush(key)
                return
            data = self._connections[key].recv(_CHUNK)
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        self.link.send_multipart([*key, data])
        if not data:
            self._drop(key)

    def close(self) -> None:
        for key in list(self._connections):
            self._drop(key)
        self.link.close(linger=0)

    def _flush(self, key: _Key) -> None:
        connection = self._connections[key]
        unsent = self._unsent[key]
        del unsent[: connection.send(unsent, socket.MSG_NOSIGNAL)]
        if not unsent:
            self.poller.modify(connection.fileno(), zmq.POLLIN)

    def _drop(self, key: _Key) -> None:
        with self._connections.pop(key) as connection:
            self.poller.unregister(connection.fileno())
            del self._keys[connection.fileno()]
            del self._unsent[key]


# The gateway, in the server's process.


def open_gateway(run: RunDir) -> None:
    """Publish an address for proxies in the run directory, and serve them from a new thread."""
    context = zmq.Context()
    folder = ShimFolder(run)
    guard = open_zap_handler(context)
    multiplexer = _Multiplexer(curve_socket(context, zmq.ROUTER, run.secret(_GATEWAY_SECRET)))
    multiplexer.poller.register(guard, zmq.POLLIN)
    allowed_keys = [public_key(run.secret(_PROXY_SECRET))]
    # The second line tells proxies of a new gateway even if that has the last one's port.
    folder.write(_ADDRESS_FILE, f"{bind(multiplexer.link, public=True)}\n{time.time()}".encode())

    def serve() -> None:
        while True:
            for source, events in multiplexer.poller.poll():
                if source is guard:
                    check_keys(guard, allowed_keys)
                elif source is multiplexer.link:
                    _receive_from_proxy(multiplexer, folder)
                else:
                    multiplexer.on_connection_ready(source, events)

    threading.Thread(target=serve, daemon=True).start()


def _receive_from_proxy(multiplexer: _Multiplexer, folder: ShimFolder) -> None:
    proxy, number, *data = multiplexer.link.recv_multipart()
    if data:
        multiplexer.on_link_data((proxy, number), data[0])
    else:
        connection = socket.socket(socket.AF_UNIX)
        connection.connect("\0" + folder.socket_name)
        multiplexer.add((proxy, number), connection)


# The proxy, which is a process of its own.


def main() -> None:
    """Serve this host's shims until the launcher that has started this process ends, or a root comes to the host."""
    log.begin("slurm-proxy")
    run = RunDir(sys.argv[1])
    folder = ShimFolder(run)
    context = zmq.Context()
    listener = folder.claim_socket()
    listener.listen(4096)
    numbers = itertools.count()
    while not _has_root_here(run):  # A new server has a new gateway, and so needs a new link.
        published = _read_address_file(folder)
        addresses = published.partition("\n")[0]
        address = choose_address(addresses, near=False) if addresses else None
        if not address:
            time.sleep(0.05)
            continue
        link = curve_socket(context, zmq.DEALER, run.secret(_PROXY_SECRET), run.secret(_GATEWAY_SECRET))
        multiplexer = _Multiplexer(link)
        multiplexer.poller.register(listener.fileno(), zmq.POLLIN)
        link.connect(f"tcp://{address}")
        while _read_address_file(folder) == published and not _has_root_here(run):
            _serve_for_a_while(multiplexer, listener, numbers)
        multiplexer.close()


def _has_root_here(run: RunDir) -> bool:
    """Return whether the run has been resumed on this host, where its server then needs the socket."""
    _, root = run.latest(ROOT)
    return bool(root and root.process.is_on_this_host)


def _read_address_file(folder: ShimFolder) -> str:
    with suppress(OSError), open(folder / _ADDRESS_FILE) as file:
        return file.read()
    return ""


def _serve_for_a_while(multiplexer: _Multiplexer, listener: socket.socket, numbers: Iterator[int]) -> None:
    deadline = time.monotonic() + _ADDRESS_CHECK_SECONDS
    while (seconds_left := deadline - time.monotonic()) > 0:
        for source, events in multiplexer.poller.poll(math.ceil(1000 * seconds_left)):
            if source is multiplexer.link:
                number, data = multiplexer.link.recv_multipart()
                multiplexer.on_link_data((number,), data)
            elif source == listener.fileno():
                _accept(multiplexer, listener, next(numbers))
            else:
                multiplexer.on_connection_ready(source, events)


def _accept(multiplexer: _Multiplexer, listener: socket.socket, number: int) -> None:
    """Take a new connection and announce it to the gateway, unless it is another user's."""
    connection, _ = listener.accept()
    _, uid = peer_of(connection)
    if uid != os.geteuid():
        connection.close()
        return
    key = (b"%d" % number,)
    multiplexer.add(key, connection)
    multiplexer.link.send_multipart(key)
