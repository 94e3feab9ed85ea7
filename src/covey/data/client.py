"""The run directory as a host sees it that does not share it: a local scratch folder, and the root for the rest.

data/server.py is the other end.
"""

import os
import threading
from contextlib import suppress
from typing import Any

import msgspec
import zmq

from covey.model.errors import RunError
from covey.store.run_directory import NodeRecord, RunDir
from covey.system.channel import encode
from covey.system.network import Socket, choose_address, curve_socket

_CHUNK_BYTES = 4 << 20


class RemoteRun(RunDir):
    """A run directory whose `path` is a scratch folder, which holds the run's key and the data server's addresses.

    Files are written locally, and uploaded on demand. What other hosts have written is read from the server.
    A method raises RunError if the server does not answer within `timeout` seconds.
    """

    def __init__(self, path: str, timeout: float) -> None:
        super().__init__(path)
        self._timeout = timeout
        self._lock = threading.Lock()
        self._socket: Socket | None = None
        self._uploaded: dict[str, int] = {}  # the bytes that the server has of each file

    def request(self, method: str, *params: object) -> Any:
        """Call one of the methods that `DataServer` lists, and return its result, decoded without a type."""
        with self._lock:
            if self._socket is None:
                self._socket = self._connect()
            self._socket.send(encode((method, *params)))
            if not self._socket.poll(int(self._timeout * 1000)):
                self._socket.close(linger=0)  # A late answer would be taken for that to the next request.
                self._socket = None
                raise RunError("the root does not answer")
            problem, result = msgspec.msgpack.decode(self._socket.recv())
        if problem:
            raise RunError(problem)
        return result

    def latest(self, node: str) -> tuple[int, NodeRecord | None]:
        return msgspec.convert(self.request("latest", node), tuple[int, NodeRecord | None])

    def claim(self, node: str, incarnation: int, record: NodeRecord) -> bool:
        return bool(self.request("claim", node, incarnation, record))

    def has_ended(self) -> bool:
        return bool(self.request("has_ended"))

    def read(self, name: str, offset: int, length: int) -> bytes:
        """Return a part of a file: from the scratch folder if it was written here, and otherwise from the server."""
        with suppress(FileNotFoundError):
            return super().read(name, offset, length)
        end = offset + length
        starts = range(offset, end, _CHUNK_BYTES)
        return b"".join(self.request("read", name, start, min(_CHUNK_BYTES, end - start)) for start in starts)

    def upload_files_of(self, node: str) -> None:
        """Bring the run directory up to date with what this node has written. Values go before what names them."""
        for folder in (f"values/{node}", "journal"):
            for entry in os.scandir(self / folder):
                self._upload(f"{folder}/{entry.name}", entry.stat().st_size)

    def _upload(self, name: str, size: int) -> None:
        offset = self._uploaded.get(name, 0)
        while offset < size:
            offset = self.request("append", name, offset, super().read(name, offset, _CHUNK_BYTES))
            self._uploaded[name] = offset

    def _connect(self) -> Socket:
        with open(self / "depot") as file:
            addresses = file.read()
        # If none takes a connection now, ZeroMQ keeps trying the first.
        address = choose_address(addresses, near=False) or addresses.split(",")[0]
        socket = curve_socket(zmq.Context.instance(), zmq.DEALER, self.secret("child"), self.secret("parent"))
        socket.connect(f"tcp://{address}")
        return socket
