"""Shows what functions print on their client's own stdout and stderr, and gives their log records to its handlers."""

import logging
import sys
from contextlib import suppress

from covey.executors.function.log_forwarding import describe_handler, loggers_above
from covey.model.program import LOG_STREAM, LogRecord, decode_log_record
from covey.model.tree_messages import Printed

_STDOUT, _STDERR = 1, 2
_LONGEST_LINE = 1 << 16  # More than this is shown without waiting for the line's end.


class OutputPrinter:
    """Prints tasks' output a line at a time, so that the lines of different tasks do not mix."""

    def __init__(self) -> None:
        self.unfinished_lines: dict[tuple[int, int], bytes] = {}  # By task and stream.
        self.is_muted = False

    def show(self, printed: Printed) -> None:
        """Print the lines that this output completes, and keep the rest."""
        if self.is_muted:
            return
        if printed.stream == LOG_STREAM:
            _handle(decode_log_record(printed.data))
            return
        key = printed.id, printed.stream
        data = self.unfinished_lines.pop(key, b"") + printed.data
        whole = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if not whole and len(data) > _LONGEST_LINE:
            whole = len(data)
        if whole < len(data):
            self.unfinished_lines[key] = data[whole:]
        _write(printed.stream, data[:whole])

    def show_notice(self, text: str) -> None:
        """Print a line from covey itself."""
        _write(_STDERR, f"covey: {text}\n".encode())

    def finish(self, first: int, end: int) -> None:
        """Print what is left of the output of these tasks, which have ended."""
        for id, stream in list(self.unfinished_lines):
            if first <= id < end:
                _write(stream, self.unfinished_lines.pop((id, stream)))


def _handle(sent: LogRecord) -> None:
    """Give a record to this program's filters and handlers, except those whose twins in the worker have had it."""
    try:
        record = logging.makeLogRecord(sent.attributes)
        logger = logging.getLogger(record.name)
        if logger.disabled or not logger.filter(record):
            return
        for name, each in loggers_above(logger):
            for handler in each.handlers:
                is_twin = sent.handled_by and (name, describe_handler(handler)) in sent.handled_by
                if record.levelno >= handler.level and not is_twin:
                    handler.handle(record)
    except Exception as error:  # A filter of the user's must not end the session.
        _write(_STDERR, f"covey: logging has raised {error!r} for this record: {sent.text}".encode())


def _write(stream: int, data: bytes) -> None:
    file = sys.stdout if stream == _STDOUT else sys.stderr
    with suppress(OSError, ValueError, AttributeError):  # It may be closed or missing. The journal has the output.
        file.write(data.decode(errors="replace"))
        file.flush()
