"""Futures that cost little until somebody waits for them."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures._base import CANCELLED_AND_NOTIFIED, FINISHED, PENDING, RUNNING
from itertools import repeat
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from covey.client.submissions import Failed, PendingSubmission
from covey.model.errors import RunError
from covey.model.task_spec import Template
from covey.model.tree_messages import WITHDRAW, Mark

if TYPE_CHECKING:
    from covey.client.session import Session

T = TypeVar("T")
_WAKING = threading.RLock()  # A future gets its condition, or is finished without one, under this.


class TaskFuture(Future[T]):
    """A `concurrent.futures.Future` with an `id`.

    The standard future's condition is most of its size and of its cost. This one makes it on first use.
    """

    _state = PENDING
    _result: Any = None
    _exception: BaseException | None = None
    _value: bytes | None = None  # the result as journalled, for the tasks that depend on it
    _awake = False

    def __init__(self, bundle: "FutureSubmission", offset: int) -> None:
        self._bundle, self._offset = bundle, offset

    def __getattr__(self, name: str) -> Any:
        if name not in ("_condition", "_waiters", "_done_callbacks"):
            raise AttributeError(f"a future has no attribute {name!r}")
        with _WAKING:
            if not self._awake:
                self._waiters = []
                self._done_callbacks: list[Callable[..., object]] = []
                self._condition = threading.Condition()
                self._awake = True
        return getattr(self, name)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a future reaches a task only through the task's arguments")

    @property
    def id(self) -> int:
        """The task's id in its run. Reading it waits until the task is in the journal."""
        bundle = self._bundle
        if not bundle.first:
            bundle.session.wait(lambda: bundle.first or self.done())
            if not bundle.first:
                raise RunError("the run stopped before it had taken this task")
        return bundle.first + self._offset

    def done(self) -> bool:
        return self._state is not PENDING and self._state is not RUNNING

    def result(self, timeout: float | None = None) -> T:
        if self._state is FINISHED and self._exception is None:
            return self._result  # type: ignore[no-any-return]
        try:
            if self._bundle.session.is_reader:  # A callback, which would otherwise wait for itself.
                self._bundle.session.wait(self.done, timeout)
                timeout = 0
            return super().result(timeout)
        finally:
            del self  # The exception's traceback would keep it alive.

    def cancel(self) -> bool:
        """Cancel the task unless it has started. Only its launcher knows, so this waits for an answer."""
        if self._state is PENDING:
            bundle = self._bundle
            bundle.session.wait(lambda: bundle.first or self.done())
            if self._state is PENDING:
                bundle.session.send(Mark([(self.id, self.id + 1)], WITHDRAW))
                bundle.session.wait(lambda: self._state is not PENDING)
        return self._state is CANCELLED_AND_NOTIFIED

    def _set(self, outcome: Any) -> None:
        if type(outcome) is not Failed:
            self._result, self._state = outcome, FINISHED
        elif outcome.error is None:
            self._state = CANCELLED_AND_NOTIFIED
        else:
            self._exception, self._state = outcome.error, FINISHED

    def _announce(self, outcome: Any) -> Callable[[], None] | None:
        """Finish a future that is being waited for. Give what runs its callbacks, if it has any."""
        with self._condition:
            self._set(outcome)
            for waiter in self._waiters:
                if type(outcome) is not Failed:
                    waiter.add_result(self)
                elif outcome.error is None:
                    waiter.add_cancelled(self)
                else:
                    waiter.add_exception(self)
            self._condition.notify_all()
            return self._invoke_callbacks if self._done_callbacks else None


class FutureSubmission(PendingSubmission):
    __slots__ = ("futures",)

    def __init__(self, session: "Session", template: Template) -> None:
        super().__init__(session, template)
        self.futures: list[Any] = []  # None in the place of each that has ended

    def started(self, first: int, end: int) -> None:
        for future in self.futures[first:end]:
            if future:
                future._state = RUNNING

    def fail(self, first: int, end: int, outcome: Callable[[int], Failed]) -> None:
        self.ended(first, [outcome(self.first + offset) for offset in range(first, end)], None)

    def ended(self, offset: int, outcomes: list[Any], values: list[bytes] | None) -> None:
        end = offset + len(outcomes)
        futures, self.futures[offset:end] = self.futures[offset:end], [None] * len(outcomes)
        awake = []
        with _WAKING:
            for future, outcome, value in zip(futures, outcomes, values or repeat(None), strict=False):
                future._value = value
                if future._awake:
                    awake.append((future, outcome))
                elif type(outcome) is Failed:
                    future._set(outcome)
                else:
                    future._result = outcome
                    future._state = FINISHED
        for future, outcome in awake:
            if callbacks := future._announce(outcome):
                self.session.callbacks.append(callbacks)
