"""The outcomes of a run, read from its journals with no root."""

import os
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from typing import Any

from covey.client.outcomes import load_all, outcome_of
from covey.client.submissions import Failed
from covey.data.loader import Loader
from covey.model.value_refs import result_of
from covey.store.run_directory import RunDir
from covey.stored import stored_name


class _Results(Mapping[int, Future[Any]]):
    def __init__(self, run: RunDir) -> None:
        self._loader = Loader(run)
        self._ended = self._loader.archive(0).history.ended

    def __len__(self) -> int:
        return self._ended.size

    def __iter__(self) -> Iterator[int]:
        return (id for first, end, _ in list(self._ended) for id in range(first, end))

    def __contains__(self, id: object) -> bool:
        return isinstance(id, int) and self._ended.at(id) is not None

    def __getitem__(self, id: int) -> Future[Any]:
        if id not in self:
            raise KeyError(id)
        record, future = self._ended.at(id), Future[Any]()
        assert record
        loader = self._loader
        outcome = outcome_of(loader, id, record.failure) if record.failure else load_all(loader, [result_of(id)])[0]
        if type(outcome) is not Failed:
            future.set_result(outcome)
        elif outcome.error is None:
            future.cancel()
            future.set_running_or_notify_cancel()
        else:
            future.set_exception(outcome.error)
        return future


@stored_name
def results(dir: str | os.PathLike[str] | None = None) -> Mapping[int, Future[Any]]:
    """A finished future for each task that has ended by now, by id. The run need not be live, nor on this host."""
    return _Results(RunDir.find(dir))
