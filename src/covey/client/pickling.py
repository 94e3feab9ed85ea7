"""Functions and their arguments as bytes. What cannot be pickled becomes a task that fails with the reason."""

import io
import marshal
import operator
import pickle
import sys
import types
from collections.abc import Callable
from functools import _lru_cache_wrapper, cache, lru_cache, partial
from typing import Any

import cloudpickle

from covey.client.futures import TaskFuture
from covey.executors import task_context as calls

ATOMS = frozenset({int, float, str, bytes, bool, complex, type(None)})
_STABLE: tuple[Any, ...] = (types.ModuleType, types.FunctionType, type, *ATOMS)
_COMPARED_BYTES = 1 << 20
_ABSENT = object()


class Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Callable[..., Any], *args: object) -> None:
        self._reduced = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


@cache
def _make_portable(name: str) -> None:
    """Send by value what is in a module that was loaded from a path, since no worker could import it by name."""
    module, top = sys.modules.get(name), str(name).partition(".")[0]
    if top != "__main__" and (file := getattr(module, "__file__", None)):
        spec = next(filter(None, (finder.find_spec(top, None) for finder in sys.meta_path)), None)
        if spec is None or (top == name and spec.has_location and spec.origin != file):
            cloudpickle.register_pickle_by_value(module)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, run: str | None) -> None:
        """Futures of this run may be among what is pickled."""
        self._file = io.BytesIO()
        super().__init__(self._file, 5)
        self.globals_ref[id(vars(sys.modules["__main__"]))] = Call(calls.main_globals)
        self._run = run
        self.futures: list[TaskFuture[Any]] = []
        self.by_value: list[types.FunctionType] = []

    def reducer_override(self, value: Any) -> Any:
        if type(value) is TaskFuture and self._run:
            if value._bundle.session.run.path != self._run:
                raise pickle.PicklingError("a future of another run cannot be an argument; pass its result")
            self.futures.append(value)
            return calls.take_input, (len(self.futures) - 1,)
        if type(value) is types.CodeType:  # cloudpickle drops the file's name, which tracebacks need.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, types.FunctionType | type | _lru_cache_wrapper):
            _make_portable(value.__module__)
        if type(value) is _lru_cache_wrapper and not cloudpickle.cloudpickle._lookup_module_and_qualname(value):
            return operator.call, (Call(lru_cache, *value.cache_parameters().values()), value.__wrapped__)
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and type(value) is types.FunctionType:
            self.by_value.append(value)
        return reduced

    def dumps(self, value: object) -> bytes:
        self.dump(value)
        return self._file.getvalue()


def _failing(error: Exception, what: str) -> bytes:
    error.add_note(f"This happened while {what} being pickled.")
    try:
        data = pickle.dumps(Call(calls.reraise, error), 5)
        pickle.loads(pickle.dumps(error, 5))
    except Exception:
        data = pickle.dumps(Call(calls.reraise, pickle.PicklingError(f"{what} not picklable: {error!r}")), 5)
    return data


def pickle_call(args: tuple[Any, ...], kwargs: dict[str, Any], run: str) -> tuple[bytes, list[TaskFuture[Any]]]:
    """The arguments, and the futures that were among them."""
    pickler = _Pickler(run)
    try:
        return pickler.dumps([args, kwargs] if kwargs else args), pickler.futures
    except Exception as error:
        return _failing(error, "the task's arguments were"), []


def pickle_initializer(initializer: Callable[..., object], args: tuple[Any, ...]) -> bytes:
    return pickle_value((initializer, args))


def pickle_value(value: object) -> bytes:
    return _Pickler(None).dumps(value)


def _is_plain(function: object) -> bool:
    """Whether it is code alone, with no object of its own that a call could change."""
    if isinstance(function, types.BuiltinFunctionType):
        return isinstance(function.__self__, types.ModuleType)
    return isinstance(function, types.FunctionType | type | _lru_cache_wrapper)


def _isolated(function: Callable[..., Any]) -> Callable[..., Any]:
    """A worker unpickles a callable once. What a partial, a method or an object holds must be new for each task."""
    if _is_plain(function):
        return function
    held = function if type(function) is partial else partial(operator.call, function)
    inner, args, kwargs = held.func, held.args, held.keywords
    if not _is_plain(inner):
        inner, args = operator.call, (inner, *args)
    if ATOMS.issuperset(map(type, (*args, *kwargs.values()))):
        return function
    return partial(calls.call_afresh, inner, _Pickler(None).dumps((args, kwargs)))


class Pickled:
    """A callable's pickle, and whether pickling it again would give another.

    A function that workers cannot import travels with the globals and closure that it uses. A name that is bound
    anew is always noticed. A change inside an object is noticed if these objects are small enough to compare.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.name = str(getattr(function, "__qualname__", None) or type(function).__qualname__)
        pickler = _Pickler(None)
        try:
            self.code = pickler.dumps(_isolated(function))
        except Exception as error:
            self.code, self.is_reusable = _failing(error, "the task's function was"), False
            return
        self.is_reusable = _is_plain(function)
        self._globals = [
            (each.__globals__, name, each.__globals__.get(name, _ABSENT))
            for each in pickler.by_value
            for name in _names(each.__code__)
        ]
        self._cells = [(cell, _content(cell)) for each in pickler.by_value for cell in each.__closure__ or ()]
        used = [value for *_, value in (*self._globals, *self._cells)]
        for each in pickler.by_value:
            used += [*(each.__defaults__ or ()), *(each.__kwdefaults__ or {}).values(), *filter(None, [vars(each)])]
        self._objects = [value for value in used if value is not _ABSENT and not isinstance(value, _STABLE)]
        self._state = self._look() if self._objects and len(self.code) <= _COMPARED_BYTES else None

    def _look(self) -> object:
        try:
            return pickle.dumps(self._objects, 5)
        except Exception:  # Only cloudpickle can, so there is no cheaper test than pickling it all again.
            return object()

    def is_current(self) -> bool:
        for namespace, name, value in self._globals:
            if namespace.get(name, _ABSENT) is not value:
                return False
        for cell, value in self._cells:
            if _content(cell) is not value:
                return False
        return self._state is None or self._state == self._look()


def _names(code: types.CodeType) -> set[str]:
    return set(cloudpickle.cloudpickle._extract_code_globals(code))


def _content(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT
