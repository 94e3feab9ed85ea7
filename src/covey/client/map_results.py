"""Yields the results of `map` in order, with no future for each task."""

import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from itertools import repeat, starmap
from time import monotonic
from typing import TYPE_CHECKING, Any

from covey.client.large_results import STAND_INS, LargeResult
from covey.client.submissions import Failed, PendingSubmission
from covey.client.unseen_failures import note_seen
from covey.model.task_spec import Template
from covey.model.value_refs import bytes_behind, total_length

if TYPE_CHECKING:
    from covey.client.session import Session

_MOST_GATHERING_SECONDS = 0.02


class _WithStandIns(list[Any]):
    """A list of outcomes of which some are not the results themselves."""


class MapResults:
    """The outcomes of one call of `map`. A position counts its tasks from 0."""

    def __init__(self, session: "Session") -> None:
        self.session = session
        self.size = 0  # The tasks submitted so far.
        self._arrived: dict[int, list[Any]] = {}  # Lists of consecutive outcomes, by the position of their first.
        self._unended: dict[PendingSubmission, None] = {}  # The submissions that still have tasks, in order.
        self._sizes: dict[int, int] = {}  # The bytes that each of the lists counts for, by the same position.
        self._is_wanted = True
        self._errors: list[BaseException | None] = []  # Once it has raised one, the program knows enough of all.
        self._has_raised = False

    def note_submission(self, submission: PendingSubmission) -> None:
        self._unended[submission] = None

    def note_end_of(self, submission: PendingSubmission) -> None:
        del self._unended[submission]

    def add_outcomes(self, position: int, outcomes: list[Any], size: int) -> None:
        if self._is_wanted:
            self._sizes[position] = size
            self.session.unread.add(size)
            self._arrived[position] = outcomes
            if not self._is_wanted:  # Another thread has given the map up just now.
                self._discard()

    def note_error(self, error: BaseException | None) -> None:
        self._errors.append(error)
        if self._has_raised:
            self._note_errors_seen()

    def _note_errors_seen(self) -> None:
        self._has_raised = True
        errors, self._errors = self._errors, []
        for error in errors:
            note_seen(error)

    def _discard(self) -> None:
        """Drop the results that have arrived, and those that will."""
        self._is_wanted = False
        self._arrived.clear()
        for position in list(self._sizes):
            self.session.note_read(self._sizes.pop(position, 0))

    def iterator(self, deadline: float | None, refill: Callable[[int], object] | None, step: int) -> Iterator[Any]:
        """Return an iterator over the results. If the program drops it unused, the tasks run and no result is held."""
        results = self._iterate(deadline, refill, step)
        weakref.finalize(results, self._discard).atexit = False
        return results

    def _iterate(self, deadline: float | None, refill: Callable[[int], object] | None, step: int) -> Iterator[Any]:
        """Yield the results in order, and raise at the first failure. Tasks that are left then are cancelled.

        `refill` is told how many results have been taken, at least once in every `step` of them.
        """
        position = 0
        arrived = self._arrived
        resumable = False  # After a failure or an interrupt, the tasks that are left stay for `covey resume` to run.
        try:
            while position < self.size:
                if position not in arrived:
                    self._wait_for(position, deadline)
                outcomes = arrived.pop(position)
                self.session.note_read(self._sizes.pop(position, 0))
                kind = type(outcomes)
                if len(outcomes) > step:
                    arrived[position + step] = kind(outcomes[step:])
                    outcomes = outcomes[:step]
                count = len(outcomes)
                position += count
                outcomes.reverse()
                if kind is list:  # It is the loop below, without Python code.
                    yield from starmap(outcomes.pop, repeat((), count))
                while outcomes:  # No name here holds a result, so it is freed as soon as the caller lets it go.
                    if type(outcomes[-1]) in STAND_INS:
                        if type(outcomes[-1]) is LargeResult:
                            outcomes[-1] = outcomes[-1].load()
                        if type(outcomes[-1]) is Failed:
                            error = outcomes.pop().error
                            resumable = error is not None
                            self._note_errors_seen()
                            raise CancelledError if error is None else error
                    yield outcomes.pop()
                if refill:
                    refill(count)
        except KeyboardInterrupt:
            resumable = True
            raise
        finally:
            self._discard()
            self.session.abandon(list(self._unended), resumable)

    def _wait_for(self, position: int, deadline: float | None) -> None:
        timeout = None if deadline is None else deadline - monotonic()
        if not self.session.wait(lambda: position in self._arrived, timeout):
            raise TimeoutError


class ItemGatherer:
    """Gathers the pickled items of a long `map` for a moment, since the tree pays for each block that they come in."""

    def __init__(self, submit: Callable[[list[bytes]], None]) -> None:
        self._submit = submit
        self._args: list[bytes] = []
        self._began = self._due = monotonic()

    def add(self, args: list[bytes]) -> None:
        self._args += args
        now = monotonic()
        if now >= self._due:
            self.flush()
            self._due = now + min((now - self._began) / 4, _MOST_GATHERING_SECONDS)

    def flush(self) -> None:
        if args := self._args:
            self._args = []
            self._submit(args)


class MapSubmission(PendingSubmission):
    """A submission whose tasks are consecutive items of one `map`."""

    __slots__ = ("_ended_count", "_position", "results")

    def __init__(self, results: MapResults, template: Template) -> None:
        super().__init__(results.session, template)
        self.results = results
        self._position = results.size  # That of its first task.
        self._ended_count = 0
        results.note_submission(self)

    def on_ended(self, offset: int, outcomes: list[Any], values: list[bytes] | None) -> None:
        if STAND_INS.isdisjoint(map(type, outcomes)):
            self._pass_on(offset, len(outcomes), outcomes, total_length(values or ()))
        else:
            self._pass_on(offset, len(outcomes), _WithStandIns(outcomes), sum(map(bytes_behind, values or ())))

    def on_failed(self, offset: int, end_offset: int, outcome_for: Callable[[int], Failed]) -> None:
        """Pass on only the first task's failure, since the iteration ends there."""
        outcome = outcome_for(self.first + offset)
        self.results.note_error(outcome.error)
        self._pass_on(offset, end_offset - offset, _WithStandIns([outcome]), 0)

    def _pass_on(self, offset: int, count: int, outcomes: list[Any], size: int) -> None:
        self.results.add_outcomes(self._position + offset, outcomes, size)
        self._ended_count += count
        if self._ended_count == self.count:
            self.results.note_end_of(self)
