"""Pickles functions and their arguments. What cannot be pickled becomes a task that fails with the reason."""

import operator
import pickle
import types
from collections.abc import Callable
from functools import partial
from typing import Any

from covey.client.code_pickler import CodePickler, DeferredCall
from covey.client.futures import TaskFuture
from covey.client.python_internals import LruCacheWrapper
from covey.data.cloudpickle_internals import global_names
from covey.executors.task_context import call_afresh, reraise

ATOMS = frozenset({int, float, str, bytes, bool, complex, type(None)})
"""The types that the standard pickler can take, and that can hold neither a future nor anything that changes."""

_UNCHANGING: tuple[Any, ...] = (types.ModuleType, types.FunctionType, type, *ATOMS)
_PROTOCOL = 5
_COMPARED_BYTES = 1 << 20  # The objects that a function with a larger pickle uses are not checked for changes.
_ABSENT = object()


def pickle_value(value: object) -> bytes:
    """Pickle a value that holds no futures, with the functions and classes in it that workers cannot import."""
    return CodePickler(None).dumps(value)


def pickle_call(args: tuple[Any, ...], kwargs: dict[str, Any], run_path: str) -> tuple[bytes, list[TaskFuture[Any]]]:
    """Return the pickle of a call's arguments, and the futures of this run that were among them."""
    pickler = CodePickler(run_path)
    try:
        return pickler.dumps([args, kwargs] if kwargs else args), pickler.futures
    except Exception as error:
        return _pickle_that_raises(error, "the task's arguments were"), []


class PickledFunction:
    """A callable's pickle, and the means to tell whether pickling it again would give another.

    A function that workers cannot import travels with the globals and closure that it uses. A name that is bound
    anew is always noticed. A change inside an object is noticed if these objects are small enough to compare.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function  # While it is kept alive, no other object can have its identity.
        self.name = str(getattr(function, "__qualname__", None) or type(function).__qualname__)
        self.is_reusable = False  # Whether `is_current` can tell. If not, it must be pickled for every task.
        pickler = CodePickler(None)
        try:
            self.code = pickler.dumps(_isolated(function))
        except Exception as error:
            self.code = _pickle_that_raises(error, "the task's function was")
        else:
            self.is_reusable = _is_code_alone(function)
            self._remember_state(pickler.functions_by_value)

    def _remember_state(self, functions: list[types.FunctionType]) -> None:
        """Note what these functions take along: their globals, closures, defaults and attributes."""
        self._globals: list[tuple[dict[str, Any], str, object]] = []
        self._cells: list[tuple[types.CellType, object]] = []
        used: list[object] = []
        for function in functions:
            namespace = function.__globals__
            self._globals += [
                (namespace, name, namespace.get(name, _ABSENT)) for name in global_names(function.__code__)
            ]
            self._cells += [(cell, _content(cell)) for cell in function.__closure__ or ()]
            used += function.__defaults__ or ()
            used += (function.__kwdefaults__ or {}).values()
            if attributes := vars(function):
                used.append(attributes)
        used += [value for _, _, value in self._globals]
        used += [value for _, value in self._cells]
        self._mutable = [value for value in used if value is not _ABSENT and not isinstance(value, _UNCHANGING)]
        self._snapshot = self._take_snapshot() if self._mutable and len(self.code) <= _COMPARED_BYTES else None

    def _take_snapshot(self) -> object:
        try:
            return pickle.dumps(self._mutable, _PROTOCOL)
        except Exception:  # Only cloudpickle can, so there is no cheaper test than pickling the function again.
            return object()  # This equals no other snapshot.

    def is_current(self) -> bool:
        """Return whether nothing that the pickle holds is seen to have changed."""
        for namespace, name, value in self._globals:
            if namespace.get(name, _ABSENT) is not value:
                return False
        for cell, value in self._cells:
            if _content(cell) is not value:
                return False
        return self._snapshot is None or self._snapshot == self._take_snapshot()


def _pickle_that_raises(error: Exception, what: str) -> bytes:
    """Return a pickle whose loading raises this error, or a description of it if it would not survive the journey."""
    error.add_note(f"This happened while {what} being pickled.")
    try:
        pickle.loads(pickle.dumps(error, _PROTOCOL))
    except Exception:
        error = pickle.PicklingError(f"{what} not picklable: {error!r}")
    return pickle.dumps(DeferredCall(reraise, error), _PROTOCOL)


def _is_code_alone(function: object) -> bool:
    """Return whether a callable has no object of its own that a call could change."""
    if isinstance(function, types.BuiltinFunctionType):
        return isinstance(function.__self__, types.ModuleType)
    return isinstance(function, types.FunctionType | type | LruCacheWrapper)


def _isolated(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a callable that does the same, and whose calls cannot affect each other.

    A worker unpickles a callable once, but what a partial, a method or an object holds must be new for each task.
    """
    if _is_code_alone(function):
        return function
    as_partial = function if type(function) is partial else partial(operator.call, function)
    inner, args, kwargs = as_partial.func, as_partial.args, as_partial.keywords
    if not _is_code_alone(inner):
        args = (inner, *args)
        inner = operator.call
    if ATOMS.issuperset(map(type, (*args, *kwargs.values()))):
        return function
    return partial(call_afresh, inner, pickle_value((args, kwargs)))


def _content(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT
