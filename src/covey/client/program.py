"""Reads the settings of this Python program, which the workers of its functions take on."""

import copyreg
import logging
import os
import pickle
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from covey.client.worker_options import WorkerOptions
from covey.data.definitions.pickler import outline_of_definitions
from covey.data.lending.tracking import own_tracker
from covey.data.own_modules import loaded_modules
from covey.executors.function.library_settings import read_library_settings
from covey.executors.function.log_forwarding import describe_handler
from covey.model.program import LoggerSettings, PythonProgram, ScriptFacts, Settings, WarningFilter
from covey.system.processes import own_umask

_FLAG_LETTERS = {"optimize": "O", "dont_write_bytecode": "B", "no_user_site": "s", "bytes_warning": "b"}


def describe_program(options: WorkerOptions, shrink: Callable[[bytes], bytes]) -> PythonProgram:
    """Return this program as it is now. `shrink` returns what travels in place of a value that may be large."""
    libraries, own_modules = loaded_modules()
    settings = Settings(
        tuple(_interpreter_flags()),
        sys.getrecursionlimit(),
        tuple(_warning_filter(*each) for each in warnings.filters),
        tuple(_loggers(libraries)),
        logging.root.manager.disable,
        read_library_settings(),
    )
    argv = tuple(os.fsencode(str(word)) for word in sys.argv)
    uses = {name: _modules_used_by(module) for name, module in own_modules.items()}
    preloadable = tuple(libraries) if options.preloads else ()
    umask = own_umask()
    return PythonProgram(settings, options.max_tasks, argv, umask, preloadable, uses, _script(shrink), own_tracker())


def _script(shrink: Callable[[bytes], bytes]) -> ScriptFacts:
    main = vars(sys.modules["__main__"])
    outline = outline_of_definitions()
    reducers = tuple(
        (cls.__module__, cls.__qualname__, reducer.__name__)
        for cls, reducer in list(copyreg.dispatch_table.items())
        if type(reducer) is FunctionType and main.get(reducer.__name__) is reducer
    )
    return ScriptFacts(
        os.fsencode(main.get("__file__") or ""),
        getattr(main.get("__spec__"), "name", ""),
        _is_guarded(main),
        shrink(pickle.dumps(outline, 5)) if outline else b"",
        reducers,
    )


def _is_guarded(main: dict[str, Any]) -> bool:
    """Tell whether the script's top level, which is running in some thread, has the text "__main__"."""
    frame: Any
    for frame in sys._current_frames().values():
        while frame:
            if frame.f_globals is main and frame.f_code.co_name == "<module>" and "__name__" in frame.f_code.co_names:
                return "__main__" in frame.f_code.co_consts
            frame = frame.f_back
    return False


def _interpreter_flags() -> Iterator[str]:
    for name, letter in _FLAG_LETTERS.items():
        if count := getattr(sys.flags, name):
            yield "-" + letter * count
    if sys.flags.ignore_environment:
        yield "-E"
    options = sys._xoptions.copy()
    options.pop("importtime", None)  # It would print into the output of tasks.
    if sys.get_int_max_str_digits() != sys.int_info.default_max_str_digits:
        options["int_max_str_digits"] = str(sys.get_int_max_str_digits())
    for name, value in options.items():
        yield f"-X{name}" if value is True else f"-X{name}={value}"


def _warning_filter(action: str, message: Any, category: Any, module: Any, line: int) -> WarningFilter:
    return action, _pattern(message), f"{category.__module__}:{category.__qualname__}", _pattern(module), line


def _pattern(matcher: str | re.Pattern[str] | None) -> str:
    """Return a part of a warning filter as a regular expression. Python's own filters have text that must be equal."""
    if isinstance(matcher, str):
        return re.escape(matcher) + r"\Z"
    return str(getattr(matcher, "pattern", ""))


def _loggers(libraries: dict[str, ModuleType]) -> Iterator[LoggerSettings]:
    """Yield the loggers that are not as they were made."""
    for name, logger in {**logging.root.manager.loggerDict, "": logging.root}.items():
        if not isinstance(logger, logging.Logger):
            continue
        handlers = tuple(describe_handler(each) for each in logger.handlers if type(each) is not logging.NullHandler)
        if handlers or logger.level or logger.disabled or not logger.propagate or not name:
            is_of_library = name.partition(".")[0] in libraries
            yield LoggerSettings(name, logger.level, bool(logger.propagate), logger.disabled, handlers, is_of_library)


def _modules_used_by(module: ModuleType) -> tuple[str, ...]:
    """Return the names of the modules that a module has imported, or has imported a function or a class from."""
    names: set[object] = set()
    for value in list(object.__getattribute__(module, "__dict__").values()):
        if issubclass(type(value), ModuleType):
            names.add(object.__getattribute__(value, "__dict__").get("__name__"))
        elif issubclass(type(value), type | FunctionType | BuiltinFunctionType):
            names.add(str(getattr(value, "__module__", "")))
    return tuple(sorted(name for name in names if isinstance(name, str) and name in sys.modules))
