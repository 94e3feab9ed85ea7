"""Publishes the values that a task passes to `progress`, at a bounded rate."""

import reprlib
import threading
from collections.abc import Callable
from time import monotonic

from covey.executors.function.worker import Worker, pickled
from covey.model.task_notes import Progress

_INTERVAL = 0.1  # Of the values within so many seconds after one was sent, only the last is.
_LARGEST_VALUE = 3000  # Ranks share their pipe to the launcher, which passes only short messages in one piece.
_LONGEST_TEXT = 120

_describer = reprlib.Repr()
_describer.maxdict = _describer.maxlist = _describer.maxtuple = 12
_describer.maxstring = _describer.maxother = _LONGEST_TEXT


class ProgressPublisher:
    """Sends one task's values. The task's runner calls `close` as the task ends, which sends the last."""

    def __init__(self, worker: Worker, send: Callable[[Progress], None]) -> None:
        self._worker = worker
        self._send = send
        self._lock = threading.Lock()
        self._unsent: tuple[bytes, str] | None = None
        self._next_allowed = 0.0
        self._timer: threading.Timer | None = None

    def publish(self, value: object) -> None:
        text = value if isinstance(value, str) else _describer.repr(value)
        latest = pickled(value), text[:_LONGEST_TEXT].encode(errors="replace").decode()
        with self._lock:
            self._unsent = latest
            if self._timer:
                return
            delay = self._next_allowed - monotonic()
            if delay > 0:
                self._timer = threading.Timer(delay, self._flush)
                self._timer.daemon = True
                self._timer.start()
                return
        self._flush()

    def close(self) -> None:
        if timer := self._timer:
            timer.cancel()
        self._flush()

    def _flush(self) -> None:
        with self._lock:
            self._timer = None
            if self._unsent:
                data, text = self._unsent
                self._unsent = None
                self._next_allowed = monotonic() + _INTERVAL
                self._send(Progress(self._worker.values.store(data) if len(data) > _LARGEST_VALUE else data, text))
