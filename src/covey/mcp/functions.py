"""The user's own functions, from the files and modules that `--tools` names."""

import inspect
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib import import_module
from typing import Any

from covey.model.errors import InputError, unknown

Functions = dict[str, Callable[..., Any]]


def load_functions(sources: list[str]) -> Functions:
    """Each source is `FILE.py` or `MODULE`, for all its public functions, or either with `:NAME`."""
    functions: Functions = {}
    for source in sources:
        for name, function in _load(source).items():
            if functions.setdefault(name, function) is not function:
                raise InputError(f'--tools {source}: there is a function "{name}" already')
            parameters = inspect.signature(function).parameters.values()
            if inspect.iscoroutinefunction(function):
                raise InputError(f'--tools {source}: "{name}" is async, and a task is a plain function')
            if any(each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY) for each in parameters):
                raise InputError(f'--tools {source}: "{name}" must take only named parameters, with no * or /')
    return functions


def _load(source: str) -> Functions:
    where, _, wanted = source.partition(":")
    folder, name = os.path.split(where.removesuffix(".py")) if where.endswith(".py") else ("", where)
    if where.endswith(".py") and not os.path.isfile(where):
        raise InputError(f"--tools: there is no file {where}")
    if where.endswith(".py") and "." in name:
        raise InputError(f"--tools {source}: Python cannot import a file with another dot in its name; rename it")
    sys.path.insert(0, os.path.abspath(folder))  # Workers import it from there too.
    try:
        with redirect_stdout(sys.stderr):  # The protocol has stdout.
            module = import_module(name)
    except SystemExit:
        raise InputError(
            f'--tools {source}: it exits when imported; put that under if __name__ == "__main__"'
        ) from None
    except Exception as error:
        raise InputError(f"--tools {source}: {type(error).__name__}: {error}") from None
    if where.endswith(".py") and not os.path.samefile(where, getattr(module, "__file__", None) or os.devnull):
        raise InputError(f'--tools {source}: Python has another module "{name}"; rename the file')
    found = {key: value for key, value in vars(module).items() if inspect.isfunction(value)}
    if wanted and wanted not in found:
        raise InputError(f"--tools {source}: {unknown('function', wanted, found)}")
    own = [key for key, function in found.items() if function.__module__ == name and not key.startswith("_")]
    names = [wanted] if wanted else [key for key in getattr(module, "__all__", own) if key in found]
    if not names:
        raise InputError(f"--tools {source}: it has no public function")
    return {key: found[key] for key in names}
