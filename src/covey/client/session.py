"""A client's conversation with the root: an outbox that any thread fills, and a thread that reads the replies.

- One Submit request is unanswered at a time. What is submitted meanwhile piles up in the outbox, and leaves with the
  answer. So a task alone leaves at once, and a flood leaves in large blocks.
- The root gives the ids. Until then a task is known by its number among the session's own.
- Only the reader thread ends futures, through accepted_tasks.py. Their callbacks run on it too, after the replies.
"""

import os
import threading
from collections import deque
from collections.abc import Callable
from itertools import chain
from time import monotonic
from typing import Any

from covey.client.accepted_tasks import AcceptedTasks, fail_for_ended_run
from covey.client.connection import Connection
from covey.client.futures import TaskFuture
from covey.client.large_results import LargeResults
from covey.client.output_printer import OutputPrinter
from covey.client.python_internals import is_held_by_this_thread
from covey.client.submissions import Failed, PendingSubmission
from covey.client.unread_results import UnreadResults
from covey.data.loader import Loader
from covey.model import client_messages as messages
from covey.model import limits
from covey.model.errors import InputError, RunError
from covey.model.id_ranges import merge_spans
from covey.model.task_spec import Submission
from covey.model.tree_messages import Cancel, Printed
from covey.model.value_refs import is_pickle

TASK_BYTES = 48
"""What a task counts for in the backlog, besides its arguments."""

_FLUSH_BYTES = 1 << 20  # This much in the outbox, or read and not acknowledged, is sent without waiting for an answer.


