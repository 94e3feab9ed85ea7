"""A small event loop over epoll, with timers, signals and the ends of child processes."""

import os
import resource
import select
import signal
from collections.abc import Callable
from contextlib import suppress
from heapq import heappop, heappush
from time import monotonic

Callback = Callable[[], object]


class Timer:
    __slots__ = ("callback",)

    def __init__(self, callback: Callback) -> None:
        self.callback: Callback | None = callback

    def cancel(self) -> None:
        self.callback = None


class Loop:
    """There is one in a process, on its main thread. It reaps every child of that process."""

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._readers: dict[int, Callback] = {}
        self._writers: dict[int, Callback] = {}
        self._timers: list[tuple[float, int, Timer]] = []
        self._serial = 0
        self._signals: dict[int, Callback] = {}
        self.children: dict[int, Callable[[int], object]] = {}  # by pid: whom to tell its exit status
        self.reaped: resource.struct_rusage  # what the child whose end is being told has used
        self._signalled, self._waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        self.on_readable(self._signalled, self._on_signals)
        self.on_signal(signal.SIGCHLD, self._reap)

    def on_readable(self, fd: int, callback: Callback) -> None:
        self._readers[fd] = callback
        self._epoll.register(fd, select.EPOLLIN)

    def on_writable(self, fd: int, callback: Callback | None) -> None:
        """None withdraws the wish."""
        if callback:
            self._writers[fd] = callback
        else:
            del self._writers[fd]
        if fd in self._readers:
            self._epoll.modify(fd, select.EPOLLIN | (select.EPOLLOUT if callback else 0))
        elif callback:
            self._epoll.register(fd, select.EPOLLOUT)
        else:
            self._epoll.unregister(fd)

    def forget(self, fd: int) -> None:
        reader, writer = self._readers.pop(fd, None), self._writers.pop(fd, None)
        if reader or writer:
            self._epoll.unregister(fd)

    def on_signal(self, number: int, callback: Callback) -> None:
        self._signals[number] = callback
        signal.signal(number, lambda *_: None)

    def later(self, delay: float, callback: Callback) -> Timer:
        self._serial += 1
        timer = Timer(callback)
        heappush(self._timers, (monotonic() + delay, self._serial, timer))
        return timer

    def wake(self) -> None:
        """End the present wait. The one method that other threads may call."""
        with suppress(BlockingIOError):
            os.write(self._waker, b"\0")

    def turn(self, timeout: float) -> None:
        """Wait until something happens, and run its callbacks."""
        timers = self._timers
        while timers and timers[0][2].callback is None:
            heappop(timers)
        if timers:
            timeout = min(timeout, timers[0][0] - monotonic())
        for fd, flags in self._epoll.poll(max(timeout, 0), 256):
            if flags != select.EPOLLOUT and (callback := self._readers.get(fd)):
                callback()
            if flags != select.EPOLLIN and (callback := self._writers.get(fd)):
                callback()
        now = monotonic()
        while timers and timers[0][0] <= now:
            if callback := heappop(timers)[2].callback:
                callback()

    def run_until(self, condition: Callable[[], object], timeout: float) -> None:
        deadline = monotonic() + timeout
        while not condition() and monotonic() < deadline:
            self.turn(0.01)

    def _on_signals(self) -> None:
        for number in set(os.read(self._signalled, 4096)):
            if callback := self._signals.get(number):
                callback()

    def _reap(self) -> None:
        ended = []
        try:
            while (child := os.wait4(-1, os.WNOHANG))[0]:
                ended.append(child)
        except ChildProcessError:
            pass
        for pid, status, self.reaped in ended:
            if callback := self.children.pop(pid, None):
                callback(os.waitstatus_to_exitcode(status))
