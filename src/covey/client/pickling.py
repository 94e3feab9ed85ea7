"""Pickles functions and their arguments. What cannot be pickled becomes a task that fails with the reason."""

import operator
import pickle
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from covey.client.code_pickler import CodePickler
from covey.client.futures import TaskFuture
from covey.client.python_internals import LruCacheWrapper
from covey.data import shared_values
from covey.data.definitions.names import global_names
from covey.data.definitions.pickler import DeferredCall
from covey.data.loader import take_shared
from covey.data.pickle_parts import NestedValue, PickleParts
from covey.data.value_files import Unstorable
from covey.executors.task_context import call_afresh, reraise
from covey.model import limits
from covey.model.nodes import ROOT
from covey.model.value_refs import bytes_behind, is_pickle
from covey.store.run_directory import RunDir

if TYPE_CHECKING:
    from covey.data.extent_writer import ExtentWriter

Futures = Sequence[TaskFuture[Any]]

ATOMS = frozenset({int, float, str, bytes, bool, complex, type(None)})
"""The types that the standard pickler can take, and that can hold neither a future nor anything that changes."""

_UNCHANGING: tuple[Any, ...] = (types.ModuleType, types.FunctionType, type, Enum, *ATOMS)
_PROTOCOL = 5
_ABSENT = object()


def pickle_value(value: object) -> bytes:
    """Return one whole pickle of a value that holds no futures, with the code in it that workers cannot import."""
    return CodePickler(None).dumps(value)


def by_reference_if_shared(argument: object) -> object:
    """Return what a task passes on for an argument: a reference if its worker has it from `put`, and else itself."""
    reference = shared_values.reference_to(argument)
    if reference is None or type(argument) in ATOMS:  # An equal number may be the very same object.
        return argument
    key, data = reference
    return DeferredCall(take_shared, key, NestedValue(data))


class ValuePacker:
    """Turns one session's arguments, functions and shared values into the bytes that they travel as."""

    def __init__(self, run: RunDir) -> None:
        self._run = run

    @cached_property
    def _writer(self) -> "ExtentWriter":
        from covey.data.extent_writer import ExtentWriter

        return ExtentWriter(self._run, ROOT)

    def pack(self, value: object, inputs: Futures = ()) -> tuple[bytes, CodePickler]:
        """Return a value's bytes, and its pickler. That has `inputs` and then the value's own among its `futures`."""
        parts = PickleParts()
        pickler = CodePickler(self._run.path, parts, inputs)
        pickler.dump(value)
        return parts.whole(limits.INLINE_BYTES) or self._writer.pack_arguments(parts), pickler

    def pack_call(self, args: tuple[Any, ...], kwargs: dict[str, Any], inputs: Futures) -> tuple[bytes, Futures]:
        """Return a call's arguments as a value, and the function's `inputs` followed by the futures among them."""
        try:
            data, pickler = self.pack([args, kwargs] if kwargs else args, inputs)
        except Unstorable:
            raise
        except Exception as error:
            return _pickle_that_raises(error, "the task's arguments were"), inputs
        return data, tuple(pickler.futures)

    def pack_shared(self, value: object) -> bytes:
        """Store a value that holds no futures in one extent, and return a reference to it."""
        parts = PickleParts()
        CodePickler(None, parts).dump(value)
        return self._writer.pack_bundle(parts.views(), parts.buffers)

    def shrink(self, data: bytes) -> bytes:
        """Return a value's bytes as they are if they are few, and otherwise a reference to them."""
        return data if len(data) <= limits.INLINE_BYTES else self.store(data)

    def store(self, data: bytes) -> bytes:
        """Store a value's bytes, and return a reference to them."""
        return self._writer.pack_bundle([data], [])


