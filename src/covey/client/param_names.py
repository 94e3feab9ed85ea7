"""Finds the names of a callable's positional parameters, which head the columns of `covey tasks --params`."""

from functools import partial
from types import FunctionType, MethodType

_MOST_WRAPPERS = 8


def param_names_of(function: object) -> tuple[str, ...]:
    """Return the names that a call's positional arguments take, or none if the callable is not written in Python.

    This runs for each task of some callables, for which `inspect.signature` would be too slow.
    """
    bound = 0  # So many of the first parameters have their arguments already.
    for _ in range(_MOST_WRAPPERS):
        if isinstance(function, MethodType):
            function, bound = function.__func__, bound + 1
        elif isinstance(function, partial):
            bound += len(function.args)
            function = function.func
        elif isinstance(function, type):
            function, bound = function.__init__, bound + 1  # type: ignore[misc]
        elif (wrapped := getattr(function, "__dict__", {}).get("__wrapped__")) is not None:
            function = wrapped
        elif isinstance(function, FunctionType):
            code = function.__code__
            return code.co_varnames[bound : code.co_argcount]
        elif isinstance(call := type(function).__call__, FunctionType):
            function, bound = call, bound + 1
        else:
            break
    return ()
