"""A client's line to a root on another host: a pair of files in the run directory, each with one writer.

It needs no route between the two hosts, and only the run's owner can reach the folder.
"""

import os
import select
import socket
from contextlib import suppress
from time import monotonic

from covey.store.journal import pack_frame, unpack_frame

SILENCE = 90.0
_BEAT = 10.0
_DATA, _ALIVE, _END = b"d", b"a", b"e"
_CHUNK = 1 << 20


class FileTunnel:
    """Carries a socket's bytes to one file, and another file's to the socket."""

    def __init__(self, line: socket.socket, outgoing: str, incoming: str) -> None:
        self._line, self._outgoing, self._incoming = line, outgoing, incoming
        self._offset = 0
        self._heard = self._wrote = self._active = monotonic()
        self._reading = True

    def run(self) -> None:
        """Until the other end has closed, or has been silent for too long. Then hang up."""
        with suppress(OSError):
            while self._take() and monotonic() - self._heard < SILENCE:
                self._give(min(0.002 + (monotonic() - self._active) / 10, 0.5))
        with suppress(OSError):
            self._line.shutdown(socket.SHUT_RDWR)
            if self._reading:
                self._write(_END)

    def _give(self, wait: float) -> None:
        poll = select.poll()
        if self._reading:
            poll.register(self._line, select.POLLIN)
        if poll.poll(wait * 1000):
            data = self._line.recv(_CHUNK)
            self._reading, self._active = bool(data), monotonic()
            self._write(_DATA + data if data else _END)
        elif monotonic() - self._wrote > _BEAT:
            self._write(_ALIVE)

    def _write(self, payload: bytes) -> None:
        # NFS shows what was written before a file was closed to those who open it afterwards.
        with open(os.open(self._outgoing, os.O_WRONLY | os.O_APPEND), "ab") as file:
            file.write(pack_frame(payload))
        self._wrote = monotonic()

    def _take(self) -> bool:
        with open(self._incoming, "rb") as file:
            file.seek(self._offset)
            while payload := unpack_frame(file.read(_CHUNK + 64)):
                self._offset = file.seek(self._offset + len(pack_frame(payload)))
                self._heard = monotonic()
                if payload == _END:
                    return False
                if payload != _ALIVE:
                    self._active = self._heard
                    self._line.sendall(payload[1:], socket.MSG_NOSIGNAL)
        return True

    @property
    def has_ended(self) -> bool:
        """Whether all that the socket had to say is in the file."""
        return not self._reading
