"""Sends one process's calls to the instances behind one handle, and ends their futures.

- Calls leave in the order in which they were made. One that takes a future holds up the later ones until that is done.
- A lone call to this host leaves from the thread that makes it. Any other leaves from the caller's thread, together
  with all that have piled up.
- One instance is sent every call at once. Several are each sent only a moment's work, so the rest can go to whichever
  is free first.
- A call that is in flight when its instance goes may or may not have run. It is sent again only if it has retries left.
- What was stored for a call is removed when the call ends, and a stored result as soon as it has been mapped.
"""

import pickle
import threading
from collections import deque
from collections.abc import Callable
from time import monotonic
from types import SimpleNamespace
from typing import Any

from covey.client.actors.caller import UNREACHABLE_TIMEOUT, Caller, LockedChannel
from covey.client.actors.instances import InstanceLink, PendingCall
from covey.client.outcomes import failed_outcome, load_outcome
from covey.client.submissions import Failed
from covey.client.unseen_failures import note_copy
from covey.data.value_files import Unstorable, ValueLost
from covey.executors.actor import large_values
from covey.executors.actor.links import Answers, Call
from covey.executors.actor.methods import MethodKind
from covey.model import limits
from covey.model.errors import RunError, TaskFailed
from covey.model.task_notes import Listing
from covey.model.task_spec import Failure
from covey.model.value_refs import Extent, extent_of

_WINDOW_SECONDS = 0.01  # Each of several instances is sent about this much work ahead.
_LARGEST_WINDOW = 4096
_MESSAGE_BYTES = 1 << 20  # Calls go into one message until it has this size.
_BROKEN_LINK = Failure("lost", "the connection to it broke")
_LOST_RESULT = Failure("lost", "its result went with its node")


