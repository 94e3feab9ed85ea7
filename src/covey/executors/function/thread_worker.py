"""A worker that runs each slot on a thread of its own."""

import io
import os
import sys
import threading
from contextlib import nullcontext
from typing import Any

from covey.executors import task_context as calls
from covey.executors.function.protocol import Batch, ThreadOutput
from covey.executors.function.worker import BatchRunner, Worker
from covey.model.task_spec import Template
from covey.system.channel import send_blocking
from covey.system.usage import OwnMeter


class _ThreadLane(BatchRunner):
    def __init__(self, files: list[str], worker: Worker) -> None:
        super().__init__(files)
        self.worker, self.meter = worker, OwnMeter(thread=True)

    def enter(self, batch: Batch, template: Template) -> Any:
        """The process was started with these tasks' `env` and `cwd`, since threads cannot have their own."""
        if batch.cpus:
            os.sched_setaffinity(0, batch.cpus)
        return nullcontext()

    def serve(self) -> None:
        calls.here.caller = self
        super().serve()


class _Stream(io.RawIOBase):
    """Standard output or error, told apart by the thread that writes."""

    def __init__(self, number: int) -> None:
        self._number = number

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._number

    def write(self, data: Any) -> int:
        lane, task = calls.here.caller, calls.current()
        if not isinstance(lane, BatchRunner) or task is None:
            return os.write(self._number, data)
        data = bytes(data)
        for at in range(0, len(data), 1 << 16):
            send_blocking(lane.reports, ThreadOutput(task.id, self._number, data[at : at + (1 << 16)]))
        return len(data)


def serve_threads(files: list[str]) -> None:
    trunk = BatchRunner(files)
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(_Stream(n), errors="backslashreplace", write_through=True)  # type: ignore[type-var]
        for n in (1, 2)
    )
    if greeting := trunk.receive():
        worker = Worker(greeting)
        while branch := trunk.receive():
            threading.Thread(target=_ThreadLane(branch.files, worker).serve, daemon=True).start()
