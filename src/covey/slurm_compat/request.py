"""The desk's end of a stand-in's line."""

import asyncio
import marshal
import os
import pwd
import sys
from contextlib import suppress
from functools import cache
from typing import Any

import msgspec

from covey.model.slurm_job import PRESENT, RunningJob
from covey.slurm_compat.errors import SlurmError


@cache
def user_name() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())


async def read_message(reader: asyncio.StreamReader) -> Any:
    return marshal.loads(await reader.readexactly(int.from_bytes(await reader.readexactly(4), "little")))


class Request:
    def __init__(self, request: tuple[Any, ...], writer: asyncio.StreamWriter) -> None:
        self.name: str = request[0]
        self.words = [os.fsdecode(word) for word in request[1]]
        self.env = {os.fsdecode(name): os.fsdecode(value) for name, value in request[2].items()}
        self.cwd = os.fsdecode(request[3])
        self.host: str = request[4]
        self.umask: int = request[5]
        self.inbox: asyncio.Queue[tuple[Any, ...]] = asyncio.Queue()
        self._writer = writer

    @property
    def presence(self) -> RunningJob | None:
        """Of the job that the caller is in."""
        with suppress(KeyError, ValueError, msgspec.DecodeError):
            return msgspec.json.decode(self.env[PRESENT], type=RunningJob)
        return None

    def send(self, *message: Any) -> None:
        if not self._writer.is_closing():
            data = marshal.dumps(message)
            self._writer.write(len(data).to_bytes(4, "little") + data)

    def print(self, *lines: str, fd: int = 1) -> None:
        self.send("write", fd, os.fsencode("".join(f"{line}\n" for line in lines)))

    def say(self, text: str) -> None:
        self.print(f"{self.name}: {text}", fd=2)

    def hand_over(self, module: str, *details: Any) -> None:
        """The stand-in goes on in that module's `main`."""
        self.send(module, sys.path, *details)

    async def read(self, path: str | None, most: int) -> bytes:
        """A file as the caller sees it, or with None its input."""
        self.send("read", path if path is None else os.fsencode(path), most)
        [data] = await self.inbox.get()
        if isinstance(data, str):
            raise SlurmError(f"Unable to open file {path}: {data}")
        return bytes(data)