class Pool:
    """The `Follower` for one handle. `submit` and `wait_until_sent` are for any thread, and take the lock."""

    def __init__(self, caller: Caller, ids: tuple[int, ...], methods: dict[str, MethodKind], retries: int) -> None:
        self.ids = ids
        self.caller = caller
        # Futures look these up in their submission and its session, and a call has neither.
        callbacks = SimpleNamespace(append=caller.run_later)
        session = SimpleNamespace(run=caller.run, on_reader_thread=False, callbacks=callbacks)
        self.origin = SimpleNamespace(first=ids[0], session=session, wake=lambda: caller.wake(self))
        self._methods = methods
        self._retries = retries
        self._queue: deque[PendingCall] = deque()
        self._instances: dict[int, InstanceLink] = {}  # by id, for those that are serving
        self._ended: dict[int, Listing] = {}
        self._last_serial = 0
        self._unanswered = 0
        self._with_stored_values = 0  # So many of those need values that this process has stored.
        self._has_asked = True
        self._flushes = 0  # So many threads are waiting for the queue to empty, whatever the windows.
        self._queue_emptied = threading.Condition(caller.lock)
        self._when_idle: list[Callable[[], None]] = []

    # For the threads that call.

    def submit(self, call: PendingCall) -> None:
        caller = self.caller
        with caller.lock:
            if caller.closed_because:
                raise RunError(caller.closed_because)
            self._last_serial += 1
            self._unanswered += 1
            self._with_stored_values += bool(call.stored)
            call.serial = self._last_serial
            if not self._queue and not call.takes and self._send_alone(call):
                return
            self._queue.append(call)
            if len(self._queue) == 1:  # Whatever holds up an earlier call wakes the thread when it has passed.
                caller.wake(self)
        for future in call.takes:
            if future._has_task and not future.done():
                future.add_done_callback(lambda _: caller.wake(self))

    def _send_alone(self, call: PendingCall) -> bool:
        instance = self._choose(call)
        if instance is None or instance.in_flight or type(link := instance.link) is not LockedChannel:
            return False
        if not link.flushed or len(call.arguments) > _MESSAGE_BYTES // 16:  # The socket must take all of it at once.
            return False
        call.future._start()
        instance.in_flight[call.serial] = call
        link.send([(call.serial, call.method, call.arguments, None)])
        return True

    def wait_until_sent(self) -> None:
        """Return once no call is left here. A task does so as it ends, so that it may leave answers unread.

        A call with stored values must have ended too, since the task's node may go as soon as it has no tasks.
        """
        with self.caller.lock:
            if (self._queue or self._with_stored_values) and not self.caller.closed_because:
                self._flushes += 1
                self.caller.wake(self)
                self._queue_emptied.wait_for(lambda: not self._queue and not self._with_stored_values)
                self._flushes -= 1

    def is_idle_or_call_back(self, callback: Callable[[], None]) -> bool:
        """Return True if all calls have ended. Otherwise arrange the callback for when they have.

        The garbage collector may call this in the middle of anything, so it takes no lock.
        """
        self._when_idle.append(callback)
        return not self._unanswered

    def cancel_unsent(self) -> None:
        with self.caller.lock:
            unsent = [call.future for call in self._queue]
        for future in unsent:
            future.cancel()
        self.caller.wake(self)

    # These make it a Follower.

    @property
    def is_waiting(self) -> bool:
        return bool(self._queue) and not self._instances

    def on_listing(self, listing: Listing) -> None:
        known = self._instances.get(listing.id)
        if listing.has_ended:
            self._ended[listing.id] = listing
        if known and (listing.has_ended or listing.epoch != known.epoch):
            del self._instances[listing.id]
            known.close()
            self._on_lost(known, listing.failure)
            known = None
        if listing.serving and known:
            known.serving = listing.serving
        elif listing.serving:
            self._has_asked = False
            self._instances[listing.id] = InstanceLink(
                self.caller,
                listing.id,
                listing.epoch,
                listing.serving,
                self._on_answers,
                lambda _: self.caller.wake(self),
            )

    def on_closed(self, reason: str) -> None:
        for instance in self._instances.values():
            instance.close()
            self._queue += instance.in_flight.values()
        self._instances = {}
        self._fail_queue(lambda: RunError(reason))

    def advance(self) -> None:
        for instance in self._instances.values():
            instance.finish_connecting()
            if instance.has_broken:
                self._on_lost(instance, _BROKEN_LINK)
        if len(self._ended) == len(self.ids):
            self._fail_queue(self._why_ended)
        elif self.is_waiting and not self._has_asked:
            self._has_asked = True
            self.caller.ask_for(self)
        elif self._queue and self._instances and all(map(_is_unreachable, self._instances.values())):
            addresses = ", ".join(instance.serving.address for instance in self._instances.values())
            self._fail_queue(lambda: RunError(f"actor {self.ids[0]} cannot be reached from this host, at {addresses}"))
        self._send_what_can_go()

    # Sending.

    def _send_what_can_go(self) -> None:
        queue = self._queue
        messages: dict[InstanceLink, list[Call]] = {}
        size = 0
        instance = None
        while queue and size < _MESSAGE_BYTES:
            call = queue[0]
            if call.future.done():  # It has been cancelled.
                self._end(queue.popleft(), None, is_over=True)
                continue
            if call.takes and call.inputs is None:
                if not all(future.done() for future in call.takes if future._has_task):
                    break
                self._take_inputs(call)
                continue
            if instance is None or len(self.ids) > 1:
                instance = self._choose(call)
            if instance is None:
                break
            if not instance.link:
                instance.connect()
                break
            if call.future._start():
                instance.in_flight[call.serial] = queue.popleft()
                messages.setdefault(instance, []).append((call.serial, call.method, call.arguments, call.inputs))
                size += len(call.arguments) + (sum(map(len, call.inputs)) if call.inputs else 0)
        for instance, calls in messages.items():
            assert instance.link
            instance.link.send(calls)
        if not queue:
            self._queue_emptied.notify_all()
        elif size >= _MESSAGE_BYTES:
            self.caller.wake(self)

    def _take_inputs(self, call: PendingCall) -> None:
        """Give the first call in the queue the values of its futures, or fail it if one of them has none."""
        futures = [future for future in call.takes if future._has_task]
        for future in futures:
            if future._has_failed:
                error = dependency_error(future, f"a call of {call.method}")
                self._end(self._queue.popleft(), Failed(error), is_over=not call.future._start())
                return
        try:
            call.inputs = [self._shortened(future._value or b"", call) for future in futures]
        except Unstorable as error:
            self._end(self._queue.popleft(), Failed(error), is_over=not call.future._start())

    def _shortened(self, value: bytes, call: PendingCall) -> bytes:
        """Return an input of a call, or a reference to it if it is large and can be stored."""
        if len(value) <= limits.CALL_INLINE_BYTES or not self.caller.large_values:
            return value
        reference = self.caller.large_values.write([value])
        self._with_stored_values += not call.stored
        call.stored += (reference,)
        return reference

    def _choose(self, call: PendingCall) -> InstanceLink | None:
        """Return the least busy instance that has room for a call, the nearest first."""
        instances = self._instances
        if len(self.ids) == 1:
            instance = instances.get(self.ids[0])
            return instance if instance and (instance.link or instance.is_candidate(monotonic())) else None
        now = monotonic()
        kind = self._methods[call.method]
        has_windows = not kind.is_async and not self._flushes
        best = best_rank = None
        for instance in instances.values():
            if has_windows and len(instance.in_flight) >= _window(instance, kind):
                continue
            if instance.is_candidate(now):
                rank = instance.rank(now)
                if best_rank is None or rank < best_rank:
                    best, best_rank = instance, rank
        return best

    # Outcomes.

    def _on_answers(self, instance: InstanceLink, answers: Answers) -> None:
        with self.caller.lock:
            instance.note_news(answers)
            ended = [(instance.in_flight.pop(serial), outcome) for serial, outcome in answers.answers]
            if self._queue:
                self.caller.wake(self)
        loader = self.caller.loader
        plain_count = 0
        for call, outcome in ended:
            if type(outcome) is bytes:
                try:
                    result = pickle.loads(outcome)
                    call.future._value = outcome
                except Exception:  # It is no pickle, or cannot be unpickled here.
                    if extent := extent_of(outcome):
                        self._take_large_result(instance, call, extent)
                        continue
                    call.future._value = outcome
                    result = load_outcome(loader, outcome)
            else:
                assert isinstance(outcome, Failure)
                result = failed_outcome(loader, instance.id, outcome)
            if call.stored:
                self._end(call, result, is_over=False)
                continue
            plain_count += 1
            if callbacks := call.future._finish(result):
                self.caller.run_later(callbacks)
        self._count_ended(plain_count)

    def _take_large_result(self, instance: InstanceLink, call: PendingCall, extent: Extent) -> None:
        caller = self.caller
        try:
            memory, call.future._untouched = caller.mapper.read(extent), caller.mapper.read(extent)
        except ValueLost:
            with caller.lock:
                self._lose(instance.id, [call], _LOST_RESULT)
            caller.wake(self)
            return
        large_values.remove(caller.run, extent)
        try:
            result = large_values.unpickle_bundle(memory)
        except Exception as error:
            error.add_note("This happened while the call's result was being unpickled.")
            result = Failed(error)
        self._end(call, result, is_over=False)

    def _on_lost(self, instance: InstanceLink, failure: Failure | None) -> None:
        calls, instance.in_flight = list(instance.in_flight.values()), {}
        self._lose(instance.id, calls, failure)

    def _lose(self, id: int, calls: list[PendingCall], failure: Failure | None) -> None:
        """Send again, or fail, calls that were in flight to an attempt that has gone."""
        again = []
        for call in calls:
            call.losses += 1
            if call.losses <= self._retries or len(self._ended) == len(self.ids):
                again.append(call)
            else:
                self._end(call, Failed(_interruption(id, call.method, failure)), is_over=False)
        self._queue = deque(sorted([*again, *self._queue], key=lambda call: call.serial))

    def _why_ended(self) -> BaseException:
        for listing in self._ended.values():
            if listing.failure and (error := failed_outcome(self.caller.loader, listing.id, listing.failure).error):
                note_copy(error, self.caller.run.path, listing.id)
                return error
        return TaskFailed(f"actor {self.ids[0]} has been ended", "cancelled", self.ids[0], None, "")

    def _fail_queue(self, make_error: Callable[[], BaseException]) -> None:
        while self._queue:
            call = self._queue.popleft()
            self._end(call, Failed(make_error()), is_over=not call.future._start())
        self._queue_emptied.notify_all()

    def _end(self, call: PendingCall, outcome: Any, is_over: bool) -> None:
        """Count a call as ended, and give its future the outcome unless it `is_over` already."""
        for extent in filter(None, map(extent_of, call.stored)) if call.stored else ():
            large_values.remove(self.caller.run, extent)
        if not is_over and (callbacks := call.future._finish(outcome)):
            self.caller.run_later(callbacks)
        if call.stored:
            with self.caller.lock:
                self._with_stored_values -= 1
                self._queue_emptied.notify_all()
        self._count_ended(1)

    def _count_ended(self, count: int) -> None:
        with self.caller.lock:
            self._unanswered -= count
        while not self._unanswered and self._when_idle:
            self.caller.run_later(self._when_idle.pop())


