"""Takes the log records out of a worker's standard error, where log_forwarding.py has written each as a marked line."""

from collections.abc import Iterator

from covey.model.program import LogRecord, decode_log_record

MARK = b"\x1e\x02covey-log"
_LONGEST_RECORD = 16 << 20


class RecordSplitter:
    """Tells the log records in a worker's standard error from the rest of it."""

    def __init__(self) -> None:
        self._held = b""  # A marked line whose end has not come.

    def split(self, data: bytes) -> Iterator[tuple[bytes, LogRecord | None]]:
        """Yield the pieces of this output in order: text with None, and each encoded record with that record."""
        text, *marked = (self._held + data).split(MARK)
        self._held = b""
        if text:
            yield text, None
        for position, piece in enumerate(marked, 1):
            line, newline, text = piece.partition(b"\n")
            if not newline and position == len(marked) and len(line) < _LONGEST_RECORD:
                self._held = MARK + line
                return
            try:
                yield line, decode_log_record(line)
            except ValueError:  # It was so long that another process could write into the middle of it.
                yield line + newline, None
            if text:
                yield text, None
