"""The run directory as seen from a host that does not share it: a scratch folder, and the root's depot for the rest."""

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

CHUNK = 4 << 20


class RemoteRun(RunDir):
    """Its methods raise RunError if the depot does not answer within `patience` seconds."""

    def __init__(self, path: str, patience: float) -> None:
        super().__init__(path)
        self._patience = patience
        self._lock = threading.Lock()
        self._socket: Socket | None = None
        self._copied: dict[str, int] = {}

    def ask(self, verb: str, *words: object) -> Any:
        with self._lock:
            line = self._socket = self._socket or self._connect()
            line.send(encode((verb, *words)))
            if not line.poll(int(self._patience * 1000)):
                line.close(linger=0)
                self._socket = None
                raise RunError("the root does not answer")
            problem, answer = msgspec.msgpack.decode(line.recv())
        if problem:
            raise RunError(problem)
        return answer

    def _connect(self) -> Socket:
        with open(self / "depot") as file:
            addresses = file.read()
        line = curve_socket(zmq.Context.instance(), zmq.DEALER, self.secret("child"), self.secret("parent"))
        line.connect(f"tcp://{choose_address(addresses, near=False) or addresses.partition(',')[0]}")
        return line

    def latest(self, node: str) -> tuple[int, NodeRecord | None]:
        return msgspec.convert(self.ask("latest", node), tuple[int, NodeRecord | None])

    def claim(self, node: str, number: int, presence: NodeRecord) -> bool:
        return bool(self.ask("claim", node, number, presence))

    def has_ended(self) -> bool:
        return bool(self.ask("has_ended"))

    def read(self, name: str, offset: int, length: int) -> bytes:
        with suppress(FileNotFoundError):
            return super().read(name, offset, length)
        starts = range(offset, offset + length, CHUNK)
        return b"".join(self.ask("read", name, start, min(CHUNK, offset + length - start)) for start in starts)

    def copy_home(self, node: str) -> None:
        """Bring the run directory up to date with what this node has written. Values go before what names them."""
        for folder in (f"values/{node}", "journal"):
            for entry in os.scandir(self / folder):
                name, size = f"{folder}/{entry.name}", entry.stat().st_size
                while (offset := self._copied.get(name, 0)) < size:
                    self._copied[name] = self.ask("write", name, offset, super().read(name, offset, CHUNK))
