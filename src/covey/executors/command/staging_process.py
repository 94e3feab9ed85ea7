"""A fork of a spawner that does one task's chores, and leads that task's process group.

A fork costs a small part of what a new interpreter does, and keeps hashing and transfers out of the spawner's loop.
"""

import mmap
import os
import signal
import sys
from typing import NoReturn

import msgspec
from msgspec.structs import replace

from covey.executors.command.with_files import Execute, execute_here, run, stand_in
from covey.executors.environment import Env
from covey.files.errors import StagingError, quoted
from covey.files.staging import refresh, remove, stage_in, stage_out
from covey.files.workdir import WorkDir
from covey.model import file_ops as c
from covey.model.task_spec import Failure
from covey.system.channel import encode

_decode_setting = msgspec.msgpack.Decoder(c.FileContext).decode
_decode_chores = msgspec.msgpack.Decoder(list[c.FileOp]).decode
_decode_failure = msgspec.msgpack.Decoder(Failure).decode
_WARNINGS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGALRM, signal.SIGXCPU)


class StagingProcess:
    def __init__(self, setting: bytes, chores: bytes, words: list[bytes], env: Env, streams: list[int]) -> None:
        self._verdict = mmap.mmap(-1, 8192)
        self.pid = os.fork()
        if not self.pid:
            self._attend(setting, chores, words, env, streams)
        os.setpgid(self.pid, self.pid)

    def failure(self, stderr: bytes) -> Failure | None:
        """What it found wrong, once it has ended."""
        size = int.from_bytes(self._verdict[:4])
        return replace(_decode_failure(self._verdict[4 : 4 + size]), stderr=stderr) if size else None

    def _attend(self, setting: bytes, chores: bytes, words: list[bytes], env: Env, streams: list[int]) -> NoReturn:
        status = 1
        try:
            _leave_spawner(env, streams)
            failure = perform(_decode_setting(setting), _decode_chores(chores), words, env, execute_here)
            if failure:
                data = encode(failure)
                self._verdict.write(len(data).to_bytes(4) + data)
            status = int(failure is not None)
        except BaseException as error:
            sys.__excepthook__(type(error), error, error.__traceback__)
        finally:
            os._exit(status)


def _leave_spawner(env: Env, streams: list[int]) -> None:
    os.setpgid(0, 0)
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    for number in _WARNINGS:  # They are for the program.
        signal.signal(number, lambda *_: None)
    for stream, fd in enumerate(streams):
        os.dup2(fd, stream)
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))


def perform(
    setting: c.FileContext, chores: list[c.FileOp], words: list[bytes], env: Env, execute: Execute
) -> Failure | None:
    """Give the first failure. The members of a cluster that do not depend on it still run."""
    folder = WorkDir(setting, env)
    if setting.plan and not isinstance(chores[0], c.Placeholder) and not folder.sees_catalog():
        return Failure("exit", f"cannot see {quoted(setting.catalog)}; a workflow's hosts must share that folder", 1)
    if setting.latest and (latest := folder.catalog.get(setting.latest)) and latest.plan > setting.plan:
        os.write(2, b"covey: nothing to do, since its sub-workflow has been planned again\n")
        return None
    failures: dict[int, Failure] = {}
    several = sum(isinstance(chore, c.RunProgram) for chore in chores) > 1
    for position, chore in enumerate(chores):
        if failures and isinstance(chore, c.RemoveFile):
            continue
        if isinstance(chore, c.RunProgram) and (bad := failures.keys() & chore.after):
            failures[position] = failures[min(bad)]
            continue
        try:
            try:
                _do(chore, folder, words, env, execute)
            except OSError as error:
                raise StagingError(
                    "exit", f"{os.fsdecode(error.filename or '')}: {error.strerror}".lstrip(": ")
                ) from None
        except StagingError as fault:
            failure = fault.failure
            if several and isinstance(chore, c.RunProgram):
                failure = replace(failure, detail=f"{chore.label[:200]} {failure.detail}")
            failures[position] = failure
    return next(iter(failures.values()), None)


def _do(chore: c.FileOp, folder: WorkDir, words: list[bytes], env: Env, execute: Execute) -> None:
    match chore:
        case c.RunProgram():
            refresh(chore.inputs, folder)
            run(chore, folder, words, env, execute)
        case c.Placeholder():
            stand_in(chore, env)
        case c.StageIn():
            stage_in(chore, folder)
        case c.FetchInput():
            folder.bring(chore.file)
        case c.StageOut():
            stage_out(chore, folder)
        case c.RemoveFile():
            remove(chore.file, folder)
