"""A link to one data server, over which this process asks and waits. data/server.py is the other end."""

import threading
from collections import deque
from collections.abc import Iterator
from time import monotonic, sleep
from typing import Any

import msgspec
import zmq

from covey.model.errors import RunError
from covey.store.run_directory import RunDir
from covey.system.channel import encode
from covey.system.network import Socket, choose_address, curve_socket

CHUNK_BYTES = 2 << 20

_CHUNKS_UNDER_WAY = 3  # One is being encrypted while another is being decrypted.
_POLL_SECONDS = 0.005
_LONGEST_REDIAL_MS = 60_000


class ServerLink:
    """Proves that it holds the run's key, as the server does. Several threads may use it.

    A method raises RunError if the server refuses, or does not answer within `timeout` seconds. A `patient` link waits
    that long even for a server that takes no connection.
    """

    def __init__(self, run: RunDir, addresses: str, name: str, timeout: float, patient: bool) -> None:
        self._run = run
        self._addresses = addresses
        self._name = name
        self._timeout = timeout
        self._patient = patient
        self._lock = threading.Lock()
        self._socket: Socket | None = None

    def __del__(self) -> None:
        self._hang_up()

    def request(self, method: str, *params: object) -> Any:
        """Call one of the server's methods, and return its result, decoded without a type."""
        with self._lock:
            try:
                self._send(method, *params)
                return self._receive()
            except BaseException:
                self._hang_up()
                raise

    def read_extent(self, folder: str, name: str, length: int) -> Iterator[bytes]:
        """Yield an extent of the store at `folder` in chunks. It may still be arriving there itself."""
        with self._lock:
            try:
                yield from self._read_extent(folder, name, length)
            except BaseException:
                self._hang_up()
                raise

    def _read_extent(self, folder: str, name: str, length: int) -> Iterator[bytes]:
        wanted = deque(range(0, length, CHUNK_BYTES))
        asked = 0
        last_progress = monotonic()
        while wanted:
            while asked < min(len(wanted), _CHUNKS_UNDER_WAY):
                self._send("extent", folder, name, wanted[asked], min(CHUNK_BYTES, length - wanted[asked]))
                asked += 1
            chunk = self._receive()
            asked -= 1
            if chunk is not None:
                wanted.popleft()
                yield chunk
                last_progress = monotonic()
                continue
            for _ in range(asked):
                self._receive()
            asked = 0
            if monotonic() - last_progress > self._timeout:
                raise RunError(f"{self._name} has stopped receiving it")
            sleep(_POLL_SECONDS)

    def _send(self, method: str, *params: object) -> None:
        if self._socket is None:
            self._socket = self._connect()
        self._socket.send(encode((method, *params)))

    def _receive(self) -> Any:
        assert self._socket
        if not self._socket.poll(int(self._timeout * 1000)):
            raise RunError(f"{self._name} does not answer")
        problem, result = msgspec.msgpack.decode(self._socket.recv(copy=False).buffer)
        if problem:
            raise RunError(problem)
        return result

    def _hang_up(self) -> None:
        """Close the socket, since a late answer would be taken for that to the next request."""
        if self._socket:
            self._socket.close(linger=0)
            self._socket = None

    def _connect(self) -> Socket:
        address = choose_address(self._addresses, near=False)
        if address is None and not self._patient:
            raise RunError(f"{self._name} cannot be reached at {self._addresses}")
        run = self._run
        socket = curve_socket(zmq.Context.instance(), zmq.DEALER, run.secret("child"), run.secret("parent"))
        socket.linger = 0
        if not self._patient:  # Its node may have gone for good, and would be dialled ten times a second.
            socket.reconnect_ivl_max = _LONGEST_REDIAL_MS
        socket.connect(f"tcp://{address or self._addresses.split(',')[0]}")  # ZeroMQ keeps trying.
        return socket