def _window(instance: InstanceLink, kind: MethodKind) -> float:
    return max(2 * kind.batch_size, min(_LARGEST_WINDOW, _WINDOW_SECONDS / (instance.seconds_each or 1e-9)), 1)


def _is_unreachable(instance: InstanceLink) -> bool:
    return bool(instance.unreachable_since) and monotonic() > instance.unreachable_since + UNREACHABLE_TIMEOUT


def _interruption(id: int, method: str, failure: Failure | None) -> TaskFailed:
    """Return the error of a call whose actor has gone."""
    if failure is None or failure.cause == "cancelled":
        failure = Failure("lost", "it was stopped")
    stderr = failure.stderr.decode(errors="replace")
    what = f"actor {id} went ({failure.cause}) before it answered a call of {method}: {failure.detail}"
    message = f"{what}; with `retries`, such calls are sent again\n{stderr}".rstrip()
    cause = "crash" if failure.cause == "exception" else failure.cause
    return TaskFailed(message, cause, id, failure.returncode, stderr)


def dependency_error(future: Any, what: str) -> TaskFailed:
    """Return the error of something that has waited for this future, which has failed or been cancelled."""
    error = future._exception
    why = "was cancelled" if error is None else f"failed: {error!r}"
    failed = TaskFailed(f"{what} failed (dependency): a future that it takes {why}", "dependency", 0, None, "")
    failed.__cause__ = error
    return failed
