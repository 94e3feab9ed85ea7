"""Runs a command that has files, in a fork of the spawner that performs the task's file operations in order.

A fork costs a small part of what a new interpreter does, and keeps hashing and transfers out of the spawner's loop. It
leads the task's process group, and its standard streams are the task's.
"""

import io
import mmap
import os
import signal
import sys
from functools import partial
from typing import NoReturn

import msgspec
from msgspec.structs import replace

from covey.executors.command.starter import BatchContext, CommandStarter
from covey.executors.command.with_files import Execute, execute_here, run_placeholder, run_program
from covey.executors.environment import Env
from covey.executors.wrappers import starts_ranks
from covey.files.errors import StagingError, quoted
from covey.files.outputs import check_on_unshared_host
from covey.files.staging import remove, restage_changed, stage_in, stage_out
from covey.files.workdir import WorkDir
from covey.model.commands import file_ops_of, params_of
from covey.model.file_ops import FetchInput, FileContext, FileOp, Placeholder, RemoveFile, RunProgram, StageIn, StageOut
from covey.model.task_spec import Block, CommandWithFiles, Failure
from covey.system.channel import frame, receive_blocking
from covey.system.launch_spec import LaunchSpec, wrap

_FAILURE_BYTES = 8192
_LONGEST_LABEL = 200
_WARNING_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGALRM, signal.SIGXCPU)
_decode_failure = msgspec.msgpack.Decoder(Failure).decode


class StagingStarter(CommandStarter):
    """Forks a staging process for each task of a block. That leaves its failure, if any, in shared memory."""

    def __init__(self, block: Block, batch: BatchContext) -> None:
        super().__init__(block, batch)
        assert isinstance(block.template.work, CommandWithFiles)
        self._file_context = block.template.work.file_context
        self._failure_buffer: mmap.mmap
        # The staging process wraps each program that it runs, of which a cluster has several. An MPI task has only
        # one, which is wrapped here, since a fork would forget what the slow search for its MPI has found.
        if starts_ranks(block.template):
            self._wrappers_before_fork = self.wrappers
            self._execute = partial(execute_here, [])
        else:
            self._wrappers_before_fork = []
            self._execute = partial(execute_here, self.wrappers)

    def start(self, offset: int) -> int:
        spec = self._spec(offset, params_of(self.block, offset))
        spec = wrap(spec, self._wrappers_before_fork, self._batch.cache)
        self._failure_buffer = mmap.mmap(-1, _FAILURE_BYTES)
        pid = os.fork()
        if not pid:
            self._run_in_fork(offset, spec)
        os.setpgid(pid, pid)  # The fork does so too. It must hold before either of the two goes on.
        return pid

    def failure(self, status: int, stderr: bytes) -> Failure:
        encoded = receive_blocking(io.BytesIO(self._failure_buffer))
        if not encoded:  # The staging process was killed, or has crashed.
            return super().failure(status, stderr)
        return replace(_decode_failure(encoded), stderr=stderr)

    def _run_in_fork(self, offset: int, spec: LaunchSpec) -> NoReturn:
        status = 1
        try:
            _leave_spawner(spec)
            failure = self._perform(file_ops_of(self.block, offset), spec)
            if failure:
                self._failure_buffer.write(frame(failure))
            else:
                status = 0
        except BaseException as error:
            sys.__excepthook__(type(error), error, error.__traceback__)
        finally:
            os._exit(status)

    def _perform(self, ops: list[FileOp], spec: LaunchSpec) -> Failure | None:
        node = self._batch.node
        if not node.shared and isinstance(ops[0], RunProgram):
            try:
                check_on_unshared_host(ops[0], self._file_context)
            except StagingError as error:
                return error.failure
        env = spec.env | {b"COVEY_SITE": node.hardware.capacity.site.encode()}
        return perform(self._file_context, ops, spec.argv, env, self._execute)


def _leave_spawner(spec: LaunchSpec) -> None:
    """Give up the spawner's process group, signal handlers and descriptors, and take the task's streams."""
    os.setpgid(0, 0)
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    for number in _WARNING_SIGNALS:  # They are meant for the program. It would inherit SIG_IGN, but no handler.
        signal.signal(number, lambda *_: None)
    for stream, fd in enumerate(spec.streams):
        if fd is not None:
            os.dup2(fd, stream)
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))


def perform(context: FileContext, ops: list[FileOp], argv: list[bytes], env: Env, execute: Execute) -> Failure | None:
    """Perform a task's file operations, and return the first failure. `execute` runs each program.

    After a failure, the programs of a cluster that do not depend on it still run, but no file is removed.
    """
    workdir = WorkDir(context, env)
    needs_catalog = context.plan and not isinstance(ops[0], Placeholder)
    if needs_catalog and not workdir.sees_catalog():
        return Failure("exit", f"cannot see {quoted(context.catalog)}; a workflow's hosts must share that folder", 1)
    if _is_superseded(workdir):
        os.write(2, b"covey: nothing to do, since its sub-workflow has been planned again\n")
        return None
    is_cluster = sum(1 for op in ops if isinstance(op, RunProgram)) > 1
    first_failure = None
    failed: set[int] = set()  # The positions of the operations that have failed, or that were skipped for that.
    for position, op in enumerate(ops):
        if isinstance(op, RemoveFile) and failed:
            continue
        if isinstance(op, RunProgram) and failed.intersection(op.after):
            failed.add(position)
            continue
        failure = _attempt(op, workdir, argv, env, execute)
        if failure:
            failed.add(position)
            if is_cluster and isinstance(op, RunProgram):
                failure = replace(failure, detail=f"{op.label[:_LONGEST_LABEL]} {failure.detail}")
            first_failure = first_failure or failure
    return first_failure


def _is_superseded(workdir: WorkDir) -> bool:
    """Tell whether the task belongs to a sub-workflow that has a later plan."""
    context = workdir.context
    latest = workdir.catalog.get(context.latest) if context.latest else None
    return latest is not None and latest.plan > context.plan


def _attempt(op: FileOp, workdir: WorkDir, argv: list[bytes], env: Env, execute: Execute) -> Failure | None:
    try:
        match op:
            case RunProgram():
                restage_changed(op.inputs, workdir)
                run_program(op, workdir, argv, env, execute)
            case Placeholder():
                run_placeholder(op, env)
            case StageIn():
                stage_in(op, workdir)
            case FetchInput():
                workdir.fetch(op.file)
            case StageOut():
                stage_out(op, workdir)
            case RemoveFile():
                remove(op.file, workdir)
    except StagingError as error:
        return error.failure
    except OSError as error:
        file = f"{os.fsdecode(error.filename)}: " if error.filename else ""
        return StagingError("exit", f"{file}{error.strerror}").failure
    return None
