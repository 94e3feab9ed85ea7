"""The pickler that decides how functions, classes and futures travel to a worker."""

import io
import marshal
import operator
import pickle
import sys
import types
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache, lru_cache
from typing import Any

import cloudpickle

from covey.client.futures import TaskFuture
from covey.client.python_internals import LruCacheWrapper
from covey.data.cloudpickle_internals import is_importable
from covey.data.loader import take_shared
from covey.data.pickle_parts import NestedValue, PickleParts
from covey.data.torch_storage import storage_reducers
from covey.executors.task_context import main_globals, take_input

_PROTOCOL = 5

extra_reducer: ContextVar[Callable[[Any], Any] | None] = ContextVar("extra_reducer", default=None)
"""While this is set, it is asked first how to pickle each object. It returns None for those that it leaves alone."""


class DeferredCall:
    """An object that unpickles as the result of a call, which is thus made in the worker."""

    def __init__(self, function: Callable[..., Any], *args: object) -> None:
        self._reduced = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles one value, and notes the futures in it and the functions that it takes by value."""

    def __init__(
        self, run_path: str | None, parts: PickleParts | None = None, futures: Sequence[TaskFuture[Any]] = ()
    ) -> None:
        """With a `run_path`, futures of that run may be among what is pickled. They are noted after `futures`.

        With `parts`, `dump` leaves the pickle there, with its large buffers apart. Otherwise `dumps` returns it whole.
        """
        self._file = io.BytesIO()
        super().__init__(parts or self._file, _PROTOCOL, parts and parts.take_buffer)
        self._storage_reducers = storage_reducers() if parts else {}
        # The functions of `__main__` get their globals from the worker, which adds what its initializer has set.
        self.globals_ref[id(vars(sys.modules["__main__"]))] = DeferredCall(main_globals)
        self._run_path = run_path
        self.futures = list(futures)
        self._input_count = sum([future._has_task for future in futures]) if futures else 0
        self.functions_by_value: list[types.FunctionType] = []

    def dumps(self, value: object) -> bytes:
        self.dump(value)
        return self._file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, TaskFuture) and self._run_path:
            return self._reduce_future(value)
        if self._storage_reducers and (reduce_storage := self._storage_reducers.get(type(value))):
            return reduce_storage(value)
        if (reducer := extra_reducer.get()) and (special := reducer(value)):
            return special
        if type(value) is types.CodeType:  # cloudpickle drops the file's name, which tracebacks need.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, types.FunctionType | type | LruCacheWrapper):
            _send_by_value_if_unimportable(value.__module__)
        if type(value) is LruCacheWrapper and not is_importable(value):  # The worker decorates the function anew.
            decorator = DeferredCall(lru_cache, *value.cache_parameters().values())
            return operator.call, (decorator, value.__wrapped__)
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and type(value) is types.FunctionType:
            self.functions_by_value.append(value)
        return reduced

    def _reduce_future(self, future: TaskFuture[Any]) -> tuple[Any, ...]:
        if future._submission.session.run.path != self._run_path:
            raise pickle.PicklingError("a future of another run cannot be an argument; pass its result")
        self.futures.append(future)
        if not future._has_task and not future._shared:  # It stands for an actor or a service.
            return future.__reduce__()
        if not future._has_task:
            return take_shared, (future._shared.key, NestedValue(future._value or b""))
        position = self._input_count
        self._input_count += 1
        return take_input, ((position, future._shared.key) if future._shared else (position,))


@cache
def _send_by_value_if_unimportable(module_name: str) -> None:
    """Have cloudpickle copy what is in a module that was loaded from a path, since no worker could import it."""
    module = sys.modules.get(module_name)
    package = str(module_name).partition(".")[0]
    file = getattr(module, "__file__", None)
    if package == "__main__" or not file:
        return
    specs = (finder.find_spec(package, None) for finder in sys.meta_path)
    spec = next(filter(None, specs), None)
    finds_another_file = spec and package == module_name and spec.has_location and spec.origin != file
    if spec is None or finds_another_file:
        cloudpickle.register_pickle_by_value(module)
