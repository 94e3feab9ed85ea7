"""The root's service to hosts that do not share the run directory. data/client.py is the other end.

It has a thread and a socket of its own, so that large values pass neither the managers nor the root's loop.
"""

import os
import threading
from contextlib import suppress
from typing import Any

import msgspec
import zmq

from covey.data.loader import Loader
from covey.model.errors import RunError
from covey.model.journal_records import CommandValue
from covey.store.run_directory import NodeRecord, RunDir
from covey.system.channel import encode
from covey.system.network import Socket

_INSTALLED = ("site-packages", "dist-packages", "lib-dynload")


class DataServer:
    def __init__(self, run: RunDir, listener: Socket) -> None:
        self._run, self._listener, self._loader = run, listener, Loader(run)
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self) -> None:
        with suppress(zmq.ContextTerminated):
            self._answer()
        self._listener.close(linger=0)

    def _answer(self) -> None:
        while True:
            route, request = self._listener.recv_multipart()
            verb, *words = msgspec.msgpack.decode(request)
            try:
                answer = None, getattr(self, f"_on_{verb}")(*words)
            except (OSError, RunError) as error:
                answer = str(error), None  # type: ignore[assignment]
            self._listener.send_multipart([route, encode(answer)])

    def _on_latest(self, node: str) -> tuple[int, NodeRecord | None]:
        return self._run.latest(node)

    def _on_claim(self, node: str, number: int, presence: Any) -> bool:
        return self._run.claim(node, number, msgspec.convert(presence, NodeRecord))

    def _on_has_ended(self) -> bool:
        return self._run.has_ended()

    def _on_read(self, name: str, offset: int, length: int) -> bytes:
        return self._run.read(name, offset, length)

    def _on_write(self, name: str, offset: int, data: bytes) -> int:
        """Files only grow, so what is sent twice does no harm. Give the size, from which the sender goes on."""
        os.makedirs(os.path.dirname(self._run / name), exist_ok=True)
        with open(os.open(self._run / name, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab") as file:
            if offset <= (size := os.fstat(file.fileno()).st_size):
                size += file.write(data[size - offset :])
        return size

    def _on_value(self, id: int) -> bytes:
        return self._loader.journalled(id)

    def _on_streams(self, value: Any) -> tuple[bytes, bytes]:
        return self._loader.streams(msgspec.convert(value, CommandValue))

    def _on_module(self, name: str, path: list[str]) -> tuple[str, bytes | None] | None:
        """A module's file and text, or a folder that is a package without a file. Libraries are not sent."""
        own = [folder for folder in path if not any(part in _INSTALLED for part in folder.split("/"))]
        for file in (f"{folder}/{name}{ending}" for folder in own for ending in ("/__init__.py", ".py")):
            if os.path.isfile(file):
                with open(file, "rb") as source:
                    return file, source.read()
        return next(((f"{folder}/{name}", None) for folder in own if os.path.isdir(f"{folder}/{name}")), None)
