"""The run directory as a host sees it that does not share it: a local scratch folder, and the root for the rest.

data/server.py is the other end.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import msgspec
from msgspec.structs import replace

from covey.data.server_link import CHUNK_BYTES, ServerLink
from covey.model.nodes import ROOT
from covey.store.node_folders import place_of
from covey.store.run_directory import NodeRecord, RunDir


class RemoteRun(RunDir):
    """A run directory whose `path` is a scratch folder, which holds the run's key and the data server's addresses.

    Files are written locally, and uploaded on demand. What other hosts have written is read from the server.
    A method raises RunError if the server does not answer within `timeout` seconds.
    """

    def __init__(self, path: str, timeout: float) -> None:
        super().__init__(path)
        self._timeout = timeout
        self._uploaded: dict[str, int] = {}  # the bytes that the server has of each file

    def request(self, method: str, *params: object) -> Any:
        """Call one of the methods that `DataServer` lists, and return its result, decoded without a type."""
        return self._link.request(method, *params)

    @cached_property
    def _link(self) -> ServerLink:
        with open(self / "depot") as file:
            return ServerLink(self, file.read(), "the root", self._timeout, patient=True)

    def latest(self, node: str) -> tuple[int, NodeRecord | None]:
        incarnation, record = msgspec.convert(self.request("latest", node), tuple[int, NodeRecord | None])
        if record and node == ROOT and os.path.exists(self / "relay"):  # A login node stands in for the root's host.
            with open(self / "relay") as relay, open(self / "depot") as depot:
                record = replace(record, address=relay.read(), data_address=depot.read())
        return incarnation, record

    def claim(self, node: str, incarnation: int, record: NodeRecord) -> bool:
        return bool(self.request("claim", node, incarnation, record))

    def has_ended(self) -> bool:
        return bool(self.request("has_ended"))

    def read(self, name: str, offset: int, length: int) -> bytes:
        """Return a part of a file: from the scratch folder if it was written here, and otherwise from the server."""
        with suppress(FileNotFoundError):
            return super().read(name, offset, length)
        end = offset + length
        starts = range(offset, end, CHUNK_BYTES)
        return b"".join(self.request("read", name, start, min(CHUNK_BYTES, end - start)) for start in starts)

    def write(self, name: str, offset: int, chunks: Sequence[bytes | bytearray | memoryview]) -> None:
        """Write into a file of the run directory itself."""
        for chunk in chunks:
            for start in range(0, len(chunk), CHUNK_BYTES):
                self.request("write", name, offset + start, chunk[start : start + CHUNK_BYTES])
            offset += len(chunk)

    def upload_files_of(self, node: str) -> None:
        """Bring the run directory up to date with what this node has written. Values go before what names them."""
        for folder in (f"values/{place_of(node)}", os.path.dirname(f"journal/{place_of(node)}")):
            for entry in os.scandir(self / folder):
                if entry.is_file():
                    self._upload(f"{folder}/{entry.name}", entry.stat().st_size)

    def _upload(self, name: str, size: int) -> None:
        offset = self._uploaded.get(name, 0)
        while offset < size:
            offset = self.request("append", name, offset, super().read(name, offset, CHUNK_BYTES))
            self._uploaded[name] = offset
