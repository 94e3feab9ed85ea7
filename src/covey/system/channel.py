"""Sends messages within one host, over pipes or a Unix socket. Each is MessagePack, with its length before it."""

import os
import select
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
FRAME_HEAD_BYTES = _LENGTH.size


def frame(message: object) -> bytes:
    """Return the bytes that are sent for a message."""
    data = encode(message)
    return _LENGTH.pack(len(data)) + data


def send_blocking(fd: int, message: object) -> None:
    data = frame(message)
    sent = os.write(fd, data)
    while sent < len(data):
        sent += os.write(fd, memoryview(data)[sent:])


def receive_blocking(file: IO[bytes]) -> bytes | None:
    """Wait for the next message, and return it still encoded. Return None once the other end has gone."""
    header = file.read(_LENGTH.size)
    if len(header) < _LENGTH.size:
        return None
    (length,) = _LENGTH.unpack(header)
    data = file.read(length)
    return data if len(data) == length else None


def split_frames(buffer: bytearray) -> list[bytes]:
    """Take the whole messages off the front of a buffer, and return them still encoded."""
    if len(buffer) > FRAME_HEAD_BYTES and len(buffer) == FRAME_HEAD_BYTES + _LENGTH.unpack_from(buffer)[0]:
        message = bytes(buffer[FRAME_HEAD_BYTES:])  # Mostly there is just one.
        buffer.clear()
        return [message]
    messages = []
    taken = 0
    while len(buffer) - taken >= _LENGTH.size:
        (length,) = _LENGTH.unpack_from(buffer, taken)
        start = taken + _LENGTH.size
        end = start + length
        if end > len(buffer):
            break
        messages.append(bytes(buffer[start:end]))
        taken = end
    del buffer[:taken]
    return messages


def read_available(fd: int, most: int = READ_SOME) -> bytes | None:
    """Read from a non-blocking descriptor. Return None if it has nothing yet, and no bytes at its end."""
    try:
        return os.read(fd, most)
    except BlockingIOError:
        return None
    except ConnectionError:
        return b""


class Channel:
    """One end of a channel, in a process that has a loop. It never blocks.

    It reads from `source` and writes to `sink`, which may be one descriptor, and it closes both. `on_message` gets each
    message still encoded. `on_end` is called if the other end closes, or announces a message that is too long.
    """

    def __init__(
        self,
        loop: Loop,
        source: int,
        sink: int,
        on_message: Callable[[bytes], object],
        on_end: Callable[[], object],
    ) -> None:
        self._loop = loop
        self._source = source
        self._sink = sink
        self._on_message = on_message
        self._on_end = on_end
        self._incoming = bytearray()
        self._outgoing: deque[memoryview] = deque()
        self.closed = False
        os.set_blocking(source, False)
        os.set_blocking(sink, False)
        loop.on_readable(source, self.receive)

    @property
    def flushed(self) -> bool:
        """Whether all that was sent has been written."""
        return not self._outgoing

    def send(self, message: object) -> None:
        """Write a message now, or else when there is room. A closed channel drops it."""
        if self.closed:
            return
        data = frame(message)
        if self._outgoing:
            self._outgoing.append(memoryview(data))
            return
        try:
            sent = os.write(self._sink, data)
        except BlockingIOError:
            sent = 0
        except ConnectionError:
            return  # The reading side will see the end.
        if sent < len(data):
            self._outgoing.append(memoryview(data)[sent:])
            self._loop.on_writable(self._sink, self._on_writable)

    def flush(self, timeout: float) -> None:
        """Go on writing what has been sent, until that is done or the other end has made no room for so long."""
        room = select.poll()
        room.register(self._sink, select.POLLOUT)
        while self._outgoing and room.poll(1000 * timeout):
            self._on_writable()

    def receive(self) -> bool:
        """Read once, and deliver the messages that are now whole. Return whether there may be more to read."""
        if self.closed:
            return False
        data = read_available(self._source)
        if data is None:
            return False
        self._incoming += data
        for message in split_frames(self._incoming):
            if not self.closed:  # The message before it may have closed the channel.
                self._on_message(message)
        has_ended = not data or (len(self._incoming) >= FRAME_HEAD_BYTES and self._next_is_too_long())
        if has_ended and not self.closed:
            self.close()
            self._on_end()
        return not has_ended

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

    def _next_is_too_long(self) -> bool:
        (length,) = _LENGTH.unpack_from(self._incoming)
        return bool(length > limits.MESSAGE_BYTES)

    def _on_writable(self) -> None:
        if self._write():
            self._loop.on_writable(self._sink, None)

    def _write(self) -> bool:
        """Write as much as there is room for, and return whether that was all."""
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
