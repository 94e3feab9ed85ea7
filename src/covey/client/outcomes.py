"""From what the root reports of a task to what its future holds, and to what its client shows."""

import pickle
import sys
from contextlib import suppress
from types import TracebackType
from typing import Any

from msgspec.structs import replace

from covey.client.submissions import Failed
from covey.data.loader import Loader
from covey.model.errors import TaskFailed
from covey.model.id_ranges import RangeMap
from covey.model.task_spec import Failure
from covey.model.tree_messages import Printed

_ORIGINS = 10_000  # that are remembered


def load_all(loader: Loader, values: list[bytes]) -> list[Any]:
    try:
        return list(map(pickle.loads, values))
    except Exception:  # One is stored elsewhere, is a command's, or is at fault.
        return [_load(loader, value) for value in values]


def _load(loader: Loader, value: bytes) -> Any:
    try:
        return loader.load(value)
    except Exception as error:
        error.add_note("This happened while the task's result was being unpickled.")
        return Failed(error)


def outcome_of(loader: Loader, id: int, failure: Failure) -> Failed:
    if failure.cause in ("cancelled", "halted"):
        return Failed(None)
    stderr = failure.stderr.decode(errors="replace")
    if failure.exception is None:
        message = f"task {id} failed ({failure.cause}): {failure.detail}\n{stderr}".rstrip()
        return Failed(TaskFailed(message, failure.cause, id, failure.returncode, stderr))
    try:
        return Failed(_without_carets(loader.load(failure.exception)))
    except Exception as problem:
        error = pickle.UnpicklingError(f"task {id} raised {failure.detail}, which cannot be unpickled: {problem!r}")
        error.add_note(stderr)
        return Failed(error)


def _without_carets(error: BaseException) -> BaseException:
    """A traceback that has travelled has lost its columns, and Python would underline the wrong ones."""
    from traceback import walk_tb

    rebuilt = None
    for frame, line in reversed(list(walk_tb(error.__traceback__))):
        rebuilt = TracebackType(rebuilt, frame, -1, line)
    return BaseException.with_traceback(error, rebuilt)


class RootCauses:
    """With what each failure began, so that the end of a pipeline can tell."""

    def __init__(self) -> None:
        self._known: RangeMap[tuple[int, Failure]] = RangeMap()
        self._count = 0

    def explain(self, first: int, end: int, failure: Failure) -> Failure:
        origin = self._known.at(failure.blamed_task)
        if (count := self._count + 1) > _ORIGINS:
            self._known, count = RangeMap(), 1
        self._count = count
        if origin or failure.cause not in ("dependency", "cancelled", "halted"):
            self._known.assign(first, end, origin or (first, replace(failure, exception=None)))
        if not origin:
            return failure
        id, root = origin
        began = "" if id == failure.blamed_task else f", because task {id} failed"
        return replace(failure, detail=f"{failure.detail}{began} ({root.cause}): {root.detail}", stderr=root.stderr)


class OutputPrinter:
    """Shows what functions print, a line at a time, so that the lines of different tasks do not mix."""

    def __init__(self) -> None:
        self.unfinished: dict[tuple[int, int], bytes] = {}  # by task and stream

    def show(self, printed: Printed) -> None:
        key = printed.id, printed.stream
        data = self.unfinished.pop(key, b"") + printed.data
        cut = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1 or (len(data) if len(data) > 1 << 16 else 0)
        if cut < len(data):
            self.unfinished[key] = data[cut:]
        _write(printed.stream, data[:cut])

    def finish(self, first: int, end: int) -> None:
        for key in [key for key in self.unfinished if first <= key[0] < end]:
            _write(key[1], self.unfinished.pop(key))


def _write(number: int, data: bytes) -> None:
    stream = sys.stdout if number == 1 else sys.stderr
    with suppress(OSError, ValueError, AttributeError):  # Closed or missing. The journal has it.
        stream.write(data.decode(errors="replace"))
        stream.flush()
