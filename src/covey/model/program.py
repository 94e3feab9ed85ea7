"""What the workers of a Python program's functions know of that program, and the log records that they send it."""

import msgspec

from covey.model.base_struct import Data

LOG_STREAM = 3
"""The stream of a task's output on which each piece is one encoded `LogRecord`. Journals have it as standard error."""

WarningFilter = tuple[str, str, str, str, int]
"""The arguments of `warnings.filterwarnings`, with the category as `module:name`."""

Tracker = tuple[str, int, int, int]
"""A program's pid namespace, pid and start time, and its descriptor that leads to its resource tracker."""


class LoggerSettings(Data):
    """How a program has set up one of its loggers."""

    name: str  # It is empty for the root logger.
    level: int
    propagate: bool
    disabled: bool
    handlers: tuple[str, ...]  # Each has its class and what it writes to, which tells its twin in a worker.
    is_of_library: bool = False


class Settings(Data):
    """The state of a program's interpreter that its workers take on. Volunteers are sent it too."""

    flags: tuple[str, ...] = ()  # The interpreter's own, such as -O.
    recursion_limit: int = 1000
    warning_filters: tuple[WarningFilter, ...] = ()
    loggers: tuple[LoggerSettings, ...] = ()
    logging_disabled_up_to: int = 0
    of_libraries: dict[str, bytes] = {}  # noqa: RUF012 (By module, a pickle; see function/library_settings.py.)


class ScriptFacts(Data):
    """What a worker needs to stand in for a program's `__main__`."""

    file: bytes = b""
    module: str = ""  # Its name, if it was run with `python -m`.
    is_guarded: bool = False  # Whether it looks at its `__name__`, so that another process could import it.
    outline: bytes = b""  # A value that holds an `Outline` of its definitions; see data/definitions/script.py.
    reducers: tuple[tuple[str, str, str], ...] = ()  # A module, a class, and the script's function that pickles it.


class PythonProgram(Data):
    """A Python program as it was when it submitted its first task."""

    settings: Settings
    max_tasks: int = 0  # The tasks after which a worker is replaced. With 0, it stays.
    argv: tuple[bytes, ...] = ()
    umask: int | None = None
    libraries: tuple[str, ...] = ()  # The installed modules that it has imported, in that order.
    own_modules: dict[str, tuple[str, ...]] = {}  # noqa: RUF012 (Each has the modules that its globals come from.)
    script: ScriptFacts | None = None
    tracker: Tracker | None = None


class LogRecord(Data):
    """A record of Python's `logging`. It holds only plain data, so it can be taken from any node."""

    id: int  # The task that has logged it, or 0 if none was running.
    text: str  # The record as `covey logs` shows it.
    attributes: dict[str, object]
    handled_by: tuple[tuple[str, str], ...] = ()  # The worker's own handlers that had it, each after its logger's name.


decode_log_record = msgspec.json.Decoder(LogRecord).decode
