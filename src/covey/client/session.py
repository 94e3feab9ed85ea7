"""A client's conversation with the root: an outbox that any thread fills, and a thread that reads the replies.

- One submission is unanswered at a time. What is submitted meanwhile piles up, and leaves with the answer. So a task
  alone leaves at once, and a flood leaves in large blocks.
- The root gives the ids. Until then a task is known by its number among the session's own.
- Only the reader ends futures. Their callbacks run on it too, after the replies that have come.
"""

import os
import threading
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any

from covey.client.connection import Connection
from covey.client.futures import FutureSubmission, TaskFuture
from covey.client.outcomes import OutputPrinter, RootCauses, load_all, outcome_of
from covey.client.submissions import Failed, PendingSubmission
from covey.data.loader import Loader
from covey.model import client_messages as r
from covey.model import limits
from covey.model.errors import InputError, RunError
from covey.model.id_ranges import RangeMap, merge_spans
from covey.model.task_spec import Submission, Template
from covey.model.tree_messages import WITHDRAW, Mark, Printed
from covey.model.value_refs import result_of

TASK_BYTES = 48
"""What a task weighs in the backlog besides its arguments."""

_PILE_BYTES = 1 << 20  # leave without waiting for the answer


class Session:
    def __init__(self, connection: Connection, owner: bool, on_end: Callable[[], object]) -> None:
        self.run = connection.run
        self.lock = threading.RLock()
        self.callbacks: deque[Callable[[], None]] = deque()
        self.loader = Loader(self.run)
        self._connection, self.owner, self._on_end = connection, owner, on_end
        self._pid = os.getpid()
        self._changed = threading.Condition(self.lock)

        self.open: PendingSubmission | None = None  # the last in the outbox, if tasks may join it
        self._bundles: list[PendingSubmission] = []
        self._piled = self._backlog = 0
        self._submitted = 0  # without the last bundle in the outbox
        self._unanswered: deque[list[PendingSubmission]] = deque()
        self._seen = self._seen_bytes = 0

        self._live: RangeMap[PendingSubmission] = RangeMap()
        self._watched: dict[int, FutureSubmission] = {}
        self._answers: dict[int, r.Answer | r.Refused] = {}
        self._serials = 0
        self._abandoned: deque[tuple[list[PendingSubmission], int]] = deque()
        self._refusal: Callable[[], Exception] | None = None  # why nothing more can be submitted
        self._closing = self._close_sent = self._ended = False

        self._echo, self._origins = OutputPrinter(), RootCauses()
        self._reader = threading.Thread(target=self._read, name="covey", daemon=True)
        self._reader.start()

    # Submitting. The caller holds the lock.

    def admit(self) -> None:
        """Raise if the session takes no more tasks, and wait while it has too many."""
        if self._backlog > limits.BACKLOG_BYTES and not self.is_reader:
            self.wait(lambda: self._backlog <= limits.BACKLOG_BYTES)
        if self._refusal:
            raise self._refusal()

    def add(self, bundle: PendingSubmission) -> None:
        self._seal()
        bundle.number = self._submitted + 1
        self._bundles.append(bundle)
        self.open = None if bundle.inputs or bundle.index else bundle

    def grown(self, size: int) -> None:
        """The last bundle has gained tasks of this weight."""
        self._piled += size
        if not self._unanswered or self._piled > _PILE_BYTES:
            self._flush()

    def reference(self, future: TaskFuture[Any]) -> int:
        """What to call a task of this run in a submission."""
        bundle = future._bundle
        return future.id if bundle.first or bundle.session is not self else -(bundle.number + future._offset)

    def _seal(self) -> None:
        if self._bundles and (bundle := self._bundles[-1]).number > self._submitted:
            if bundle.args:
                bundle.count = len(bundle.args)
                bundle.weight = TASK_BYTES + sum(map(len, bundle.args)) // bundle.count
            self._submitted += bundle.count
            self._backlog += bundle.weight * bundle.count
        self.open = None

    def _flush(self, *more: r.Request) -> None:
        """Seen goes after the submission, which may depend on results that it did not have."""
        try:
            requests: list[r.Request] = []
            if self._bundles:
                self._seal()
                bundles, self._bundles, self._piled = self._bundles, [], 0
                self._unanswered.append(bundles)
                tasks = [Submission(g.template, g.count, g.args or None, g.index, g.after, g.inputs) for g in bundles]
                requests.append(r.Submit(tasks))
                for bundle in bundles:
                    bundle.args, bundle.inputs = [], ()
            if self._seen:
                requests.append(r.Seen(self._seen))
                self._seen = self._seen_bytes = 0
            self._connection.send(*requests, *more)
        except BaseException:  # Interrupted halfway, the two ends would never agree again.
            self._connection.hang_up()
            raise

    # Asking.

    @property
    def is_reader(self) -> bool:
        return threading.get_ident() == self._reader.ident

    def send(self, request: r.Request) -> None:
        with self.lock:
            if not self._ended:
                self._flush(request)

    def wait(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Wait until replies have made the condition true, or the session has ended."""
        if self.is_reader:
            deadline = None if timeout is None else monotonic() + timeout
            while not (condition() or self._ended) and (deadline is None or monotonic() < deadline):
                self._take_replies(None if deadline is None else deadline - monotonic())
        else:
            with self.lock:
                self._changed.wait_for(lambda: condition() or self._ended, timeout)
        return bool(condition())

    def ask(self, question: Callable[[int], r.Request]) -> r.Answer:
        with self.lock:
            self._serials += 1
            serial = self._serials
        self.send(question(serial))
        if not self.wait(lambda: serial in self._answers):
            raise RunError(f"the run in {self.run.path} has ended")
        if isinstance(answer := self._answers.pop(serial), r.Refused):
            raise InputError(answer.reason)
        return answer

    def watch(self, id: int) -> TaskFuture[Any]:
        """A future of any task of the run."""
        with self.lock:
            if bundle := self._watched.get(id):
                return bundle.futures[0]  # type: ignore[no-any-return]
            bundle = self._watched[id] = FutureSubmission(self, Template())
            bundle.first, bundle.count = id, 1
            bundle.futures.append(future := TaskFuture[Any](bundle, 0))
        try:
            ended = self.ask(lambda serial: r.Watch(serial, id)).ended
        except BaseException:
            self._watched.pop(id, None)
            raise
        if ended and self._watched.pop(id, None) is bundle:
            record = self.loader.archive(id).history.ended.at(id)
            if record and record.failure:
                bundle.ended(0, [outcome_of(self.loader, id, record.failure)], None)
            else:
                bundle.ended(0, load_all(self.loader, [result_of(id)]), [result_of(id)])
        return future

    # Ending. The first two are also called by the garbage collector, in the middle of anything.

    def abandon(self, bundles: list[PendingSubmission], mark: int) -> None:
        """Cancel those of their tasks that have not started."""
        if bundles:
            self._abandoned.append((bundles, mark))
        self._tidy_if_safe()

    def close(self) -> None:
        """Take no more tasks, and end once those that there are have ended."""
        self._refusal = self._refusal or (lambda: RuntimeError("cannot schedule new futures after shutdown"))
        self._closing = True
        self._tidy_if_safe()

    def cancel_waiting(self) -> None:
        self.wait(lambda: not self._unanswered and not self._bundles)
        with self.lock:
            spans = merge_spans((first, end) for first, end, _ in self._live)
            self.send(Mark(spans, WITHDRAW))

    def stop(self) -> None:
        """End at once, and with it the run if this session owns it."""
        if os.getpid() == self._pid:
            self._connection.hang_up()

    def disown(self) -> None:
        """In a forked child, where the line to the root is still the parent's."""
        self.lock, self._ended, self._backlog = threading.RLock(), True, 0
        self._changed = threading.Condition(self.lock)
        self._refusal = lambda: RunError("a forked process cannot use its parent's Ensemble; call covey.connect(dir)")

    def join(self) -> None:
        if os.getpid() == self._pid and not self.is_reader:
            # Not Thread.join, which takes the thread for dead once it has been interrupted.
            self.wait(lambda: False)
            self._reader.join()

    def _tidy_if_safe(self) -> None:
        """A thread that holds the lock is about to cause a reply or is handling one, and the reader tidies then."""
        if os.getpid() == self._pid and not self.lock._is_owned():  # type: ignore[attr-defined]
            with self.lock:
                self._tidy()

    def _tidy(self) -> None:
        if self._ended:
            return
        if (self._bundles and not self._unanswered) or self._seen_bytes > _PILE_BYTES:
            self._flush()
        while self._abandoned and not self._unanswered:
            bundles, mark = self._abandoned.popleft()
            self._flush(Mark(merge_spans(bundle.span for bundle in bundles), mark))
        if self._closing and not self._close_sent and not self._unanswered:
            if self.owner:
                self._close_sent = True
                self._flush(r.Close(when_done=True))
            elif not self._live:
                self._close_sent = True
                self._connection.hang_up()

    # The reader.

    def _read(self) -> None:
        try:
            while not self._ended:
                self._take_replies(None)
                while self.callbacks:
                    self.callbacks.popleft()()
        except BaseException as error:
            self._on_closed(r.Closed(f"its client failed: {error!r}"))
            raise
        finally:
            self._connection.close()
            self._on_end()

    def _take_replies(self, timeout: float | None) -> None:
        for reply in self._connection.receive(timeout):
            if type(reply) is r.Results:
                values = reply.values or [result_of(id) for id in range(reply.first, reply.end)]
                self._deliver(reply.first, load_all(self.loader, values), values)
                self._note_seen(reply)
            elif type(reply) is r.Accepted:
                self._on_accepted(reply.first)
            elif type(reply) is r.Running:
                self._on_running(reply.first, reply.end)
            elif type(reply) is r.Failures:
                self._on_failures(reply)
            elif type(reply) is Printed:
                self._echo.show(reply)
                self._note_seen(reply)
            elif type(reply) is r.Notice:
                self._echo.show(Printed(0, 2, f"covey: {reply.text}\n".encode()))
            elif type(reply) is r.Closed:
                self._on_closed(reply)
            elif isinstance(reply, r.Answer | r.Refused):
                self._answers[reply.serial] = reply
        with self.lock:
            self._tidy()
            self._changed.notify_all()

    def _note_seen(self, reply: r.Results | Printed) -> None:
        with self.lock:
            self._seen += 1
            self._seen_bytes += r.weight(reply)

    def _on_accepted(self, first: int) -> None:
        with self.lock:
            for bundle in self._unanswered.popleft():
                bundle.first = first
                first += bundle.count
                self._live.put(bundle.first, first, bundle)
            if self._bundles and not self._unanswered:
                self._flush()

    def _on_running(self, first: int, end: int) -> None:
        for low, high, bundle in self._live.get(first, end):
            bundle.started(low - bundle.first, high - bundle.first)
        for id in self._watched_among(first, end):
            self._watched[id].started(0, 1)

    def _on_failures(self, reply: r.Failures) -> None:
        if self._echo.unfinished:
            self._echo.finish(reply.first, reply.end)
        with self.lock:
            spans = self._take(reply.first, reply.end)
        spans += [(id, id + 1, self._watched.pop(id)) for id in self._watched_among(reply.first, reply.end)]
        failure = self._origins.explain(reply.first, reply.end, reply.failure)
        for first, end, bundle in spans:
            bundle.fail(first - bundle.first, end - bundle.first, lambda id: outcome_of(self.loader, id, failure))

    def _deliver(self, first: int, outcomes: list[Any], values: list[bytes]) -> None:
        end = first + len(outcomes)
        if self._echo.unfinished:
            self._echo.finish(first, end)
        with self.lock:
            spans = self._take(first, end)
        if self._watched:
            spans += [(id, id + 1, self._watched.pop(id)) for id in self._watched_among(first, end)]
        for low, high, bundle in spans:
            part = slice(low - first, high - first)
            bundle.ended(low - bundle.first, outcomes[part], values[part])

    def _take(self, first: int, end: int) -> list[tuple[int, int, PendingSubmission]]:
        spans = self._live.take(first, end)
        for low, high, bundle in spans:
            self._backlog -= bundle.weight * (high - low)
        return spans

    def _watched_among(self, first: int, end: int) -> list[int]:
        ids = range(first, end) if end - first < len(self._watched) else list(self._watched)
        return [id for id in ids if first <= id < end and id in self._watched]

    def _on_closed(self, reply: r.Closed) -> None:
        message = f"the run in {self.run.path} has ended" + (f": {reply.reason}" if reply.reason else "")
        with self.lock:
            self._refusal = self._refusal or (lambda: RunError(message))
            self._seal()
            parts = [(g, low - g.first, high - g.first) for low, high, g in self._live.take(0, 1 << 63)]
            whole = [*self._watched.values(), *self._bundles, *(g for bundles in self._unanswered for g in bundles)]
            self._watched, self._bundles = {}, []
            self._unanswered.clear()
        for bundle, first, end in parts + [(bundle, 0, bundle.count) for bundle in whole]:
            bundle.fail(first, end, lambda _: Failed(RunError(message)))
        with self.lock:
            self._ended = True
            self._changed.notify_all()
