"""A joblib back end, and with it scikit-learn's `n_jobs`."""

import operator
import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from joblib import ParallelBackendBase
from joblib._parallel_backends import AutoBatchingMixin

from covey.client.futures import TaskFuture
from covey.model.id_ranges import merge_spans
from covey.model.tree_messages import KILL, Mark

if TYPE_CHECKING:
    from covey.client.executor import OptionsExecutor

_LARGE = 1 << 20


class Backend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """Each of joblib's batches is a task, named after the function that it calls."""

    default_n_jobs = -1
    supports_retrieve_callback = True

    def __init__(self, view: "OptionsExecutor") -> None:
        super().__init__()
        self._view = view
        self._named: dict[str, OptionsExecutor] = {}
        self._unended: set[Any] = set()
        self._large: dict[int, tuple[weakref.ref[Any], TaskFuture[Any] | None]] = {}  # by identity

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        if n_jobs is not None and n_jobs > 0:
            return n_jobs
        # Told of one job, joblib would make the calls here, without the task's GPUs or node.
        return max(2, self._view._max_workers + 1 + (n_jobs or -1))

    def submit(self, func: Any, callback: Callable[..., object]) -> TaskFuture[Any]:
        func.items = [
            (function, tuple(map(self._shared, args)), {key: self._shared(value) for key, value in kwargs.items()})
            for function, args, kwargs in func.items
        ]
        name = self._view._options.name or getattr(func.items[0][0], "__name__", "joblib")
        if name not in self._named:
            self._named[name] = self._view.options(name=name)
        future = self._named[name].submit(operator.call, func)
        self._unended.add(future)
        future.add_done_callback(self._unended.discard)
        future.add_done_callback(callback)
        return future

    def _shared(self, value: Any) -> Any:
        """A large argument that comes again becomes a task's result, so that it is not stored with every call."""
        key = id(value)
        if (known := self._large.get(key)) and known[0]() is value:
            future = known[1] or self._view.options(name="share", ranks=None).submit(operator.getitem, [value], 0)
            self._large[key] = known[0], future
            return future
        if type(value).__weakrefoffset__ and _size(value) > _LARGE:
            self._large[key] = weakref.ref(value, lambda _: self._large.pop(key, None)), None
        return value

    def retrieve_result_callback(self, out: TaskFuture[Any]) -> Any:
        return out.result()

    def stop_call(self) -> None:
        self._large.clear()  # They may be changed before the next call.

    def terminate(self) -> None:
        self.reset_batch_stats()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        if spans := merge_spans((future.id, future.id + 1) for future in list(self._unended) if not future.done()):
            self._view._submitter.session.send(Mark(spans, KILL))


def _size(value: Any) -> int:
    """Of an array, a sparse matrix or a data frame."""
    sizes = getattr(value, "nbytes", 0), getattr(value, "nnz", 0), sys.getsizeof(value)
    return max(size for size in sizes if isinstance(size, int))
