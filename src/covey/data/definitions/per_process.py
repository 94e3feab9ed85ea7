"""Reduces the objects at the top of a script that have no pickle, and of which each worker of a pool has its own."""

import contextvars
import operator
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from covey.data.definitions.module_objects import module_attribute

Reduced = tuple[Callable[..., Any], tuple[Any, ...]]


class _NamedInThreading:
    """Unpickles as an attribute of `threading`. The types of its locks have no name of their own to be found by."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __reduce__(self) -> Reduced:
        return module_attribute, ("threading", self._name)


def _new(name: str, value: object) -> Reduced:
    return operator.call, (_NamedInThreading(name),)


def _context_variable(variable: contextvars.ContextVar[Any]) -> Reduced:
    """Reduce it to a new variable, whose default is the value that this one has now."""
    try:
        return partial(contextvars.ContextVar, default=variable.get()), (variable.name,)
    except LookupError:
        return contextvars.ContextVar, (variable.name,)


def _weak_dictionary(dictionary: Any) -> Reduced:
    return type(dictionary), (dict(dictionary),)


REDUCERS: dict[type, Callable[[Any], Reduced]] = {
    type(threading.Lock()): partial(_new, "Lock"),
    type(threading.RLock()): partial(_new, "RLock"),
    threading.local: partial(_new, "local"),
    contextvars.ContextVar: _context_variable,
    weakref.WeakKeyDictionary: _weak_dictionary,
    weakref.WeakValueDictionary: _weak_dictionary,
}
