"""Tasks' output on this process's streams: what there is, or as it comes."""

import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from os.path import commonprefix
from typing import BinaryIO

from covey.model.journal_records import Output
from covey.model.nodes import ROOT
from covey.model.task_spec import COPIES, Span
from covey.report.timeline import Timeline
from covey.store.journal import JournalReader
from covey.store.run_reader import RunReader

_LONGEST_LINE = 1 << 16

Voice = tuple[int, int | None]
"""A task, and a rank if it is a group."""


def among(id: int, spans: list[Span]) -> bool:
    at = bisect_left(spans, (id + 1,))
    return at > 0 and id < spans[at - 1][1]


class Printer:
    """With `whole_lines`, a line is held back until it is complete, so that those of different tasks do not mix."""

    def __init__(self, stdout: BinaryIO, stderr: BinaryIO, label: bool, whole_lines: bool) -> None:
        self._streams, self._label, self._whole_lines = (stdout, stderr), label, whole_lines or label
        self.held: dict[tuple[Voice, int], bytes] = {}  # by voice and stream

    def show(self, voice: Voice, stream: int, data: bytes) -> None:
        if self._whole_lines:
            data = self.held.pop((voice, stream), b"") + data
            cut = data.rfind(b"\n") + 1 or (len(data) if len(data) > _LONGEST_LINE else 0)
            if cut < len(data):
                data, self.held[voice, stream] = data[:cut], data[cut:]
        self._write(voice, stream, data)

    def finish(self, voice: Voice) -> None:
        for stream in (1, 2):
            self._write(voice, stream, self.held.pop((voice, stream), b""))

    def flush(self) -> None:
        for stream in self._streams:
            stream.flush()

    def _write(self, voice: Voice, stream: int, data: bytes) -> None:
        if data and self._label:
            label = b"%d" % voice[0] if voice[1] is None else b"%d.%d" % (voice[0], voice[1])
            data = b"".join(b"%b: %b\n" % (label, line) for line in data.removesuffix(b"\n").split(b"\n"))
        if data:
            self._streams[2 - stream].flush()  # They may be one file.
            self._streams[stream - 1].write(data)


class _Copies:
    """One copy speaks for each process. Another that takes its place does not repeat what has been shown."""

    def __init__(self, archive: RunReader, spans: list[Span], printer: Printer) -> None:
        self._archive, self._spans, self._printer = archive, spans, printer
        self._frames: dict[int, list[tuple[JournalReader, int]]] = defaultdict(list)  # by copy
        self._unplaced: set[int] = set()  # copies with new output
        self._open: set[int] = set()  # tasks that may have more to show
        self._shown: dict[Voice, tuple[int, int]] = {}  # the copy, and how many of its frames
        self._ahead: dict[tuple[Voice, int], bytes] = {}  # what an earlier copy has said, and this one not yet

    def add(self, copy: int, reader: JournalReader, offset: int) -> None:
        self._frames[copy].append((reader, offset))
        self._unplaced.add(copy)

    def show(self) -> None:
        history = self._archive.history
        known = {copy for copy in self._unplaced if copy in history.originals}
        self._unplaced -= known
        self._open |= {history.originals[copy].id for copy in known}
        for id in sorted(self._open):
            for source in self._archive.sources(id) if not self._spans or among(id, self._spans) else ():
                self._speak((id, source.rank), source.id)
            if history.ended.at(id):
                self._open.remove(id)

    def _speak(self, voice: Voice, copy: int) -> None:
        last, count = self._shown.get(voice, (copy, 0))
        if last != copy:
            for stream in (1, 2):
                said = b"".join(part.data for part in self._parts(last, 0, count) if part.stream == stream)
                self._ahead[voice, stream] = said + self._ahead.get((voice, stream), b"")
            count = 0
        self._shown[voice] = copy, len(self._frames[copy])
        for part in self._parts(copy, count, len(self._frames[copy])):
            ahead = self._ahead.pop((voice, part.stream), b"")
            same = len(commonprefix([ahead, part.data]))  # noqa: RUF071
            if same == len(part.data):
                self._ahead[voice, part.stream] = ahead[same:]
            else:
                cut = same if same == len(ahead) else part.data.rfind(b"\n", 0, same) + 1
                self._printer.show(voice, part.stream, part.data[cut:])

    def _parts(self, copy: int, first: int, end: int) -> Iterator[Output]:
        for reader, offset in self._frames[copy][first:end]:
            yield from (part for part in reader.records(offset) if isinstance(part, Output))


def follow(chronicle: Timeline, spans: list[Span], printer: Printer) -> None:
    """Until these tasks have ended, or with none the run. A task's output is journalled before its end is."""
    readers: dict[str, JournalReader] = {}
    catching_up, copies = True, _Copies(chronicle.archive, spans, printer)
    while True:
        start = time.monotonic()
        for node, path in chronicle.run.journals():
            if node == ROOT:
                continue
            reader = readers[path] = readers.get(path) or JournalReader(path)
            for offset, id in reader.scan(output=True):
                if id >= COPIES:
                    copies.add(id, reader, offset)
                    continue
                for part in reader.records(offset) if not spans or among(id, spans) else ():
                    if isinstance(part, Output) and not (catching_up and _is_superseded(part, chronicle.archive)):
                        printer.show((id, None), part.stream, part.data)
        copies.show()
        ended = chronicle.history.ended
        over = not chronicle.goes_on() or (bool(spans) and not any(ended.gaps(*span) for span in spans))
        for voice in sorted({voice for voice, _ in printer.held if over or ended.at(voice[0])}):
            printer.finish(voice)
        printer.flush()
        if over:
            return
        time.sleep(0.1 if catching_up else min(5.0, 0.1 + 2 * (time.monotonic() - start)))
        catching_up = False
        chronicle.refresh()


def _is_superseded(part: Output, archive: RunReader) -> bool:
    last = archive.last_attempt(part.id)
    return last is not None and part.epoch < last[0]
