"""Length-prefixed messages over a pair of pipes or a Unix socket."""

import os
import struct
from collections import deque
from collections.abc import Callable
from typing import IO

import msgspec

from covey.model import limits
from covey.system.loop import Loop

READ_SOME = 1 << 16
"""Bytes to read from a pipe in one turn of a loop, so that one busy writer cannot hold up the others."""

READ_ALL = 1 << 20
"""Bytes to read so as to empty a pipe, which an unprivileged process cannot make larger than this."""

encode = msgspec.msgpack.Encoder().encode
_LENGTH = struct.Struct("<I")


def frame(message: object) -> bytes:
    data = encode(message)
    return _LENGTH.pack(len(data)) + data


def send_blocking(fd: int, message: object) -> None:
    data = frame(message)
    sent = os.write(fd, data)
    while sent < len(data):
        sent += os.write(fd, memoryview(data)[sent:])


def receive_blocking(file: IO[bytes]) -> bytes | None:
    """The next message, still encoded, or None once the other end has gone."""
    header = file.read(_LENGTH.size)
    if len(header) < _LENGTH.size:
        return None
    (length,) = _LENGTH.unpack(header)
    data = file.read(length)
    return data if len(data) == length else None


def split_frames(buffer: bytearray) -> list[bytes]:
    """Take the whole messages off the front of a buffer."""
    messages, at = [], 0
    while len(buffer) - at >= _LENGTH.size:
        end = at + _LENGTH.size + _LENGTH.unpack_from(buffer, at)[0]
        if end > len(buffer):
            break
        messages.append(bytes(buffer[at + _LENGTH.size : end]))
        at = end
    del buffer[:at]
    return messages


def read_available(fd: int, most: int = READ_SOME) -> bytes | None:
    """What a non-blocking descriptor has: None if nothing yet, and empty at its end."""
    try:
        return os.read(fd, most)
    except BlockingIOError:
        return None
    except ConnectionError:
        return b""


class Channel:
    """The end that lives in a loop, and never blocks. It owns its descriptors, which may be one and the same."""

    def __init__(
        self,
        loop: Loop,
        source: int,
        sink: int,
        on_message: Callable[[bytes], object],
        on_end: Callable[[], object],
    ) -> None:
        self._loop, self._source, self._sink = loop, source, sink
        self._on_message, self._on_end = on_message, on_end
        self._incoming = bytearray()
        self._outgoing: deque[memoryview] = deque()
        self.closed = False
        os.set_blocking(source, False)
        os.set_blocking(sink, False)
        loop.on_readable(source, self.receive)

    @property
    def flushed(self) -> bool:
        return not self._outgoing

    def send(self, message: object) -> None:
        if self.closed:
            return
        self._outgoing.append(memoryview(frame(message)))
        if len(self._outgoing) == 1 and not self._write():
            self._loop.on_writable(self._sink, self._on_writable)

    def receive(self) -> bool:
        """Deliver what has come. Tell whether anything had."""
        data = None if self.closed else read_available(self._source)
        if data is None:
            return False
        buffer = self._incoming
        buffer += data
        for message in split_frames(buffer):
            if not self.closed:
                self._on_message(message)
        if len(buffer) >= _LENGTH.size and _LENGTH.unpack_from(buffer)[0] > limits.MESSAGE_BYTES:
            data = b""
        if not data and not self.closed:
            self.close()
            self._on_end()
        return bool(data)

    def receive_all(self) -> None:
        """Deliver all that has come, as is needed once the process at the other end has exited."""
        while self.receive():
            pass

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._outgoing.clear()
            for fd in {self._source, self._sink}:
                self._loop.forget(fd)
                os.close(fd)

    def _on_writable(self) -> None:
        if self._write():
            self._loop.on_writable(self._sink, None)

    def _write(self) -> bool:
        outgoing = self._outgoing
        try:
            while outgoing:
                sent = os.write(self._sink, outgoing[0])
                if sent < len(outgoing[0]):
                    outgoing[0] = outgoing[0][sent:]
                    return False
                outgoing.popleft()
        except BlockingIOError:
            return False
        except ConnectionError:
            outgoing.clear()  # The reading side will see the end.
        return True