class PickledFunction:
    """A callable's pickle, and the means to tell whether pickling it again would give another.

    A function that workers cannot import travels with the globals and closure that it uses. A name that is bound
    anew is noticed, and so is a change inside an object of any size.
    """

    def __init__(self, function: Callable[..., Any], packer: ValuePacker) -> None:
        self._function = function  # While it is kept alive, no other object can have its identity.
        self.name = str(getattr(function, "__qualname__", None) or type(function).__qualname__)
        self.is_reusable = False  # Whether `is_current` can tell. If not, it must be pickled for every task.
        self.inputs: Futures = ()  # The futures from `put` that it holds.
        try:
            isolated, inputs = _isolated(function, packer)
            self.code, pickler = packer.pack(isolated, inputs)
            if any(future._shared is None and future._has_task for future in pickler.futures):
                raise TypeError("a future reaches a task only through the task's arguments, or through put()")
        except Unstorable:
            raise
        except Exception as error:
            self.code = _pickle_that_raises(error, "the task's function was")
        else:
            self.inputs = tuple(pickler.futures)
            self.is_reusable = _is_code_alone(function) and not self.inputs
            if self.is_reusable:
                self._remember_state(pickler)
        self.size = bytes_behind(self.code)

    def _remember_state(self, pickler: CodePickler) -> None:
        """Note what the pickle has taken along: globals, closures, defaults and attributes."""
        script = vars(sys.modules["__main__"])
        self._globals: list[tuple[Mapping[str, Any], str, object]] = []
        self._globals += [(script, name, script.get(name, _ABSENT)) for name in pickler.looked_up]
        self._sizes: list[tuple[Mapping[str, Any], int]] = [(script, len(script))] if pickler.takes_whole_script else []
        self._cells: list[tuple[types.CellType, object]] = []
        used: list[object] = []
        for attributes in map(vars, pickler.classes_by_value):
            self._sizes.append((attributes, len(attributes)))
            # Names such as `__doc__` and `_member_map_` are Python's own.
            self._globals += [(attributes, *item) for item in attributes.items() if not _is_reserved(item[0])]
        for function in pickler.functions_by_value:
            namespace = function.__globals__
            self._globals += [
                (namespace, name, namespace.get(name, _ABSENT)) for name in global_names(function.__code__)
            ]
            self._cells += [(cell, _content(cell)) for cell in function.__closure__ or ()]
            used += function.__defaults__ or ()
            used += (function.__kwdefaults__ or {}).values()
            if vars(function):
                used.append(vars(function))
        used += [value for _, _, value in self._globals]
        used += [value for _, value in self._cells]
        self._mutable = [value for value in used if _may_change(value)]
        self._snapshot = self._take_snapshot() if self._mutable else None

    def _take_snapshot(self) -> object:
        """Return the pickle of the objects that could change, or if that is large, its digest."""
        parts = PickleParts()
        try:
            parts.dump(self._mutable)
        except Exception:  # Only cloudpickle can, so there is no cheaper test than pickling the function again.
            return object()  # This equals no other snapshot.
        if whole := parts.whole(limits.INLINE_BYTES):
            return whole
        from covey.data.extents import bundle, digest_of

        return digest_of(bundle(parts.views(), parts.buffers))

    def is_current(self) -> bool:
        """Return whether nothing that the pickle holds is seen to have changed."""
        for namespace, name, value in self._globals:
            if namespace.get(name, _ABSENT) is not value:
                return False
        for namespace, size in self._sizes:
            if len(namespace) != size:
                return False
        for cell, value in self._cells:
            if _content(cell) is not value:
                return False
        return self._snapshot is None or self._snapshot == self._take_snapshot()


def _is_reserved(name: str) -> bool:
    return name == "_abc_impl" or (name.startswith("_") and name.endswith("_"))


def _may_change(value: object) -> bool:
    """Tell whether an object holds data that could be changed in place. A method or a property holds none."""
    is_descriptor = hasattr(type(value), "__get__") and not isinstance(value, types.MethodType | partial)
    return value is not _ABSENT and not isinstance(value, _UNCHANGING) and not is_descriptor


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


def _isolated(function: Callable[..., Any], packer: ValuePacker) -> tuple[Callable[..., Any], Futures]:
    """Return a callable that does the same, and whose calls cannot affect each other, with the futures that it holds.

    A worker unpickles a callable once, but what a partial, a method or an object holds must be new for each task.
    """
    if _is_code_alone(function):
        return function, ()
    as_partial = function if type(function) is partial else partial(operator.call, function)
    inner, args, kwargs = as_partial.func, as_partial.args, as_partial.keywords
    if not _is_code_alone(inner):
        args = (inner, *args)
        inner = operator.call
    if ATOMS.issuperset(map(type, (*args, *kwargs.values()))):
        return function, ()
    held, pickler = packer.pack((args, kwargs))
    return partial(call_afresh, inner, held if is_pickle(held) else NestedValue(held)), pickler.futures


def _content(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT
