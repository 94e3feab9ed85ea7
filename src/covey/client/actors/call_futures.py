"""The future of a method call. A call is no task, so the root knows nothing of it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cached_property
from typing import Any, NoReturn, TypeVar

from covey.client.futures import CONDITION_LOCK, TaskFuture
from covey.client.python_internals import CANCELLED_AND_NOTIFIED, FINISHED, PENDING, RUNNING
from covey.client.submissions import Failed
from covey.client.unseen_failures import note_seen
from covey.executors.actor.large_values import unpickle_bundle

T = TypeVar("T")

Callbacks = Callable[[], None]

_CANCEL_LOCK = threading.RLock()
"""Held while a call is cancelled, or sent for the first time, since only one of the two may happen."""


class CallFuture(TaskFuture[T]):
    """Has the outcome of one call. Its `id` is that of the actor's task."""

    _is_known_to_root = False
    _untouched: memoryview | None = None  # A second mapping of a large result, which the program cannot change.

    def __init__(self, origin: Any) -> None:
        """`origin` stands for the submission of the actor's task."""
        self._submission = origin
        self._offset = 0

    @cached_property
    def _value(self) -> bytes | None:  # type: ignore[override]
        """A large result as one pickle, for the tasks and calls that take it. Any other result sets this at once."""
        from covey.client.pickling import pickle_value

        return pickle_value(unpickle_bundle(self._untouched)) if self._untouched else None

    def __reduce__(self) -> NoReturn:
        raise TypeError("the future of a call can be an argument, and nothing else; return its result() instead")

    def result(self, timeout: float | None = None) -> T:
        if self._state is FINISHED and self._exception is None:
            return self._result  # type: ignore[no-any-return]
        try:
            if Future.exception(self, timeout) is None:
                return self._result  # type: ignore[no-any-return]
            note_seen(self._exception)
            raise self._exception  # type: ignore[misc]
        finally:
            del self  # The exception's traceback would keep it alive.

    def cancel(self) -> bool:
        """Cancel the call unless it has been sent to the actor."""
        with _CANCEL_LOCK:
            run_callbacks = self._finish(Failed(None)) if self._state is PENDING else None
        self._submission.wake()  # type: ignore[attr-defined]  # Later calls may have been waiting behind this one.
        if run_callbacks:
            run_callbacks()
        return self._state is CANCELLED_AND_NOTIFIED

    def _start(self) -> bool:
        """Note that the call is being sent, and return True, unless it has been cancelled."""
        with _CANCEL_LOCK:
            if self._state is PENDING:
                self._state = RUNNING
            return self._state is RUNNING

    def _finish(self, outcome: Any) -> Callbacks | None:
        """End the future. Return a function that runs its callbacks, if it has any."""
        with CONDITION_LOCK:
            if not self._has_condition:
                self._set_outcome(outcome)
                return None
        return self._finish_and_notify(outcome)
