"""The results of `map`, in order, with no future for each."""

from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from time import monotonic
from typing import Any

from covey.client.session import Session
from covey.client.submissions import Failed, PendingSubmission
from covey.model.task_spec import Template
from covey.model.tree_messages import HALT, WITHDRAW


class MapResults:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.size = 0  # tasks submitted
        self.runs: dict[int, list[Any]] = {}  # outcomes that have come, by the position of their first
        self.bundles: dict[PendingSubmission, None] = {}  # that have unended tasks
        self.wanted = True

    def results(self, deadline: float | None, refill: Callable[[int], object] | None, step: int) -> Iterator[Any]:
        """`refill` is told how many results have been taken, at least once in every `step` of them."""
        position, runs, mark = 0, self.runs, WITHDRAW
        try:
            while position < self.size:
                left = None if deadline is None else deadline - monotonic()
                if position not in runs and not self.session.wait(lambda: position in runs, left):  # noqa: B023
                    raise TimeoutError
                run = runs.pop(position)
                if len(run) > step:
                    run, runs[position + step] = run[:step], run[step:]
                position += len(run)
                for outcome in run:
                    if type(outcome) is Failed:
                        mark |= HALT if outcome.error else 0
                        raise CancelledError if outcome.error is None else outcome.error
                    yield outcome
                if refill:
                    refill(len(run))
        except KeyboardInterrupt:
            mark |= HALT
            raise
        finally:
            self.wanted = False
            runs.clear()
            self.session.abandon(list(self.bundles), mark)


class MapSubmission(PendingSubmission):
    __slots__ = ("_ended", "_position", "stream")

    def __init__(self, stream: MapResults, template: Template) -> None:
        super().__init__(stream.session, template)
        self.stream, self._position, self._ended = stream, stream.size, 0
        stream.bundles[self] = None

    def ended(self, offset: int, outcomes: list[Any], values: list[bytes] | None) -> None:
        self._take(offset, len(outcomes), outcomes)

    def fail(self, first: int, end: int, outcome: Callable[[int], Failed]) -> None:
        """The stream ends at its first failure, so one stands for them all."""
        self._take(first, end - first, [outcome(self.first + first)])

    def _take(self, offset: int, count: int, outcomes: list[Any]) -> None:
        if self.stream.wanted:
            self.stream.runs[self._position + offset] = outcomes
        self._ended += count
        if self._ended == self.count:
            del self.stream.bundles[self]
