"""Gives a worker the settings of the program whose functions it runs. client/program.py has read them there."""

import builtins
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from covey.data.lending.tracking import track_with
from covey.executors.function.library_settings import apply_library_settings
from covey.model.program import LoggerSettings, PythonProgram, WarningFilter
from covey.system.import_hooks import when_imported

_LEAST_RECURSION_LIMIT = 200  # The worker's own frames and imports need room too.
_UNTOUCHED_LOGGERS = (LoggerSettings("", 30, True, False, (), False),)
"""The loggers of a program that has not set `logging` up. Its workers need not load that module."""


def apply_settings(program: PythonProgram, number: int) -> None:
    """Set this process up as the program is. `number` counts the program's workers on this node, from 1."""
    settings = program.settings
    set_argv(program)
    if program.umask is not None:
        os.umask(program.umask)
    sys.setrecursionlimit(max(settings.recursion_limit, _LEAST_RECURSION_LIMIT))
    _set_warning_filters(settings.warning_filters)
    if "logging" in sys.modules or settings.logging_disabled_up_to or settings.loggers != _UNTOUCHED_LOGGERS:
        from covey.executors.function.log_forwarding import forward_logs

        forward_logs(settings)
    apply_library_settings(settings.of_libraries)
    when_imported("multiprocessing.resource_tracker", partial(track_with, program.tracker))
    when_imported("multiprocessing.process", lambda module: _name_process(module.current_process(), number))


def set_argv(program: PythonProgram) -> None:
    if program.argv:
        sys.argv[:] = map(os.fsdecode, program.argv)


def _name_process(process: Any, number: int) -> None:
    """Name this process as a pool would, since programs tell workers from their parent, and apart, by that."""
    process.name = f"CoveyProcess-{number}"
    process._identity = (number,)


class _NamedCategory(type):
    """The type of a warning category that stands for any of the same name. A filter then needs no import."""

    def __subclasscheck__(cls, category: type) -> bool:
        name = cls.__module__, cls.__name__
        return any((ancestor.__module__, ancestor.__qualname__) == name for ancestor in category.__mro__)


def _set_warning_filters(filters: tuple[WarningFilter, ...]) -> None:
    warnings.resetwarnings()
    for action, message, category, module, line in filters:
        home, _, name = category.partition(":")
        found: Any = getattr(builtins, name, None) if home == "builtins" else None
        found = found or _NamedCategory(name, (Warning,), {"__module__": home})
        warnings.filterwarnings(action, message, found, module, line, append=True)  # type: ignore[arg-type]


@contextmanager
def without_warnings_as_errors() -> Iterator[None]:
    """Let modules be imported that warn as they load. The program has imported them, maybe before it set a filter."""
    filters: Any = warnings.filters
    if not any(action == "error" for action, *_ in filters):
        yield
        return
    ignore_all = ("ignore", None, Warning, None, 0)
    filters.insert(0, ignore_all)
    try:
        yield
    finally:
        with suppress(ValueError):
            filters.remove(ignore_all)
