"""A volunteer's executors, with the folders in which they work and the files that it has been sent."""

import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from covey.core import events as e
from covey.executors.command.pool import CommandExecutor
from covey.executors.dataspace_server import DataspaceServer
from covey.executors.environment import NodeEnvironment
from covey.executors.function.pool import FunctionExecutor
from covey.model.journal_records import STORED
from covey.model.nodes import Hardware
from covey.model.task_spec import Failure, Function
from covey.runtime.volunteers.protocol import BLOBS, CHUNK, PROGRAMS, File, Inward, OutputFile, RunBatch, UploadChunk
from covey.store.run_directory import RunDir
from covey.system.loop import Loop

_KEPT = 30 * 86400  # seconds for which a file that is not used stays in the cache


def open_cache(path: str) -> str:
    os.makedirs(path, mode=0o700, exist_ok=True)
    os.makedirs(folder := os.path.join(os.path.abspath(path), BLOBS), exist_ok=True)
    for entry in os.scandir(folder):
        with suppress(FileNotFoundError):
            if entry.stat().st_mtime < time.time() - _KEPT:
                os.unlink(entry)
    return folder


class VolunteerExecutors:
    """`report` takes all that is to be sent for one event."""

    def __init__(self, loop: Loop, cache: str, hardware: Hardware, report: Callable[[Iterator[Inward]], None]) -> None:
        self._cache, self._hardware, self._report = cache, hardware, report
        self._run = RunDir(tempfile.mkdtemp(prefix="covey-"))
        for folder in ("values", "work"):
            os.mkdir(self._run / folder)
        os.symlink(cache, self._run / f"values/{BLOBS}")
        self._loop = loop
        self._executors: tuple[FunctionExecutor, CommandExecutor] | None = None
        self._serial = 0
        self._slots: dict[int, tuple[int, RunBatch, bytes]] = {}  # by its own numbers: the run's, the order, the folder
        self._orphans: dict[int, bytes] = {}  # of a session that is over

    def open(self, node: str) -> None:
        if not self._executors:
            place = NodeEnvironment(os.fsencode(self._run.path), node, os.uname().nodename, self._hardware)
            self._executors = (
                FunctionExecutor(self._loop, self._run, place, self._on_event),
                CommandExecutor(self._loop, place, self._on_event),
            )
            self.hatch = DataspaceServer(self._loop, node, self._on_event)

    @property
    def is_idle(self) -> bool:
        return not self._slots and not self._orphans

    def start(self, order: RunBatch) -> None:
        """It has all its blobs."""
        assert self._executors
        self._serial += 1
        own = bool(order.files or order.outputs)
        folder = os.fsencode(self._run / (f"work/.{self._serial}" if own else "work"))
        code = os.fsencode(self._run / f"code/{order.start.context.key}")  # Two programs may each have a `model.py`.
        self._slots[self._serial] = order.start.slot, order, folder
        try:
            os.makedirs(code, exist_ok=True)  # A worker would remember that it was missing.
            self._lay_out(order.modules, code)
            self._lay_out(order.files, folder)
            for name in order.outputs:
                os.makedirs(os.path.dirname(os.path.join(folder, name)), exist_ok=True)
        except OSError as error:
            failure = Failure("lost", f"cannot write {os.fsdecode(error.filename or '')}: {error.strerror}")
            self._on_event(e.BatchProgressed(self._serial, time.time(), [time.time()], None, failure, "over"))
            return
        env = dict(os.environb) | {b"COVEY_SITE": b"volunteer"}
        env[b"PATH"] = b":".join([os.fsencode(os.path.dirname(sys.executable)), env.get(b"PATH", b""), PROGRAMS])
        context = replace(order.start.context, cwd=os.fsencode(self._run / "work"), env=env, path=(code,))
        blocks = [replace(b, template=replace(b.template, cwd=folder)) if own else b for b in order.start.blocks]
        start = replace(order.start, slot=self._serial, blocks=blocks, context=context)
        if blocks[0].template.origin:
            start = self.hatch.introduce(start, self._hardware.capacity.cores)
        self._executors[not isinstance(blocks[0].template.work, Function)].start(start)

    def signal(self, order: e.KillTask | e.SendSignal) -> None:
        for slot in [own for own, (theirs, _, _) in self._slots.items() if theirs == order.slot]:
            for executor in self._executors or ():
                executor.kill(replace(order, slot=slot))

    def abandon(self) -> None:
        """Stop every task, and report no more of any."""
        slots, self._slots = self._slots, {}
        self._orphans |= {slot: folder for slot, (_, _, folder) in slots.items()}
        for slot in slots:
            for executor in self._executors or ():
                executor.kill(e.KillTask(slot))

    def close(self) -> None:
        for executor in self._executors or ():
            executor.close()

    def remove(self) -> None:
        shutil.rmtree(self._run.path, ignore_errors=True)

    def _lay_out(self, files: list[File], folder: bytes) -> None:
        for file in files:
            os.makedirs(os.path.dirname(path := os.path.join(folder, file.name)), exist_ok=True)
            shutil.copyfile(os.path.join(self._cache, file.blob.digest.hex()), path)
            os.chmod(path, 0o700 if file.executable else 0o600)

    def _on_event(self, event: e.Event) -> None:
        if isinstance(event, e.DataspaceCalled):
            blocks = (block for _, order, _ in self._slots.values() for block in order.start.blocks)
            if any(block.first == event.id for block in blocks):
                self._report(self._calling(event))
        elif isinstance(event, e.BatchProgressed | e.OutputWritten | e.UsageSampled):
            over = isinstance(event, e.BatchProgressed) and event.then == "over"
            if event.slot in self._slots:
                slot, order, folder = self._slots.pop(event.slot) if over else self._slots[event.slot]
                event = replace(event, slot=slot)
                self._report(self._ran(event, order, folder) if isinstance(event, e.BatchProgressed) else iter([event]))
            elif over:
                self._clear(self._orphans.pop(event.slot))
        elif isinstance(event, e.ResultStoreFailed):
            sys.exit(f"covey: {event.reason}")

    def _calling(self, event: e.DataspaceCalled) -> Iterator[Inward]:
        yield from self._upload(event.call.value)
        yield replace(event, call=replace(event.call, value=_short(event.call.value)))

    def _ran(self, event: e.BatchProgressed, order: RunBatch, folder: bytes) -> Iterator[Inward]:
        try:
            for name in order.outputs if event.then == "over" and not event.failure else ():
                top = os.path.join(folder, name)
                for path in [os.path.join(root, each) for root, _, names in os.walk(top) for each in names] or [top]:
                    if os.path.isfile(path):
                        yield from _pieces(path, 0, os.path.getsize(path))
                        yield OutputFile(event.slot, os.path.relpath(path, folder), os.access(path, os.X_OK))
        finally:
            if event.then == "over":
                self._clear(folder)
        failure = event.failure
        for value in (*(event.values or ()), failure and failure.exception):
            yield from self._upload(value or b"")
        if failure and failure.exception:
            failure = replace(failure, exception=_short(failure.exception))
        yield replace(event, values=event.values and list(map(_short, event.values)), failure=failure)

    def _upload(self, value: bytes) -> Iterator[UploadChunk]:
        if value[:1] == STORED:
            name, offset, length, _ = msgspec.msgpack.decode(value[1:])
            yield from _pieces(os.fsencode(self._run / f"values/{name}"), offset, length)

    def _clear(self, folder: bytes) -> None:
        if folder != os.fsencode(self._run / "work"):
            shutil.rmtree(folder, ignore_errors=True)


def _short(value: bytes) -> bytes:
    return STORED if value[:1] == STORED else value


def _pieces(path: bytes, offset: int, length: int) -> Iterator[UploadChunk]:
    with open(path, "rb") as file:
        file.seek(offset)
        for at in range(0, length or 1, CHUNK):
            yield UploadChunk(file.read(min(CHUNK, length - at)), at + CHUNK >= length)
