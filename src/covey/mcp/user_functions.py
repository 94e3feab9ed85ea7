"""Imports the user's own functions, to be offered as tools, from the files and modules that `--tools` names."""

import inspect
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib import import_module
from types import ModuleType
from typing import Any

from covey.model.errors import InputError, unknown

Functions = dict[str, Callable[..., Any]]


def load_functions(sources: list[str]) -> Functions:
    """Return the functions by name.

    A source is `FILE.py` or `MODULE`, for all its public functions, or either with `:NAME` for one.
    """
    functions: Functions = {}
    for source in sources:
        for name, function in _functions_of(source).items():
            if functions.setdefault(name, function) is not function:
                raise InputError(f'--tools {source}: there is a function "{name}" already')
            _check_can_be_tool(source, name, function)
    return functions


def _check_can_be_tool(source: str, name: str, function: Callable[..., Any]) -> None:
    if inspect.iscoroutinefunction(function):
        raise InputError(f'--tools {source}: "{name}" is async, and a task is a plain function')
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise InputError(f'--tools {source}: "{name}" must take only named parameters, with no * or /')


def _functions_of(source: str) -> Functions:
    file_or_module, _, wanted = source.partition(":")
    if file_or_module.endswith(".py"):
        module = _import_file(source, file_or_module)
    else:
        module = _import_module(source, file_or_module, folder=".")
    found = {name: value for name, value in vars(module).items() if inspect.isfunction(value)}
    if wanted:
        if wanted not in found:
            raise InputError(f"--tools {source}: {unknown('function', wanted, found)}")
        return {wanted: found[wanted]}
    own = [name for name in found if found[name].__module__ == module.__name__ and not name.startswith("_")]
    public: Functions = {name: found[name] for name in getattr(module, "__all__", own) if name in found}
    if not public:
        raise InputError(f"--tools {source}: it has no public function")
    return public


def _import_file(source: str, path: str) -> ModuleType:
    folder, name = os.path.split(path.removesuffix(".py"))
    if not os.path.isfile(path):
        raise InputError(f"--tools: there is no file {path}")
    if "." in name:
        raise InputError(f"--tools {source}: Python cannot import a file with another dot in its name; rename it")
    module = _import_module(source, name, folder)
    imported_path = getattr(module, "__file__", None)
    if not imported_path or not os.path.samefile(path, imported_path):
        raise InputError(f'--tools {source}: Python has another module "{name}"; rename the file')
    return module


def _import_module(source: str, name: str, folder: str) -> ModuleType:
    sys.path.insert(0, os.path.abspath(folder))  # Workers import it from there too.
    try:
        with redirect_stdout(sys.stderr):  # Stdout carries the protocol.
            return import_module(name)
    except SystemExit:
        raise InputError(
            f'--tools {source}: it exits when imported; put that under if __name__ == "__main__"'
        ) from None
    except Exception as error:
        raise InputError(f"--tools {source}: {type(error).__name__}: {error}") from None
