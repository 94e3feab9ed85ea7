"""The tasks of a session that have their ids and have not ended, and what the root's news of them does."""

import os
import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from covey.client.early_results import EarlyResults
from covey.client.futures import FutureSubmission, TaskFuture
from covey.client.large_results import LargeResults
from covey.client.outcomes import RootCauses, failed_outcome, load_outcomes
from covey.client.output_printer import OutputPrinter
from covey.client.submissions import Failed, PendingSubmission, SessionOfTasks
from covey.client.unread_results import UnreadResults
from covey.client.unseen_failures import note_failure
from covey.model import client_messages as messages
from covey.model.errors import RunError
from covey.model.id_ranges import RangeMap, merge_spans
from covey.model.task_spec import Span, Template
from covey.model.value_refs import result_of

if TYPE_CHECKING:
    from covey.client.spent_arguments import SpentArguments

_BEYOND_ALL_IDS = 1 << 63

_Part = tuple[int, int, PendingSubmission]
"""The first id and the end of some tasks, and the submission that they belong to."""


class AcceptedTasks:
    """A session's own tasks that the root has accepted, and those of anyone's that it watches.

    `lock` is the session's. Only the session's reader thread passes on replies.
    """

    def __init__(
        self,
        session: SessionOfTasks,
        lock: threading.RLock,
        large_results: LargeResults,
        unread: UnreadResults,
        printer: OutputPrinter,
    ) -> None:
        self._session = session
        self._run_path = session.run.path
        self._loader = session.loader
        self._lock = lock
        self._large_results = large_results
        self._printer = printer
        self._root_causes = RootCauses()
        self._is_in_worker = "COVEY_WORKER" in os.environ  # It runs many tasks, and its exit is nobody's.

        self._unended: RangeMap[PendingSubmission] = RangeMap()
        self._ended_bytes = 0  # What the tasks have counted for that have ended since `take_ended_bytes`.
        self.unended_futures = 0
        self.watched: dict[int, FutureSubmission] = {}  # By id.
        self.early = EarlyResults(self._unended, unread)
        self.spent_arguments: SpentArguments | None = None  # It comes with the first call whose arguments are stored.

        # Only a driver that can be resumed sets this. See `PastResults`.
        self.past_results: Callable[[int], tuple[int, int, list[bytes]] | None] | None = None

    # The caller of these holds the lock.

    def note_stored(self, arguments: bytes) -> None:
        """Note that the arguments of a new call have been stored in the run directory."""
        if not self.spent_arguments:
            from covey.client.spent_arguments import SpentArguments

            self.spent_arguments = SpentArguments(self._session.run)
        self.spent_arguments.note_packed(arguments)

    def accept(self, submissions: list[PendingSubmission], reply: messages.Accepted) -> None:
        """Give ids to the tasks of one Submit request."""
        first, existing = reply.first, reply.existing
        for position, submission in enumerate(submissions):
            if existing and position in existing:
                submission.first = existing[position]
            else:
                submission.first = first
                first += submission.count
            self._unended.put(submission.first, submission.first + submission.count, submission)
            if type(submission) is FutureSubmission:
                self.unended_futures += submission.count

    def take_ended_bytes(self) -> int:
        """Return by how much the session's backlog has shrunk since the last call."""
        ended_bytes, self._ended_bytes = self._ended_bytes, 0
        return ended_bytes

    def spans(self) -> list[Span]:
        """Return the ids of the session's own tasks."""
        return merge_spans((first, end) for first, end, _ in self._unended)

    def are_all_long_lived(self) -> bool:
        """Return whether the session's own tasks, if it has any, are actors and services."""
        return all(submission.template.needs.role for _, _, submission in self._unended)

    def begin_watching(self, id: int) -> TaskFuture[Any]:
        """Return a new future that ends when the root next says that this task has."""
        submission = self.watched[id] = FutureSubmission(self._session, Template())
        submission.first = id
        submission.count = 1
        future: TaskFuture[Any] = TaskFuture(submission, 0)
        submission.futures.append(future)
        return future

    def take_all(self, unaccepted: Iterable[PendingSubmission]) -> list[_Part]:
        """Forget all tasks, and return them with those of these submissions, for `fail_for_ended_run`."""
        parts = self._unended.take(0, _BEYOND_ALL_IDS)
        parts += [(*submission.span, submission) for submission in (*self.watched.values(), *unaccepted)]
        self.watched = {}
        return parts

    # Outcomes.

    def outcomes_of(self, first: int, values: list[bytes]) -> list[Any]:
        """Return the outcomes of consecutive tasks that have these results. A large one is not fetched yet."""
        return load_outcomes(self._loader, first, values, self._large_results.defer)

    def stop_watching(self, id: int) -> FutureSubmission | None:
        return self.watched.pop(id, None)

    def end_from_journals(self, submission: FutureSubmission) -> None:
        """End the future of a watched task that had ended before, of which the root will say no more."""
        id = submission.first
        ended = self._loader.reader(id).state.ended.at(id)
        if ended and ended.failure:
            submission.on_ended(0, [failed_outcome(self._loader, id, ended.failure)], None)
        else:
            values = [self._loader.journalled(id)]
            submission.on_ended(0, self.outcomes_of(id, values), values)

    # The root's replies.

    def on_running(self, first: int, end: int) -> None:
        for low, high, submission in self._unended.get(first, end):
            submission.on_started(low - submission.first, high - submission.first)
        for id in self._watched_among(first, end):
            self.watched[id].on_started(0, 1)

    def on_progress(self, id: int, value: bytes) -> None:
        for submission in filter(None, (self._unended.at(id), self.watched.get(id))):
            submission.on_progress(id - submission.first, value)

    def on_results(self, reply: messages.Results) -> None:
        first = reply.first
        values = reply.values or [result_of(id) for id in range(first, reply.end)]
        outcomes = self.outcomes_of(first, values)
        for low, high, submission in self._take_ended(first, first + len(outcomes)):
            part = slice(low - first, high - first)
            submission.on_ended(low - submission.first, outcomes[part], values[part])

    def on_ended_before(self, first: int, end: int) -> None:
        """End tasks whose outcomes are only in the journals."""
        while first < end:
            if stretch := self.past_results and self.past_results(first):
                values = stretch[2][: end - first]
            elif (ended := self._loader.reader(first).state.ended.at(first)) and ended.failure:
                stop = min(end, self._loader.reader(first).state.ended.get(first, end)[0][1])
                self.on_failures(messages.Failures(first, stop, ended.failure))
                first = stop
                continue
            else:
                values = [self._loader.journalled(first)]
            self.on_results(messages.Results(first, first + len(values), values))
            first += len(values)

    def on_failures(self, reply: messages.Failures) -> None:
        parts = self._take_ended(reply.first, reply.end)
        failure = self._root_causes.explain(reply.first, reply.end, reply.failure)

        def outcome_for(id: int) -> Failed:
            outcome = failed_outcome(self._loader, id, failure)
            if outcome.error is not None and not self._is_in_worker:
                note_failure(outcome.error, self._run_path, id, failure, self._root_causes.origin_of(id, failure))
            return outcome

        _fail(parts, outcome_for)

    def _take_ended(self, first: int, end: int) -> list[_Part]:
        """Forget these tasks, which have ended, and return the submissions that wait for them."""
        if self._printer.unfinished_lines:
            self._printer.finish(first, end)
        with self._lock:
            parts = self._unended.take(first, end)
            for low, high, submission in parts:
                self._ended_bytes += submission.weight * (high - low)
                if type(submission) is FutureSubmission:
                    self.unended_futures -= high - low
                elif self.early.values:
                    self.early.note_change(submission)
                if submission.stored_args and self.spent_arguments:
                    for offset in range(low - submission.first, high - submission.first):
                        if arguments := submission.stored_args.pop(offset, None):
                            self.spent_arguments.note_ended(arguments)
                if submission.shared_keys:
                    submission.unended -= high - low
                    if not submission.unended:
                        submission.shared_keys = None
        if self.watched:
            parts += [(id, id + 1, self.watched.pop(id)) for id in self._watched_among(first, end)]
        return parts

    def _watched_among(self, first: int, end: int) -> list[int]:
        # Either the span or the watched tasks may be many, so this goes through the fewer.
        candidates = range(first, end) if end - first < len(self.watched) else list(self.watched)
        return [id for id in candidates if first <= id < end and id in self.watched]


def fail_for_ended_run(parts: list[_Part], message: str) -> None:
    _fail(parts, lambda _: Failed(RunError(message)))


def _fail(parts: list[_Part], outcome_for: Callable[[int], Failed]) -> None:
    for first, end, submission in parts:
        submission.on_failed(first - submission.first, end - submission.first, outcome_for)