class Session:
    """One client's tasks and requests in one run.

    `lock` guards the outbox and the backlog. A session that is the run's `owner` ends the run when it ends.
    """

    def __init__(self, connection: Connection, owner: bool, on_end: Callable[[], object]) -> None:
        """Start the reader thread, which calls `on_end` last of all."""
        self.run = connection.run
        self.owner = owner
        self.loader = Loader(self.run)
        self.lock = threading.RLock()
        self.callbacks: deque[Callable[[], None]] = deque()  # For the reader thread to run.
        # Each of these returns whether the session may close now, or else calls what it is given once it may.
        self.before_close: dict[object, Callable[[Callable[[], None]], bool]] = {}
        self._connection = connection
        self._on_end = on_end
        self._pid = os.getpid()
        self._changed = threading.Condition(self.lock)

        # On their way to the root.
        self.growing: PendingSubmission | None = None  # The last submission in the outbox, if tasks may join it.
        self._outbox: list[PendingSubmission] = []
        self._outbox_bytes = 0
        self._unanswered: deque[list[PendingSubmission]] = deque()  # One list for each Submit request.
        self._sealed_tasks = 0  # All that have been submitted, less those of an unsealed last submission.
        self._backlog_bytes = 0  # What the sealed tasks that have not ended count for.

        # At the root.
        self._abandoned: deque[tuple[list[PendingSubmission], bool]] = deque()  # The arguments of `abandon`.
        self._last_serial = 0
        self._answers: dict[int, messages.Answer | messages.Refused] = {}  # By serial.
        # The root pauses the run while a client has much to read, so it is told what has been.
        self._unacknowledged_replies = 0
        self._unacknowledged_bytes = 0

        self._refusal: Callable[[], Exception] | None = None  # Makes the error that says why no task is taken.
        self._is_closing = False
        self._has_sent_close = False
        self._has_ended = False

        # The results and shared values that the program has.
        self.large_results = LargeResults(self.loader, self._remake, self._send_due_if_safe)
        self.unread = UnreadResults()
        self.has_unkept_results = False  # It has submitted tasks with `keep=False`.
        self._released_keys: deque[bytes] = deque()
        self._waiting_threads = 0
        self._is_nested = os.environ.get("COVEY_DIR") == self.run.path

        # Only a driver that can be resumed sets these.
        self.serial_base = 0  # A task's serial is this plus its number.
        self.last_request: messages.Request | None = None  # It is sent once the session takes no more tasks.

        self._printer = OutputPrinter()
        self.tasks = AcceptedTasks(self, self.lock, self.large_results, self.unread, self._printer)
        self._reader = threading.Thread(target=self._read, name="covey", daemon=True)
        self._reader.start()

    # Submitting. The caller holds the lock.

    def admit(self) -> None:
        """Wait while the session has too many tasks, and raise if it takes no more."""
        if self._backlog_bytes > limits.BACKLOG_BYTES and not self.on_reader_thread:
            self.wait(lambda: self._backlog_bytes <= limits.BACKLOG_BYTES)
        if self._refusal:
            raise self._refusal()

    def add(self, submission: PendingSubmission) -> None:
        """Put a submission in the outbox. The caller then gives it tasks, and calls `note_growth`."""
        self._seal()
        submission.number = self._sealed_tasks + 1
        self._outbox.append(submission)
        self._outbox_bytes += TASK_BYTES * len(submission.inputs)
        if not submission.index:
            self.growing = submission

    def note_growth(self, size: int) -> None:
        """Note that the last submission has gained tasks of so many bytes, and send the outbox if it is time."""
        self._outbox_bytes += size
        if not self._unanswered or self._outbox_bytes > _FLUSH_BYTES:
            self._flush()

    def reference_to(self, future: TaskFuture[Any]) -> int:
        """Return what a submission calls a task of this run: its id, or its negated number if it has no id yet."""
        submission = future._submission
        if submission.first or submission.session is not self:
            return future.id
        return -(submission.number + future._offset)

    def _seal(self) -> None:
        """Let no more tasks join the last submission, and count those that it has."""
        self.growing = None
        if not self._outbox:
            return
        submission = self._outbox[-1]
        if submission.number <= self._sealed_tasks:  # It has been sealed already.
            return
        if submission.args:
            submission.count = len(submission.args)
            submission.weight = TASK_BYTES + sum(map(len, submission.args)) // submission.count
        self._sealed_tasks += submission.count
        self._backlog_bytes += submission.weight * submission.count

    def _flush(self, *more: messages.Request) -> None:
        """Send the outbox, then the acknowledgement of replies, then these requests.

        The acknowledgement lets the root forget results, so it must follow the tasks that may depend on them.
        """
        try:
            requests: list[messages.Request] = []
            if self._outbox:
                requests.append(self._take_outbox())
            if self._unacknowledged_replies:
                requests.append(messages.Seen(self._unacknowledged_replies))
                self._unacknowledged_replies = self._unacknowledged_bytes = 0
            self._connection.send(*requests, *more)
        except BaseException:  # Interrupted halfway, the two ends would never agree again.
            self._connection.hang_up()
            raise

    def _take_outbox(self) -> messages.Submit:
        self._seal()
        outbox, self._outbox = self._outbox, []
        self._outbox_bytes = 0
        self._unanswered.append(outbox)
        tasks: list[Submission] = []
        existing = {}
        for each in outbox:
            if each.existing:
                existing[len(tasks)] = each.existing
            calls = each.calls.for_journal(each.serial) if each.calls else None
            each.calls = None
            args = each.args or None
            tasks.append(Submission(each.template, each.count, args, each.index, each.after, each.inputs, calls=calls))
            if self.tasks.spent_arguments:
                each.stored_args = {offset: data for offset, data in enumerate(each.args) if not is_pickle(data)}
            each.args = []
            each.inputs = each.takes = ()
            each.unended = each.count
        return messages.Submit(tasks, existing=existing or None)

    # Asking.

    @property
    def has_ended(self) -> bool:
        return self._has_ended

    @property
    def on_reader_thread(self) -> bool:
        """Whether the caller is the reader thread, as a future's callback is."""
        return threading.get_ident() == self._reader.ident

    def send(self, request: messages.Request) -> None:
        """Send a request, after all that has been submitted. It is dropped if the session has ended."""
        with self.lock:
            if not self._has_ended:
                self._flush(request)

    def wait(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Wait until replies have made the condition true, or the session has ended. Return whether it is true."""
        with self.lock:
            self._waiting_threads += 1
            if self.unread.is_paused:
                self._send_due()
        try:
            if self.on_reader_thread:
                self._read_until(condition, timeout)
            else:
                with self.lock:
                    self._changed.wait_for(lambda: condition() or self._has_ended, timeout)
        finally:
            with self.lock:
                self._waiting_threads -= 1
        return bool(condition())

    def wake_waiters(self) -> None:
        """Have those in `wait` test their conditions, which something other than a reply has changed."""
        with self.lock:
            self._changed.notify_all()

    def ask(self, question: Callable[[int], messages.Request]) -> messages.Answer:
        """Send the request that `question` makes of a new serial, and return the root's answer to it."""
        with self.lock:
            self._last_serial += 1
            serial = self._last_serial
        self.send(question(serial))
        if not self.wait(lambda: serial in self._answers):
            raise RunError(f"the run in {self.run.path} has ended")
        answer = self._answers.pop(serial)
        if isinstance(answer, messages.Refused):
            raise InputError(answer.reason)
        return answer

    def mute_tasks(self) -> None:
        """Show nothing more of what tasks print."""
        self._printer.is_muted = True

    def synchronise(self) -> None:
        """Wait until the root has started, and has handled all that was sent."""
        self.ask(lambda serial: messages.Wait(serial, []))

    def watch(self, id: int) -> TaskFuture[Any]:
        """Return a future of any task of the run."""
        with self.lock:
            if submission := self.tasks.watched.get(id):
                future: TaskFuture[Any] = submission.futures[0]
                return future
            future = self.tasks.begin_watching(id)
        try:
            answer = self.ask(lambda serial: messages.Watch(serial, id))
        except BaseException:
            self.tasks.stop_watching(id)
            raise
        if answer.ended and self.tasks.stop_watching(id) is future._submission:
            self.tasks.end_from_journals(future._submission)
        return future

    # Results and shared values.

    def _remake(self, id: int, lost: bytes) -> Any:
        """Have a task run again whose result is lost, and return its outcome, or None if the run has ended."""
        with self.lock:
            if self._has_ended:
                return None
            watched = self.tasks.watched.get(id)
            future = (watched and watched.futures[0]) or self.tasks.begin_watching(id)
            self._flush(messages.Remake(id, lost))
        if not self.wait(future.done) or self._has_ended:
            return None
        if future._has_failed:
            return Failed(future._exception)
        return future._large or future._result

    def release_shared(self, key: bytes) -> None:
        """Let workers drop a shared value. The garbage collector calls this."""
        self._released_keys.append(key)
        self._send_due_if_safe()

    def note_read(self, size: int) -> None:
        """Note that the program has taken so many bytes of a map's results."""
        self.unread.add(-size)
        if self.unread.is_paused:
            self._send_due_if_safe()

    def _send_due_for_values(self) -> None:
        """Release what the program has let go of, and pause the run while it has too much to read.

        There is no pause while the program may be waiting for a task, since it would then wait for ever.
        """
        ids = self.large_results.take_released()
        if ids or self._released_keys:
            keys = [self._released_keys.popleft() for _ in range(len(self._released_keys))]
            self._flush(messages.Release(ids, keys))
        may_wait = self._waiting_threads or self.tasks.unended_futures or self.tasks.watched or self._is_closing
        if self.unread.take_change(may_pause=not may_wait and not self._is_nested):
            self._flush(messages.HoldBack(self.unread.is_paused))

    def _try_last_fetch(self) -> bool:
        """Fetch the results that hanging up would free, or return False and leave that to the reader thread."""
        if self.has_unkept_results and not self.on_reader_thread:  # That may be handing out the last results.
            self._flush(messages.Wait(0, []))
            return False
        self.large_results.fetch_unkept()
        return True

    # Ending. The garbage collector may call the first two, in the middle of anything.

    def abandon(self, submissions: list[PendingSubmission], resumable: bool) -> None:
        """Cancel those of their tasks that have not started. If `resumable`, a resumed run takes them up."""
        if submissions:
            # The next driver may not abandon them, and must then be able to run them.
            self._abandoned.append((submissions, resumable or bool(self.serial_base)))
        self._send_due_if_safe()

    def close(self) -> None:
        """Take no more tasks, and end once those that there are have ended."""
        if not all(is_ready(self.close) for is_ready in list(self.before_close.values())):
            return
        self._refusal = self._refusal or (lambda: RuntimeError("cannot schedule new futures after shutdown"))
        self._is_closing = True
        self._send_due_if_safe()

    def cancel_waiting(self) -> None:
        """Cancel all of the session's tasks that have not started."""
        self.wait(lambda: not self._unanswered and not self._outbox)
        with self.lock:
            self.send(Cancel(self.tasks.spans(), "withdraw", resumable=bool(self.serial_base)))

    def stop(self) -> None:
        """End at once, and end the run too if this session owns it."""
        if os.getpid() == self._pid:
            self._connection.hang_up()

    def disown(self) -> None:
        """Make the session useless in a forked child, where the connection to the root is still the parent's."""
        self.lock = threading.RLock()  # A thread that does not exist here may have held the old one.
        self._changed = threading.Condition(self.lock)
        self._has_ended = True
        self._backlog_bytes = 0
        self._refusal = lambda: RunError("a forked process cannot use its parent's Ensemble; call covey.connect(dir)")

    def join(self) -> None:
        """Wait until the session has ended."""
        if os.getpid() == self._pid and not self.on_reader_thread:
            # Thread.join alone would not do: once it has been interrupted, it takes the thread for dead.
            self.wait(lambda: False)
            self._reader.join()

    def _send_due_if_safe(self) -> None:
        """Call `_send_due`, unless this thread is in the middle of changing the session.

        In that case it is about to cause a reply or is handling one, and the reader thread makes the call afterwards.
        """
        if not self._has_ended and os.getpid() == self._pid and not is_held_by_this_thread(self.lock):
            with self.lock:
                self._send_due()

    def _send_due(self) -> None:
        """Send what had to wait for the root's answers: the outbox, cancellations, and the request to close."""
        if self._has_ended:
            return
        if (self._outbox and not self._unanswered) or self._unacknowledged_bytes > _FLUSH_BYTES:
            self._flush()
        while self._abandoned and not self._unanswered:
            submissions, resumable = self._abandoned.popleft()
            spans = merge_spans(submission.span for submission in submissions)
            self._flush(Cancel(spans, "withdraw", resumable))
        self._send_due_for_values()
        if self._is_closing and not self._has_sent_close and not self._unanswered:
            if request := self.last_request:
                self.last_request = None
                self._flush(request)
            if self.owner:
                self._has_sent_close = True
                self._flush(messages.Close(when_done=True, last_call=self.has_unkept_results))
            elif self.tasks.are_all_long_lived() and self._try_last_fetch():
                self._has_sent_close = True
                self._connection.hang_up()

    # The reader thread.

    def _read(self) -> None:
        try:
            while not self._has_ended:
                self._take_replies(None)
                while self.callbacks:
                    self.callbacks.popleft()()
        except BaseException as error:
            self._on_closed(messages.Closed(f"its client failed: {error!r}"))
            raise
        finally:
            self._connection.close()
            self.large_results.outlive_run()
            if self.tasks.spent_arguments:
                self.tasks.spent_arguments.close()
            self._on_end()

    def _read_until(self, condition: Callable[[], object], timeout: float | None) -> None:
        """Go on taking replies on behalf of a callback that waits, since no other thread would."""
        deadline = None if timeout is None else monotonic() + timeout
        while not condition() and not self._has_ended:
            seconds_left = None if deadline is None else deadline - monotonic()
            if seconds_left is not None and seconds_left <= 0:
                return
            self._take_replies(seconds_left)

    def _take_replies(self, timeout: float | None) -> None:
        tasks = self.tasks
        for reply in self._connection.receive(timeout):
            if type(reply) is messages.Results:
                tasks.on_results(reply)
                self._note_read(reply)
            elif type(reply) is messages.Accepted:
                self._on_accepted(reply)
            elif type(reply) is messages.BulkResults:
                tasks.early.add(reply)
                self._note_read(reply)
            elif type(reply) is messages.Running:
                tasks.on_running(reply.first, reply.end)
            elif type(reply) is messages.Failures:
                tasks.on_failures(reply)
            elif type(reply) is messages.EndedBefore:
                tasks.on_ended_before(reply.first, reply.end)
            elif type(reply) is Printed:
                self._printer.show(reply)
                self._note_read(reply)
            elif type(reply) is messages.Progressed:
                tasks.on_progress(reply.id, reply.value)
            elif type(reply) is messages.Notice:
                self._printer.show_notice(reply.text)
            elif type(reply) is messages.LastCall:
                self.large_results.fetch_unkept()
                self.send(messages.Close(when_done=True))
            elif type(reply) is messages.Closed:
                self._on_closed(reply)
            elif isinstance(reply, messages.Answer | messages.Refused):
                self._answers[reply.serial] = reply
            if tasks.early.values:
                for results in tasks.early.take_due():
                    tasks.on_results(results)
        with self.lock:
            self._backlog_bytes -= tasks.take_ended_bytes()
            self._send_due()
            if self._waiting_threads:
                self._changed.notify_all()

    def _note_read(self, reply: messages.Results | messages.BulkResults | Printed) -> None:
        with self.lock:
            self._unacknowledged_replies += 1
            self._unacknowledged_bytes += messages.backlog_bytes_of(reply)

    def _on_accepted(self, reply: messages.Accepted) -> None:
        """Give ids to the tasks of the oldest unanswered request, and send those that have piled up since."""
        with self.lock:
            self.tasks.accept(self._unanswered.popleft(), reply)
            if self._outbox and not self._unanswered:
                self._flush()

    def _on_closed(self, reply: messages.Closed) -> None:
        """Fail every task that has not ended, wherever it has got to, and end the session."""
        message = f"the run in {self.run.path} has ended"
        if reply.reason:
            message += f": {reply.reason}"
        for results in self.tasks.early.take_all():
            self.tasks.on_results(results)
        with self.lock:
            self._refusal = self._refusal or (lambda: RunError(message))
            self._seal()
            parts = self.tasks.take_all(chain(self._outbox, *self._unanswered))
            self._outbox = []
            self._unanswered.clear()
        fail_for_ended_run(parts, message)
        with self.lock:
            self._has_ended = True
            self._changed.notify_all()
