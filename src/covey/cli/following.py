"""Tasks' output on this process's streams: what there is, or as it comes."""

import time
from bisect import bisect_left
from typing import BinaryIO

from covey.model.nodes import ROOT
from covey.model.records import Output
from covey.model.tasks import Span
from covey.report.chronicle import Chronicle
from covey.store.archive import Archive
from covey.store.journal import JournalReader

_LONGEST_LINE = 1 << 16


def among(id: int, spans: list[Span]) -> bool:
    at = bisect_left(spans, (id + 1,))
    return at > 0 and id < spans[at - 1][1]


class Printer:
    """With `whole_lines`, a line is held back until it is complete, so that those of different tasks do not mix."""

    def __init__(self, stdout: BinaryIO, stderr: BinaryIO, label: bool, whole_lines: bool) -> None:
        self._streams, self._label, self._whole_lines = (stdout, stderr), label, whole_lines or label
        self.held: dict[tuple[int, int], bytes] = {}  # by task and stream

    def show(self, part: Output) -> None:
        data = part.data
        if self._whole_lines:
            data = self.held.pop((part.id, part.stream), b"") + data
            cut = data.rfind(b"\n") + 1 or (len(data) if len(data) > _LONGEST_LINE else 0)
            if cut < len(data):
                data, self.held[part.id, part.stream] = data[:cut], data[cut:]
        self._write(part.id, part.stream, data)

    def finish(self, id: int) -> None:
        for stream in (1, 2):
            self._write(id, stream, self.held.pop((id, stream), b""))

    def flush(self) -> None:
        for stream in self._streams:
            stream.flush()

    def _write(self, id: int, stream: int, data: bytes) -> None:
        if data and self._label:
            data = b"".join(b"%d: %b\n" % (id, line) for line in data.removesuffix(b"\n").split(b"\n"))
        if data:
            self._streams[2 - stream].flush()  # They may be one file.
            self._streams[stream - 1].write(data)


def follow(chronicle: Chronicle, spans: list[Span], printer: Printer) -> None:
    """Until these tasks have ended, or with none the run. A task's output is journalled before its end is."""
    readers: dict[str, JournalReader] = {}
    catching_up = True
    while True:
        start = time.monotonic()
        for node, path in chronicle.run.journals():
            if node == ROOT:
                continue
            reader = readers[path] = readers.get(path) or JournalReader(path)
            for offset, id in reader.scan(output=True):
                for part in reader.records(offset) if not spans or among(id, spans) else ():
                    if isinstance(part, Output) and not (catching_up and _is_superseded(part, chronicle.archive)):
                        printer.show(part)
        ended = chronicle.history.ended
        over = not chronicle.live or (bool(spans) and not any(ended.gaps(*span) for span in spans))
        for id in sorted({id for id, _ in printer.held if over or ended.at(id)}):
            printer.finish(id)
        printer.flush()
        if over:
            return
        time.sleep(0.1 if catching_up else min(5.0, 0.1 + 2 * (time.monotonic() - start)))
        catching_up = False
        chronicle.refresh()


def _is_superseded(part: Output, archive: Archive) -> bool:
    last = archive.last_attempt(part.id)
    return last is not None and part.epoch < last[0]
