"""Puts back what a task may have left in a state that would spoil the next: its directory, its streams and its alarm.

That takes several system calls, which would double the cost of an empty task. So a worker does it after each task that
has called one of `_WATCHED`, has replaced a stream, or has run long enough for the cost not to show. The last rule
catches compiled code, which calls the system by itself.
"""

import io
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import update_wrapper
from typing import Any, TextIO

from covey.executors.task_context import thread_state

WORTH_RESTORING = 1e-3
"""Seconds that a task must take for the state to be restored whatever it was seen to do."""

_WATCHED = {("os", "posix"): ("chdir", "fchdir", "dup2", "close"), ("signal", "_signal"): ("alarm", "setitimer")}
_chdir, _dup2, _setitimer = os.chdir, os.dup2, signal.setitimer  # These are taken before they are watched.


def watch_calls() -> None:
    """Make the watched functions note their calls. This must come before any library takes them by name."""
    for (module, built_in_module), names in _WATCHED.items():
        for name in names:
            watched = _Watched(getattr(sys.modules[module], name))
            setattr(sys.modules[module], name, watched)
            setattr(sys.modules[built_in_module], name, watched)


class _Watched:
    """Stands for a built-in function. Like that, and unlike one written in Python, it never becomes a method."""

    __name__: str

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        update_wrapper(self, function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        thread_state.disturbances.add(self.__name__)
        return self._function(*args, **kwargs)

    def __reduce__(self) -> str:
        return self.__name__


def open_streams(open_raw: Callable[[int], Any] = lambda fd: io.FileIO(fd, "w", closefd=False)) -> None:
    """Give this process new, unbuffered standard streams. Later tasks need them too, so they cannot be closed."""
    sys.stdout = sys.__stdout__ = _text_stream(open_raw(1), sys.stdout)  # type: ignore[misc]
    sys.stderr = sys.__stderr__ = _text_stream(open_raw(2), sys.stderr)  # type: ignore[misc]


def _text_stream(raw: Any, like: TextIO) -> Any:
    raw.name = "<stdout>" if raw.fileno() == 1 else "<stderr>"
    stream: Any = io.TextIOWrapper(raw, like.encoding, like.errors, write_through=True)
    stream.mode = "w"
    raw.close = raw.flush
    stream.close = stream.flush
    stream.detach = lambda: raw
    return stream


def flush_quietly(stream: Any) -> None:
    with suppress(Exception):
        stream.flush()


class ProcessState:
    """The state in which each task of a worker process starts. It is that in which the initializer has left it."""

    def __init__(self) -> None:
        self.stdout = sys.stdout
        self.stderr = sys.stderr
        self._stdin = sys.stdin
        self._copies = os.dup(1), os.dup(2)
        self._cwd = b""

    def enter(self, cwd: bytes) -> None:
        """Go to the directory in which the next tasks start."""
        _chdir(cwd)
        if cwd != self._cwd:  # Otherwise it is known to be the directory's real path.
            self._cwd = os.getcwdb()

    def restore(self) -> None:
        _setitimer(signal.ITIMER_REAL, 0)
        stdout_copy, stderr_copy = self._copies
        if sys.stdout is not self.stdout or sys.stderr is not self.stderr:
            flush_quietly(sys.stdout)
            flush_quietly(sys.stderr)
            sys.stdout = self.stdout
            sys.stderr = self.stderr
        _dup2(stdout_copy, 1)
        _dup2(stderr_copy, 2)
        sys.stdin = self._stdin
        try:
            has_moved = os.getcwdb() != self._cwd
        except FileNotFoundError:
            has_moved = True
        if has_moved:
            with suppress(OSError):  # The directory has gone, which the next batch will report.
                _chdir(self._cwd)
        thread_state.disturbances.clear()
