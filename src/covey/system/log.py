"""The log of covey's own processes: a line for each event, with its time, its level and its node.

    2026-03-14 09:26:53,589 WARNING root: launcher n2 on c017 is lost

Records go through `logging` to standard error. That is the run's `log` file for the root and all that it starts, and
the job's log for the processes of a pilot. Log what an operator needs to know, and never anything for each task.

Importing `logging` takes several milliseconds, so it waits for the first record. A local run in which nothing goes
wrong has none.
"""

import sys
import threading
from collections.abc import Iterable
from functools import cache
from types import TracebackType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import logging

_FORMAT = "%(asctime)s %(levelname)s %(node)s: %(message)s"
_PREFIX = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3} (?P<level>[A-Z]+) \S+: "
_first_record = threading.Lock()
_node = "covey"


def begin(node: str) -> None:
    """Name this process in its records, and log from now on any exception that nothing catches."""
    global _node
    _node = node
    sys.excepthook = _on_uncaught
    threading.excepthook = _on_uncaught_in_thread


def info(message: str) -> None:
    """Record an event in the ordinary life of a run."""
    _logger().info(_indent(message), extra={"node": _node})


def warning(message: str) -> None:
    """Record a fault that the run can survive."""
    _logger().warning(_indent(message), extra={"node": _node})


def error(message: str, cause: BaseException | None = None) -> None:
    """Record a fault that ends a process or a request, with the traceback of `cause` if there is one."""
    _logger().error(_indent(message), exc_info=cause, extra={"node": _node})


def for_users(lines: Iterable[str]) -> list[str]:
    """Return the lines of a log as an error message should quote them.

    Ordinary events are left out, and other records begin with "covey: " in place of their time, level and node.
    Whatever other programs have written there stays as it is.
    """
    import re

    quoted = []
    for line in lines:
        prefix = re.match(_PREFIX, line)
        if prefix is None:
            quoted.append(line)
        elif prefix["level"] != "INFO":
            quoted.append(f"covey: {line[prefix.end() :]}")
    return quoted


def _indent(message: str) -> str:
    """Indent all lines but the first, so that no part of a message can pass for a record of its own."""
    return "\n    ".join(message.splitlines())


@cache
def _logger() -> "logging.Logger":
    import logging

    logger = logging.getLogger("covey")
    with _first_record:
        if not logger.handlers:
            handler = logging.StreamHandler(sys.stderr)
            handler.setFormatter(logging.Formatter(_FORMAT))
            logger.addHandler(handler)
            logger.setLevel(logging.INFO)
            logger.propagate = False  # A user's policy runs in these processes, and may set up the root logger.
    return logger


def _on_uncaught(kind: type[BaseException], cause: BaseException, traceback: TracebackType | None) -> None:
    error("the process has crashed", cause)


def _on_uncaught_in_thread(crash: threading.ExceptHookArgs) -> None:
    if crash.exc_type is not SystemExit:
        error("a thread has crashed", crash.exc_value)
