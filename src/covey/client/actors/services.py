"""The futures of actors and services, and how a task finds where a service is now."""

import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from time import monotonic
from typing import Any, TypeVar

from covey.client.actors.caller import UNREACHABLE_TIMEOUT, Caller, TaskAddress, caller_for
from covey.client.futures import TaskFuture
from covey.client.outcomes import failed_outcome
from covey.client.submissions import Failed
from covey.client.unseen_failures import note_copy
from covey.model.errors import RunError, TaskFailed
from covey.model.task_notes import Listing
from covey.stored import stored_name

T = TypeVar("T")

_PROBE_SECONDS = 1.0
_CRASH_TIMEOUT = 10.0  # By then, a service that has crashed has been listed as waiting.


class LongLivedFuture(TaskFuture[T]):
    """Stands for the task of an actor or a service among a task's arguments, where it becomes the task's address.

    If it `is_awaited`, that task starts only after this one has begun to serve.
    """

    _has_task = False  # It has no result that would travel as an input.

    def __init__(self, task: TaskFuture[Any], is_awaited: bool) -> None:
        super().__init__(task._submission, task._offset)
        self._is_awaited = is_awaited
        self._address = TaskAddress.of(task._submission.session.run, task.id)

    def __reduce__(self) -> Any:
        return TaskAddress, tuple(self._address)


class ServiceFuture(LongLivedFuture[str]):
    """Is done once its service accepts connections. A task that is given it gets the address as of its own start."""

    def __init__(self, task: TaskFuture[Any], keep_alive: object) -> None:
        super().__init__(task, is_awaited=True)
        self._keep_alive = keep_alive
        self._service = _follow(self._address)
        with self._condition:  # This makes the condition, through which the caller's thread will end it.
            pass
        self._service.call_when_settled(self._on_settled)

    def __reduce__(self) -> Any:
        return service_address, (self._address,)

    def result(self, timeout: float | None = None) -> str:
        """Return the service's `host:port`. While it is starting again, this waits for its new address."""
        if (error := self.exception(timeout)) is not None:
            raise error
        first: str = Future.result(self)
        with suppress(RunError, TaskFailed):
            self._result = self._service.wait_for_address(timeout)
        return self._result or first

    def cancel(self) -> bool:
        """Return False, since it takes `Ensemble.cancel` to end a service."""
        return self.cancelled()

    def _on_settled(self, outcome: str | Failed) -> None:
        if callbacks := self._finish_and_notify(outcome):
            self._service.caller.run_later(callbacks)


class _Service:
    """The `Follower` of one service."""

    def __init__(self, caller: Caller, id: int) -> None:
        self.ids: tuple[int, ...] = (id,)
        self.caller = caller
        self._address = ""
        self._end: Failed | None = None
        self._waiters = 0
        self._unsettled: list[Callable[[str | Failed], None]] = []
        self._changed = threading.Condition(caller.lock)

    @property
    def is_waiting(self) -> bool:
        return not self._address and bool(self._waiters or self._unsettled)

    def call_when_settled(self, callback: Callable[[str | Failed], None]) -> None:
        """Call back once, with the first address, or with why there will be none."""
        with self.caller.lock:
            self._unsettled.append(callback)
            self._settle()

    def wait_for_address(self, timeout: float | None, other_than: str = "") -> str:
        """Return the present address once there is one. Raise the service's error if it has ended."""
        with self.caller.lock:
            self._waiters += 1
            try:
                self.caller.wake(self)
                if not self._changed.wait_for(lambda: self._end or self._address not in ("", other_than), timeout):
                    raise TimeoutError(f"service {self.ids[0]} has no address after {timeout:g} s")
            finally:
                self._waiters -= 1
            if self._end:
                [id] = self.ids
                raise self._end.error or TaskFailed(f"service {id} has been ended", "cancelled", id, None, "")
            return self._address

    def on_listing(self, listing: Listing) -> None:
        self._address = listing.serving.address if listing.serving else ""
        if listing.has_ended:
            failure = listing.failure
            self._end = failed_outcome(self.caller.loader, listing.id, failure) if failure else Failed(None)
            if self._end.error is not None:
                note_copy(self._end.error, self.caller.run.path, listing.id)
        self._settle()

    def on_closed(self, reason: str) -> None:
        self._end = self._end or Failed(RunError(reason))
        self._settle()

    def advance(self) -> None:
        if self.is_waiting:
            self.caller.ask_for(self)

    def _settle(self) -> None:
        while self._unsettled and (outcome := self._end or self._address):
            self._unsettled.pop()(outcome)
        self._changed.notify_all()


def _follow(address: TaskAddress) -> _Service:
    caller = caller_for(address)
    with caller.lock:
        service = caller.followers.get(address.id)
        if not isinstance(service, _Service):
            service = _Service(caller, address.id)
            caller.add(address.id, service)
        if caller.closed_because:
            service.on_closed(caller.closed_because)
        return service


@stored_name
def service_address(task: TaskAddress) -> str:
    """Return where a service accepts connections now. A call of this is pickled where its future stands.

    A node that has gone stays in the listings for a while, so the address is tried. Otherwise a task would use up its
    retries on it.
    """
    service = _follow(task)
    address = service.wait_for_address(None)
    began = monotonic()
    while True:
        host, _, port = address.rpartition(":")
        try:
            with socket.create_connection((host, int(port)), _PROBE_SECONDS):
                return address
        except OSError:
            if monotonic() > began + (_CRASH_TIMEOUT if host in ("127.0.0.1", "localhost") else UNREACHABLE_TIMEOUT):
                return address  # The task's own attempt to connect will tell its user more.
        with suppress(TimeoutError):
            service.wait_for_address(_PROBE_SECONDS, other_than=address)
        address = service.wait_for_address(None)
