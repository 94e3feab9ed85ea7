"""Holds the answers of a stream of quick calls for a moment, so that they leave in one message.

Sending an answer costs more than a quick call does. But the next call may be slow, or may wait for something that its
caller does only when it has the earlier answers. So a thread sends what is held if the actor's own is late.
"""

import threading
from collections import deque
from collections.abc import Callable
from time import monotonic, sleep

from covey.executors.actor.links import Answer

HOLD_SECONDS = 0.001
"""No further call begins under a hold that has lasted this long."""

_WATCH_INTERVAL = 5 * HOLD_SECONDS


class HeldAnswers:
    """Between `begin` and `end`, the actor's thread appends to `answers`, and must not use its links."""

    def __init__(self) -> None:
        self.answers: deque[Answer] = deque()
        self._send: Callable[[list[Answer]], None] | None = None
        self._began = 0.0
        self._lock = threading.Lock()
        self._needs_watching = threading.Event()
        threading.Thread(target=self._watch, name="covey-answers", daemon=True).start()

    def begin(self, send: Callable[[list[Answer]], None], now: float) -> None:
        with self._lock:
            self._send = send
            self._began = now
            self._needs_watching.set()

    def end(self) -> list[Answer]:
        """Return the answers that have not been sent."""
        with self._lock:
            self._send = None
            return self._take_all()

    def _take_all(self) -> list[Answer]:
        return [self.answers.popleft() for _ in range(len(self.answers))]

    def _watch(self) -> None:
        while self._needs_watching.wait():
            sleep(_WATCH_INTERVAL)
            with self._lock:
                is_late = monotonic() > self._began + 2 * HOLD_SECONDS
                if self._send and is_late and self.answers:
                    self._send(self._take_all())
                if is_late:  # The hold ends with the call that is running, if it has not ended.
                    self._needs_watching.clear()
