"""Catches what a child process prints, in a pipe for each of its two streams."""

import os
import select
from collections.abc import Callable
from functools import partial

from covey.system.channel import READ_ALL, READ_SOME, read_available
from covey.system.loop import Loop

STDOUT, STDERR = 1, 2


class OutputPipes:
    """Gives `on_data` a stream's number and its bytes as they come. The child is to get `write_ends`.

    `on_readable` is called first whenever the loop finds that there is something to read.
    """

    def __init__(
        self,
        loop: Loop,
        on_data: Callable[[int, bytes], None],
        new_pipe: Callable[[], tuple[int, int]] = os.pipe,
        on_readable: Callable[[], None] = lambda: None,
    ) -> None:
        self._loop = loop
        self._on_data = on_data
        self._on_readable = on_readable
        read_stdout, write_stdout = new_pipe()
        read_stderr, write_stderr = new_pipe()
        self.write_ends = write_stdout, write_stderr
        self._read_ends = {STDOUT: read_stdout, STDERR: read_stderr}
        self._unread = select.poll()
        for stream, read_end in self._read_ends.items():
            os.set_blocking(read_end, False)
            self._unread.register(read_end, select.POLLIN)
            loop.on_readable(read_end, partial(self._read_some, stream))

    def drain(self) -> None:
        """Read all that is in the pipes now."""
        if self._unread.poll(0):  # Mostly there is nothing, and a read that finds nothing raises an error.
            self._read(STDOUT, READ_ALL)
            self._read(STDERR, READ_ALL)

    def close(self) -> None:
        for read_end in self._read_ends.values():
            self._loop.forget(read_end)
            os.close(read_end)
        for write_end in self.write_ends:
            os.close(write_end)

    def _read_some(self, stream: int) -> None:
        self._on_readable()
        self._read(stream, READ_SOME)

    def _read(self, stream: int, most: int) -> None:
        if data := read_available(self._read_ends[stream], most):
            self._on_data(stream, data)
