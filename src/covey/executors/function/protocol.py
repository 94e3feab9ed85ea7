"""What a launcher and a worker share: two pipes for messages, and a slate of shared memory for results.

A worker writes each result to the slate as it comes. So when a task turns out slow, even one that never lets go of
the interpreter, the launcher can collect the results before it and take back the tasks after it:

- The worker sets FINISHED, and only then looks at HALT. If that is clear, it sets CURRENT and starts the next task.
- The launcher sets HALT, and reads FINISHED a moment later. The task after those may be running; no later one will.
- The launcher also sets HALT before it reads output, and the worker stops after a task that has left some unread.
  So all output belongs to task CURRENT.

The worker opens all of these through /proc, which works from behind mpiexec too.
"""

import mmap
import os
from typing import Any

from covey.core.launcher.batching import BATCH_TASKS
from covey.model import limits
from covey.model.journal_records import Usage
from covey.model.task_spec import Block, Data, Failure

LINGER = 0.05
"""Seconds after which a batch is cut back to its running task."""

SAMPLE = 0.2
"""Seconds between looks at the memory and progress of a task that has a limit on either."""

TAIL = 2000
"""Bytes of standard error that go with a failure."""

FINISHED, HALT, CURRENT, PROGRESS = range(4)
_TIMES = 64
_ENDS = _TIMES + 8 * (BATCH_TASKS + 1)
DATA = _ENDS + 8 * (BATCH_TASKS + 1)
FULL = DATA + (512 << 10)
_SIZE = FULL + limits.INLINE_BYTES


def open_slate() -> int:
    return os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR, 0o600)


class ResultBuffer:
    def __init__(self, fd: int) -> None:
        os.ftruncate(fd, _SIZE)
        self.memory = mmap.mmap(fd, _SIZE)
        view = memoryview(self.memory)
        self.control = view[:_TIMES].cast("q")
        self.times: Any = view[_TIMES:_ENDS].cast("d")  # when the batch began, and when each task ended
        self.ends = view[_ENDS:DATA].cast("q")  # where the results begin, and where each ends

    def clear(self) -> None:
        self.control[FINISHED] = self.control[HALT] = self.control[CURRENT] = 0
        self.times[0] = 0.0
        self.ends[0] = DATA

    def close(self) -> None:
        """The map holds a descriptor, which must not wait for the garbage collector."""
        for view in (self.control, self.times, self.ends):
            view.release()
        self.memory.close()

    def values(self, first: int, end: int) -> list[bytes]:
        memory, ends = self.memory, self.ends[first : end + 1].tolist()
        return [memory[low:high] for low, high in zip(ends, ends[1:], strict=False)]  # noqa: RUF007


def task_at(blocks: list[Block], position: int) -> tuple[Block, int]:
    """The block and id of a batch's task."""
    for block in blocks:
        if position < block.count:
            break
        position -= block.count
    return block, block.first + position


class WorkerMessage(Data, tag=True):
    pass


class Init(WorkerMessage):
    """The first message to a worker."""

    dir: str
    node: str
    cwd: bytes
    path: tuple[bytes, ...]
    initializer: bytes | None
    shared: bool = True


class Batch(WorkerMessage):
    blocks: list[Block]
    cpus: tuple[int, ...]


class AddThread(WorkerMessage):
    """To a worker of threads: serve these files too, from a new thread."""

    files: list[str]


class Ready(WorkerMessage):
    pass


class ThreadOutput(WorkerMessage):
    """What a thread printed. Threads share their descriptors, so it cannot go through those."""

    id: int
    stream: int
    data: bytes


class Stuck(WorkerMessage):
    """An MPI rank has failed, and the others cannot finish without it."""

    failure: bytes  # a reference to it among the stored values


class Stopped(WorkerMessage):
    count: int  # with the one that failed
    failure: Failure | None = None
    usage: Usage | None = None  # of the last task
