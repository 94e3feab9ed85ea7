"""`covey.results`, which reads the outcomes of a run from its journals, with no root."""

import os
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from typing import Any

from covey.client.outcomes import journalled_outcome
from covey.client.submissions import Failed
from covey.data.loader import Loader
from covey.store.run_directory import RunDir
from covey.stored import stored_name


@stored_name
def results(dir: str | os.PathLike[str] | None = None) -> Mapping[int, Future[Any]]:
    """Return a finished future for each task that has ended by now, by id.

    The run need not be live, nor on this host.
    """
    return _Results(RunDir.find(dir))


class _Results(Mapping[int, Future[Any]]):
    """The ended tasks of a run. A result is loaded each time that its task is looked up."""

    def __init__(self, run: RunDir) -> None:
        self._loader = Loader(run)
        self._ended = self._loader.reader(0).state.ended

    def __len__(self) -> int:
        return self._ended.size

    def __iter__(self) -> Iterator[int]:
        return (id for first, end, _ in list(self._ended) for id in range(first, end))

    def __contains__(self, id: object) -> bool:
        return isinstance(id, int) and self._ended.at(id) is not None

    def __getitem__(self, id: int) -> Future[Any]:
        if id not in self:
            raise KeyError(id)
        outcome = journalled_outcome(self._loader, id)
        future = Future[Any]()
        if type(outcome) is not Failed:
            future.set_result(outcome)
        elif outcome.error is None:
            future.cancel()
            future.set_running_or_notify_cancel()  # Only then does `concurrent.futures.wait` count it as done.
        else:
            future.set_exception(outcome.error)
        return future
