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
_MOST_EVENTS = 256  # So many descriptors are served in one turn.


class Timer:
    """A call that `Loop.later` has scheduled."""

    __slots__ = ("callback",)

    def __init__(self, callback: Callback) -> None:
        self.callback: Callback | None = callback

    def cancel(self) -> None:
        self.callback = None


class Loop:
    """Calls back when a descriptor is ready, a timer is due, a signal has come or a child has ended.

    The one that `owns_process` is on the main thread, and reaps every child. Any other has no signals or children.
    """

    def __init__(self, owns_process: bool = True) -> None:
        self._epoll = select.epoll()
        self._readers: dict[int, Callback] = {}
        self._writers: dict[int, Callback] = {}
        self._timers: list[tuple[float, int, Timer]] = []  # A heap, by the time when each is due.
        self._serial = 0  # Timers that are due at the same time run in this order.
        self._signals: dict[int, Callback] = {}
        # Whoever starts a child enters its pid here, with the function that is to be called with its exit status.
        self.children: dict[int, Callable[[int], object]] = {}
        self.reaped: resource.struct_rusage  # During such a call, this is what that child has used.
        self._wakeup_read_end, self._wakeup_write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.on_readable(self._wakeup_read_end, self._on_signals)
        if owns_process:
            signal.set_wakeup_fd(self._wakeup_write_end, warn_on_full_buffer=False)
            self.on_signal(signal.SIGCHLD, self._reap)

    def fileno(self) -> int:
        """Return a descriptor that is readable whenever one of the watched ones is ready."""
        return self._epoll.fileno()

    def close(self) -> None:
        """Release the descriptors of a loop that does not own its process."""
        self._epoll.close()
        os.close(self._wakeup_read_end)
        os.close(self._wakeup_write_end)

    def on_readable(self, fd: int, callback: Callback) -> None:
        self._readers[fd] = callback
        self._epoll.register(fd, select.EPOLLIN)

    def on_writable(self, fd: int, callback: Callback | None) -> None:
        """Call back whenever the descriptor can be written to, or with None stop doing so."""
        if callback:
            self._writers[fd] = callback
        else:
            del self._writers[fd]
        if fd in self._readers:
            self._epoll.modify(fd, select.EPOLLIN | select.EPOLLOUT if callback else select.EPOLLIN)
        elif callback:
            self._epoll.register(fd, select.EPOLLOUT)
        else:
            self._epoll.unregister(fd)

    def forget(self, fd: int) -> None:
        """Stop watching a descriptor. This must come before it is closed."""
        reader = self._readers.pop(fd, None)
        writer = self._writers.pop(fd, None)
        if reader or writer:
            self._epoll.unregister(fd)

    def on_signal(self, number: int, callback: Callback) -> None:
        """Call back in the turn after this signal has come, and never in the middle of another callback."""
        self._signals[number] = callback
        signal.signal(number, lambda *_: None)  # Python writes to the wake-up pipe only for a signal with a handler.

    def later(self, delay: float, callback: Callback) -> Timer:
        """Call back once, after so many seconds."""
        self._serial += 1
        timer = Timer(callback)
        heappush(self._timers, (monotonic() + delay, self._serial, timer))
        return timer

    def wake(self) -> None:
        """End the present wait. This is the only method that other threads may call."""
        with suppress(BlockingIOError):
            os.write(self._wakeup_write_end, b"\0")

    def turn(self, timeout: float) -> None:
        """Wait until something happens, and run its callbacks."""
        timers = self._timers
        while timers:
            due, _, timer = timers[0]
            if timer.callback:
                timeout = min(timeout, due - monotonic())
                break
            heappop(timers)  # It was cancelled.
        for fd, flags in self._epoll.poll(max(timeout, 0), _MOST_EVENTS):
            # An error or a hang-up goes to both callbacks. Each is looked up late, since another may have removed it.
            if flags != select.EPOLLOUT and (callback := self._readers.get(fd)):
                callback()
            if flags != select.EPOLLIN and (callback := self._writers.get(fd)):
                callback()
        now = monotonic()
        while timers:
            due, _, timer = timers[0]
            if due > now:
                break
            heappop(timers)
            if timer.callback:
                timer.callback()

    def run_until(self, condition: Callable[[], object], timeout: float) -> None:
        """Turn until the condition holds or the time is up."""
        deadline = monotonic() + timeout
        while not condition() and monotonic() < deadline:
            self.turn(0.01)

    def _on_signals(self) -> None:
        for number in set(os.read(self._wakeup_read_end, 4096)):
            if callback := self._signals.get(number):
                callback()

    def _reap(self) -> None:
        """Reap all that have ended before any callback runs, so that new children cannot keep this going for ever."""
        ended = []
        try:
            while True:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
                if not pid:
                    break
                ended.append((pid, status, usage))
        except ChildProcessError:
            pass
        for pid, status, usage in ended:
            self.reaped = usage
            if callback := self.children.pop(pid, None):
                callback(os.waitstatus_to_exitcode(status))
