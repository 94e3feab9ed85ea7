"""A worker process that runs each slot's batches on a thread of its own."""

import ctypes
import io
import os
import sys
import threading
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import copy_context
from types import ModuleType
from typing import Any

from covey.executors.function.batch_runner import BatchRunner
from covey.executors.function.protocol import ThreadOutput
from covey.executors.function.task_state import flush_quietly, open_streams
from covey.executors.function.worker import Worker
from covey.executors.task_context import thread_state
from covey.model.task_spec import Template
from covey.system.channel import send_blocking
from covey.system.usage import OwnMeter

_CLONE_FS = 0x200
_LARGEST_MESSAGE = 4000  # Longer output goes in pieces, each of which passes the pipe whole beside any note.


class _ThreadRunner(BatchRunner):
    """Runs the batches of one channel, on the thread that calls `serve`."""

    def __init__(self, files: list[str]) -> None:
        super().__init__(files)
        self._meter = OwnMeter(thread=True)

    def serve(self, worker: Worker) -> None:
        thread_state.runner = self
        # The thread gets a working directory of its own. Where a sandbox forbids that, threads go on sharing one.
        ctypes.CDLL(None).unshare(_CLONE_FS)
        super().serve(worker)

    def send_output(self, task_id: int, stream: int, data: bytes) -> None:
        for start in range(0, len(data), _LARGEST_MESSAGE):
            send_blocking(self._reports, ThreadOutput(task_id, stream, data[start : start + _LARGEST_MESSAGE]))

    def _enter(self, cpus: tuple[int, ...], template: Template) -> AbstractContextManager[None]:
        """Move only this thread. The process was started with the tasks' `env`, which threads must share."""
        if cpus:
            os.sched_setaffinity(0, cpus)
        os.chdir(self._worker.cwd)
        return nullcontext()

    def _restore_state(self) -> None:
        """Restore what is this thread's own. An alarm and the descriptors are shared, and a neighbour may need them."""
        while _redirections.files:
            _, file = _redirections.files.popitem()
            flush_quietly(file)
        with suppress(OSError):  # The directory has gone, which the next batch will report.
            os.chdir(self._worker.cwd)
        thread_state.disturbances.clear()


class _StreamByThread(io.RawIOBase):
    """Standard output or error. What a task's thread writes to it is sent to the launcher as that task's."""

    def __init__(self, stream: int) -> None:
        self._stream = stream

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._stream

    def write(self, data: Any) -> int:
        runner = thread_state.runner
        if isinstance(runner, _ThreadRunner) and (task := runner.current()):
            data = bytes(data)
            runner.send_output(task.id, self._stream, data)
            return len(data)
        return os.write(self._stream, data)


class _Redirections(threading.local):
    """The files that the running task has put in place of `sys.stdout` and `sys.stderr`, for its own thread."""

    def __init__(self) -> None:
        self.files: dict[str, Any] = {}


_redirections = _Redirections()


class _RedirectableStream:
    """What `print` finds as a standard stream. It leads to the calling thread's redirection, if there is one."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.original = getattr(sys, name)

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self.get(), attribute)

    def get(self, module: object = None) -> Any:
        return _redirections.files.get(self._name, self.original)

    def set(self, module: object, file: Any) -> None:
        _redirections.files[self._name] = file


def _keep_redirections_apart() -> None:
    """Make an assignment to `sys.stdout` or `sys.stderr` hold for the assigning thread alone."""
    streams = {name: _RedirectableStream(name) for name in ("stdout", "stderr")}
    vars(sys).update(streams)
    properties = {name: property(stream.get, stream.set) for name, stream in streams.items()}
    sys.__class__ = type("module", (ModuleType,), properties)


def serve_threads(files: list[str]) -> None:
    """Be a worker whose first channel runs no tasks, and only brings the files of further channels."""
    control = BatchRunner(files)
    open_streams(_StreamByThread)
    if init := control.receive():
        worker = Worker(init, has_threads=True)
        _keep_redirections_apart()
        while order := control.receive():
            # The settings of NumPy and of `decimal` are in the context.
            arguments = _ThreadRunner(order.files).serve, worker
            threading.Thread(target=copy_context().run, args=arguments, daemon=True).start()
