"""A worker process that runs each slot's batches on a thread of its own."""

import io
import os
import sys
import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TextIO

from covey.executors.function.batch_runner import BatchRunner
from covey.executors.function.protocol import ThreadOutput
from covey.executors.function.worker import Worker
from covey.executors.task_context import thread_state
from covey.model.task_spec import Template
from covey.system.channel import send_blocking
from covey.system.usage import OwnMeter

_LARGEST_MESSAGE = 1 << 16  # Longer output goes to the launcher in pieces of this size.


class _ThreadRunner(BatchRunner):
    """Runs the batches of one channel, on the thread that calls `serve`."""

    def __init__(self, files: list[str]) -> None:
        super().__init__(files)
        self._meter = OwnMeter(thread=True)

    def serve(self, worker: Worker) -> None:
        thread_state.runner = self
        super().serve(worker)

    def send_output(self, task_id: int, stream: int, data: bytes) -> None:
        for start in range(0, len(data), _LARGEST_MESSAGE):
            send_blocking(self._reports, ThreadOutput(task_id, stream, data[start : start + _LARGEST_MESSAGE]))

    def _enter(self, cpus: tuple[int, ...], template: Template) -> AbstractContextManager[None]:
        """Move only this thread. The process was started with the tasks' `env` and `cwd`, which threads must share."""
        if cpus:
            os.sched_setaffinity(0, cpus)
        return nullcontext()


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


def _text_stream(stream: int) -> TextIO:
    raw: Any = _StreamByThread(stream)
    return io.TextIOWrapper(raw, errors="backslashreplace", write_through=True)


def serve_threads(files: list[str]) -> None:
    """Be a worker whose first channel runs no tasks, and only brings the files of further channels."""
    control = BatchRunner(files)
    sys.stdout = _text_stream(1)
    sys.stderr = _text_stream(2)
    if init := control.receive():
        worker = Worker(init)
        while order := control.receive():
            threading.Thread(target=_ThreadRunner(order.files).serve, args=(worker,), daemon=True).start()
