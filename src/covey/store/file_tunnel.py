"""Carries a client's connection to a root on another host through a pair of files in the run directory.

It needs no route between the two hosts, and only the run's owner can reach the folder. Each file has one writer, and
holds checksummed frames. The client and the root each run one `FileTunnel`, with the two files swapped.
"""

import os
import select
import socket
from contextlib import suppress
from time import monotonic

from covey.store.frames import pack_frame, unpack_frame

_SILENCE_TIMEOUT = 90.0
_HEARTBEAT_SECONDS = 10.0
_SHORTEST_POLL, _LONGEST_POLL = 0.002, 0.5
_CHUNK_BYTES = 1 << 20
_FRAME_BYTES = _CHUNK_BYTES + 64  # This leaves room for a frame's head.

# The first byte of a frame's payload.
_DATA, _ALIVE, _END = b"d", b"a", b"e"


class FileTunnel:
    """Copies a socket's bytes to one file, and another file's bytes to the socket."""

    def __init__(self, local: socket.socket, outgoing: str, incoming: str) -> None:
        self._socket = local
        self._outgoing = outgoing
        self._incoming = incoming
        self._offset = 0  # How much of the incoming file has been passed on.
        self._socket_is_open = True
        self._last_heard = self._last_written = self._last_data = monotonic()

    @property
    def has_ended(self) -> bool:
        """Whether all that the socket had to say is in the file."""
        return not self._socket_is_open

    def run(self) -> None:
        """Copy in both directions until the other end has closed, or has been silent for too long. Then hang up."""
        with suppress(OSError):
            while self._copy_incoming() and monotonic() - self._last_heard < _SILENCE_TIMEOUT:
                # Files must be polled. The longer the tunnel has been idle, the less often that is done.
                idle_seconds = monotonic() - self._last_data
                self._copy_outgoing(min(_SHORTEST_POLL + idle_seconds / 10, _LONGEST_POLL))
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
            if self._socket_is_open:
                self._write(_END)

    def _copy_outgoing(self, timeout: float) -> None:
        """Wait this long for the socket, and write what it has, or else a heartbeat if one is due."""
        poll = select.poll()
        if self._socket_is_open:
            poll.register(self._socket, select.POLLIN)
        if poll.poll(timeout * 1000):
            data = self._socket.recv(_CHUNK_BYTES)
            self._socket_is_open = bool(data)
            self._last_data = monotonic()
            self._write(_DATA + data if data else _END)
        elif monotonic() - self._last_written > _HEARTBEAT_SECONDS:
            self._write(_ALIVE)

    def _write(self, payload: bytes) -> None:
        # The file is opened anew each time: NFS shows what was written before a close to those who open it afterwards.
        with open(os.open(self._outgoing, os.O_WRONLY | os.O_APPEND), "ab") as file:
            file.write(pack_frame(payload))
        self._last_written = monotonic()

    def _copy_incoming(self) -> bool:
        """Pass on the whole frames that are new in the incoming file. Return whether more may come."""
        with open(self._incoming, "rb") as file:
            file.seek(self._offset)
            while payload := unpack_frame(file.read(_FRAME_BYTES)):
                self._offset += len(pack_frame(payload))
                file.seek(self._offset)
                self._last_heard = monotonic()
                if payload == _END:
                    return False
                if payload != _ALIVE:
                    self._last_data = self._last_heard
                    self._socket.sendall(payload[1:], socket.MSG_NOSIGNAL)
        return True
