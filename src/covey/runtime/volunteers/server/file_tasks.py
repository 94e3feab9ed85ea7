"""A task that has files, on a volunteer. Its chores are done at home, on a thread, and only its programs are lent."""

import os
import shutil
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue
from time import time

import msgspec
from msgspec.structs import replace

from covey.core.events import BatchProgressed, StartBatch
from covey.executors.command.staging_process import perform
from covey.executors.environment import Env, overlay
from covey.files.errors import StagingError, quoted
from covey.files.outputs import OutputTracker
from covey.files.workdir import WorkDir
from covey.model.commands import SHELL, values_of, words_of
from covey.model.errors import RunError
from covey.model.file_ops import FileContext, FileOp, RunProgram
from covey.model.journal_records import COMMAND, CommandValue
from covey.model.task_spec import Block, Command, Failure
from covey.runtime.volunteers.protocol import OutputFile, RunBatch
from covey.runtime.volunteers.server.packaging import Packer, is_inside
from covey.runtime.volunteers.server.validation import ProtocolViolation
from covey.system.channel import encode

_STOPPED = Failure("lost", "was stopped")


class RemoteFileTask:
    def __init__(
        self,
        order: StartBatch,
        packer: Packer,
        soon: Callable[[Callable[[], object]], None],
        lend: Callable[[RunBatch], None],
        on_end: Callable[[BatchProgressed], None],
    ) -> None:
        self.killed = False
        self._order, self._packer, self._soon, self._lend, self._on_end = order, packer, soon, lend, on_end
        self._answers: SimpleQueue[BatchProgressed | None] = SimpleQueue()
        self._outputs: list[bytes] = []  # that the program which is lent may leave
        self._left: list[tuple[OutputFile, bytes]] = []
        self._value = COMMAND + encode(CommandValue(order.blocks[0].first, order.blocks[0].epoch, "", (b"", b"")))
        threading.Thread(target=self._run, daemon=True).start()

    # In the root's loop.

    def left(self, left: OutputFile, upload: bytes) -> None:
        self._left.append((left, upload))
        name = left.name
        is_direct = is_inside(name) and name == os.path.normpath(name)  # After a link, `..` could lead anywhere.
        if not is_direct or not any((name + b"/").startswith(each + b"/") for each in self._outputs):
            raise ProtocolViolation("it sends a file that nobody has asked for")

    def answer(self, event: BatchProgressed) -> None:
        self._answers.put(event)

    def abandon(self) -> None:
        self.killed = True
        self._answers.put(None)

    def _send(self, order: RunBatch) -> None:
        self._answers.put(None) if self.killed else self._lend(order)

    # On the thread.

    def _run(self) -> None:
        start = time()
        try:
            failure = self._perform(self._order.blocks[0])
        except StagingError as fault:
            failure = fault.failure
        except (OSError, RunError) as error:
            failure = Failure("crash", f"cannot be sent to a volunteer: {error}")
        self._discard()
        event = BatchProgressed(self._order.slot, start, [time()], [] if failure else [self._value], failure, "over")
        self._soon(lambda: self._on_end(event))

    def _perform(self, block: Block) -> Failure | None:
        work, env = block.template.work, overlay(self._order.context.env.copy(), block.template.env)
        if isinstance(work, Command):
            values = values_of(block, 0)
            setting = msgspec.msgpack.decode(work.setting, type=FileContext)
            chores = list(map(_uncached, msgspec.msgpack.decode(values[-1], type=list[FileOp])))
            env[b"COVEY_DIR"] = os.fsencode(self._packer.home)
            return perform(setting, chores, words_of(work, values), env, self._execute)
        setting, chore = msgspec.msgpack.decode(work.files, type=tuple[FileContext, RunProgram])
        filing = OutputTracker(replace(chore, key="", cached=False), folder := WorkDir(setting, env))
        filing.prepare()
        filing.make_way()
        self._remotely(block, chore, folder)
        filing.finish(b"")
        return None

    def _execute(self, words: list[bytes], env: Env, cwd: bytes | None, chore: RunProgram, folder: WorkDir) -> bytes:
        block = self._order.blocks[0]
        if any(chore.streams):
            names = [name or b"/dev/fd/%d" % fd for fd, name in enumerate(chore.streams)]
            line = (
                b'i=$1 o=$2 e=$3; shift 3; [ "$o" = "$e" ] && exec "$@" <"$i" >"$o" 2>&1; exec "$@" <"$i" >"$o" 2>"$e"'
            )
            wrapper = [SHELL, b"-c", line, b"sh", *names]
        else:
            wrapper = []
        before = overlay(self._order.context.env.copy(), block.template.env)
        own = tuple((name, value) for name, value in env.items() if before.get(name) != value and name not in _HOMELY)
        work = block.template.work
        assert isinstance(work, Command)
        command = replace(work, words=tuple((word,) for word in words), setting=b"")
        template = replace(block.template, work=command, env=block.template.env + own, cwd=cwd or block.template.cwd)
        self._remotely(replace(block, template=template), chore, folder, wrapper)
        return b""

    def _remotely(self, block: Block, chore: RunProgram, folder: WorkDir, wrapper: Sequence[bytes] = ()) -> None:
        inputs = [*(file.name for file in chore.inputs), *chore.checkpoints, *filter(None, chore.streams[:1])]
        outputs = [*chore.outputs, *filter(None, chore.streams[1:])]
        if outside := [name for name in (*inputs, *outputs) if not is_inside(name)]:
            raise StagingError(
                "unfit", f"a volunteer has only files below the task's directory, and not {quoted(outside[0])}"
            )
        present = [name for name in inputs if os.path.exists(folder.path(name))]
        files = [file for name in present for file in self._packer.files(folder.path(name), os.path.normpath(name))]
        self._outputs = list(map(os.path.normpath, dict.fromkeys(outputs)))
        order = self._packer.pack(replace(self._order, blocks=[block]), files, self._outputs, wrapper)
        self._soon(lambda: self._send(order))
        event = self._answers.get()
        if event is None or self.killed or not event.ends:
            self._answers.put(None)
            raise StagingError.of(_STOPPED)
        if event.failure:
            raise StagingError.of(event.failure)
        self._value = (event.values or [b""])[0]
        while self._left:
            left, upload = self._left[-1]
            _install(upload, folder.path(left.name), left.executable)
            self._left.pop()

    def _discard(self) -> None:
        for _, upload in self._left:
            with suppress(OSError):
                os.unlink(upload)


_HOMELY = (b"PWD", b"COVEY_DIR")


def _uncached(chore: FileOp) -> FileOp:
    """A volunteer's result is not kept for later runs."""
    return replace(chore, key="", cached=False) if isinstance(chore, RunProgram) and chore.cached else chore


def _install(upload: bytes, path: bytes, executable: bool) -> None:
    """No consumer sees half a file."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    shutil.move(os.fsdecode(upload), draft := os.fsdecode(path) + f".{os.urandom(4).hex()}.part")
    if executable:
        os.chmod(draft, os.stat(draft).st_mode | 0o100)
    os.replace(draft, path)
