"""Carries the log records of tasks to the handlers of the program that has submitted them.

A worker writes each record to its standard error as one marked line, so a record takes the way of all other output,
from any kind of worker on any node. The launcher takes such lines out with a `RecordSplitter`, and passes them on.
"""

import logging
import os
from collections.abc import Iterator
from functools import partial

import msgspec

from covey.executors.function.log_lines import MARK
from covey.executors.task_context import current
from covey.model.program import LoggerSettings, LogRecord, Settings
from covey.system.import_hooks import when_imported

_formatter = logging.Formatter(logging.BASIC_FORMAT)


def describe_handler(handler: logging.Handler) -> str:
    """Return what a handler has in common with the one that the same code has set up in another process."""
    target = getattr(handler, "baseFilename", None) or getattr(getattr(handler, "stream", None), "name", "")
    return ascii((type(handler).__qualname__, str(target)))


def loggers_above(logger: logging.Logger) -> Iterator[tuple[str, logging.Logger]]:
    """Yield the loggers whose handlers get this one's records, each after its name. The root's name is empty."""
    while True:
        yield logger.name if logger.parent else "", logger
        if not logger.propagate or not logger.parent:
            return
        logger = logger.parent


def forward_logs(settings: Settings) -> None:
    """Give this worker's loggers the program's levels, and send it the records for which it has handlers."""
    logging.disable(settings.logging_disabled_up_to)
    forwarder = _Forwarder({logger.name: logger.handlers for logger in settings.loggers})
    for logger in settings.loggers:
        if not logger.is_of_library:
            _set_up(logger, forwarder)
        # A module may set its logger up as it loads, and the program has had the last word.
        when_imported(logger.name.partition(".")[0], partial(_set_up, logger, forwarder))


def _set_up(settings: LoggerSettings, forwarder: logging.Handler, module: object = None) -> None:
    logger = logging.getLogger(settings.name)
    logger.setLevel(settings.level)
    logger.propagate = settings.propagate
    logger.disabled = settings.disabled
    if settings.handlers:
        logger.addHandler(forwarder)


class _Forwarder(logging.Handler):
    """Stands for all of the program's handlers.

    A module that adds a handler as it loads has done so here too. The program's twin of that is not given the record.
    """

    def __init__(self, handlers: dict[str, tuple[str, ...]]) -> None:
        super().__init__()
        self._handlers = handlers  # The program's, by logger.
        self._stderr = os.dup(2)  # A task may redirect the original.
        self._last_record: logging.LogRecord | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if record is self._last_record:  # It has come through a second logger.
            return
        self._last_record = record
        try:
            loggers = list(loggers_above(logging.getLogger(record.name)))
            here = {(name, describe_handler(handler)) for name, logger in loggers for handler in logger.handlers}
            there = {(name, handler) for name, _ in loggers for handler in self._handlers.get(name, ())}
            if there - here:
                self._send(record, tuple(there & here))
        except Exception:
            self.handleError(record)

    def _send(self, record: logging.LogRecord, handled_by: tuple[tuple[str, str], ...]) -> None:
        text = _formatter.format(record) + "\n"  # This also gives the record its `message` and `exc_text`.
        attributes = vars(record) | {"msg": record.message, "args": None, "exc_info": None}
        task = current()
        plain = {name: _as_plain(value) for name, value in attributes.items()}
        line = MARK + msgspec.json.encode(LogRecord(task.id if task else 0, _valid(text), plain, handled_by)) + b"\n"
        while line:
            line = line[os.write(self._stderr, line) :]


def _as_plain(value: object) -> object:
    """Return an attribute of a record as JSON can hold it. What a task gave as `extra` may be anything."""
    if value is None or type(value) in (int, float, bool):
        return value
    if type(value) is list or type(value) is tuple:
        return [_as_plain(item) for item in value]
    if type(value) is dict:
        return {_valid(str(key)): _as_plain(item) for key, item in value.items()}
    return _valid(str(value))


def _valid(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
