"""Runs one program of a task that has files, between the checks of its inputs and of its outputs.

This runs in a staging process. For a volunteer's task it runs in the root, and only the program is sent away.
"""

import os
import select
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from covey.executors.command.starter import start_failure
from covey.executors.environment import Env, overlay
from covey.files.errors import LONGEST_DETAIL, StagingError, quoted
from covey.files.job_folders import in_own_folder, recover_checkpoints, seed_checkpoints
from covey.files.locks import running_alone
from covey.files.outputs import OutputTracker
from covey.files.workdir import WorkDir, wait_for_file
from covey.model.file_ops import Placeholder, Program, RunProgram
from covey.system.channel import READ_ALL
from covey.system.launch_spec import LaunchCache, LaunchSpec, spawn
from covey.system.processes import GRACE, describe_exit, send_signal

if TYPE_CHECKING:
    from covey.system.launch_spec import Streams, Wrapper

Execute = Callable[[list[bytes], Env, bytes | None, RunProgram, WorkDir], bytes]
"""Runs an argv with an environment and a directory, and returns what is to be cached. It raises StagingError."""

_STDOUT, _STDERR = 1, 2
_PROGRAM_GRACE = 0.75 * GRACE  # The rest is for tidying up, before this process is killed too.
_EXIT_POLL = 0.1  # Seconds between looks at a program whose pipes are open and silent.


class Terminated(BaseException):
    """The staging process has got SIGTERM, as its task's other processes have."""


def run_program(op: RunProgram, workdir: WorkDir, argv: list[bytes], env: Env, execute: Execute) -> None:
    """Run the operation's program, or the task's own `argv` if it names none, unless the work has been done."""
    with running_alone(op, workdir, int(env[b"COVEY_LEVEL"])):
        _run_unless_done(op, workdir, argv, env, execute)


def _run_unless_done(op: RunProgram, workdir: WorkDir, argv: list[bytes], env: Env, execute: Execute) -> None:
    tracker = OutputTracker(op, workdir)
    if tracker.is_finished:
        return
    if cached := tracker.prepare():
        stdout, stderr = msgspec.msgpack.decode(cached)
        _print(_STDOUT, stdout)
        _print(_STDERR, stderr)
        return
    program = program_at(workdir.site, op)
    if program.isolated:
        recover_checkpoints(op, workdir)
    with tracker.writing():
        seed_checkpoints(op, workdir)
        with in_own_folder(op, workdir) if program.isolated else nullcontext():
            printed = execute(*program_spec(op, workdir, argv, env), op, workdir)
            if workdir.was_warned and op.warning == signal.SIGTERM and workdir.context.scratch:
                raise StagingError("exit", "was stopped at its checkpoint time")
        tracker.finish(printed, program.installed)


def program_spec(
    op: RunProgram, workdir: WorkDir, argv: list[bytes], env: Env
) -> tuple[list[bytes], Env, bytes | None]:
    """Return the argv, the environment and the directory of the operation's program, given those of its task."""
    program = program_at(workdir.site, op)
    cwd = workdir.folder if workdir.context.scratch else program.cwd
    env = env.copy()
    if cwd:
        env[b"PWD"] = cwd
    overlay(env, program.env)
    return program.argv or argv, env, cwd


def program_at(site: str, op: RunProgram) -> Program:
    """Return the program for this site, or else the one for any site, or else the first."""
    return op.programs.get(site) or op.programs.get("") or next(iter(op.programs.values()))


def execute_here(
    wrappers: "list[Wrapper]",
    cache: LaunchCache,
    argv: list[bytes],
    env: Env,
    cwd: bytes | None,
    op: RunProgram,
    workdir: WorkDir,
) -> bytes:
    """Run a program as a child of this process. Once it is given its wrappers and cache, this is an `Execute`."""
    child = _Child(op.warning, workdir, partial(spawn, wrappers=wrappers, cache=cache, own_group=False))
    try:
        return _run_child(child, LaunchSpec(argv, env, cwd or b""), op, workdir)
    except BaseException as error:
        _end_group(child, _PROGRAM_GRACE if isinstance(error, Terminated) else 0)
        raise


def _end_group(child: "_Child", grace: float) -> None:
    """End all else in this process's group, after `grace` seconds at most, so that nothing writes an output later."""
    group = os.getpid()
    os.setpgid(0, os.getpgid(os.getppid()))
    deadline = time.monotonic() + grace
    with suppress(OSError):  # The group is empty.
        while time.monotonic() < deadline:
            child.has_exited()
            os.killpg(group, 0)
            time.sleep(0.005)
        os.killpg(group, signal.SIGKILL)
    os.setpgid(0, 0)


def _run_child(child: "_Child", spec: LaunchSpec, op: RunProgram, workdir: WorkDir) -> bytes:
    program = program_at(workdir.site, op)
    unseen = {message for message in (program.failure_message, program.success_message) if message}
    pipes: dict[int, int] = {}  # The stream that each read end carries.
    with ExitStack() as until_exit:
        with ExitStack() as until_start:

            def new_pipe(stream: int) -> int:
                read_end, write_end = os.pipe()
                until_exit.callback(os.close, read_end)
                until_start.callback(os.close, write_end)
                pipes[read_end] = stream
                return write_end

            stdin, stdout, stderr = open_streams(op, workdir, until_start)
            if op.cached or unseen:
                stdout = stdout or new_pipe(_STDOUT)
                stderr = stderr or new_pipe(_STDERR)
            child.start(spec.replace(streams=(stdin, stdout, stderr)))
        printed = _copy_output(child, pipes, unseen, keep_all=op.cached) if pipes else {}
        status = child.wait()
    if status:
        raise StagingError("exit" if status > 0 else "crash", describe_exit(status), status)
    if program.failure_message and program.failure_message not in unseen:
        raise StagingError("exit", f"printed its failure message, {quoted(program.failure_message)}", 0)
    if program.success_message in unseen:
        raise StagingError("exit", f"did not print its success message, {quoted(program.success_message)}", 0)
    return msgspec.msgpack.encode([printed.get(_STDOUT, b""), printed.get(_STDERR, b"")]) if op.cached else b""


def open_streams(op: RunProgram, workdir: WorkDir, open_files: ExitStack) -> "Streams":
    """Open the files that the operation names as its program's streams. The others stay the task's."""

    def descriptor(name: bytes | None, mode: str) -> int | None:
        return open_files.enter_context(open(workdir.path(name), mode)).fileno() if name else None

    input_file, output_file, error_file = op.streams
    stdin = descriptor(input_file, "rb")
    stdout = descriptor(output_file, "wb")
    stderr = stdout if error_file == output_file else descriptor(error_file, "wb")
    return stdin, stdout, stderr


class _Child:
    """A program in this process's group. The signal `warning`, which says that time is nearly up, is passed to it."""

    def __init__(self, warning: int, workdir: WorkDir, spawn: Callable[[LaunchSpec], int]) -> None:
        self._spawn = spawn
        self._warning = warning
        self._workdir = workdir
        self._pid = 0
        self._status: int | None = None
        if warning:
            signal.signal(warning, lambda *_: self._warn())

    def start(self, spec: LaunchSpec) -> None:
        try:
            self._pid = self._spawn(spec)
        except OSError as error:
            failure = start_failure(error, spec.cwd)
            raise StagingError.of(replace(failure, detail=failure.detail[:LONGEST_DETAIL])) from None
        if self._workdir.was_warned:  # The signal came while it was starting.
            self._warn()

    def has_exited(self) -> bool:
        self._reap(os.WNOHANG)
        return self._status is not None

    def wait(self) -> int:
        """Return its exit status, or minus the number of the signal that has killed it."""
        self._reap(0)
        assert self._status is not None
        return self._status

    def _reap(self, flags: int) -> None:
        if self._pid and self._status is None:
            pid, status = os.waitpid(self._pid, flags)
            if pid:
                self._status = os.waitstatus_to_exitcode(status)

    def _warn(self) -> None:
        if self._status is None:
            self._workdir.note_warning()
            if self._pid:
                send_signal(self._pid, self._warning)


def _copy_output(child: _Child, pipes: dict[int, int], unseen: set[bytes], keep_all: bool) -> dict[int, bytearray]:
    """Pass on what comes through the pipes until the program has exited, and return it by stream.

    Messages are taken out of `unseen` as they appear. It does not wait for the pipes to close, since what the program
    leaves in the background may keep them open.
    """
    printed = {_STDOUT: bytearray(), _STDERR: bytearray()}
    open_pipes = list(pipes)
    has_exited = False
    while open_pipes and not has_exited:
        has_exited = child.has_exited()
        readable, _, _ = select.select(open_pipes, [], [], 0 if has_exited else _EXIT_POLL)
        for fd in readable:
            if data := os.read(fd, READ_ALL):
                text = printed[pipes[fd]]
                text += data
                unseen -= {message for message in unseen if message in text}
                if not keep_all:  # A message may begin here, and end in the next piece.
                    del text[: -max(map(len, unseen), default=1)]
                _print(pipes[fd], data)
            else:
                open_pipes.remove(fd)
    return printed


def _print(stream: int, data: bytes) -> None:
    with open(stream, "wb", closefd=False) as file:
        file.write(data)


def run_placeholder(op: Placeholder, env: Env) -> None:
    """In a replay, check the inputs, take as long as the program would, and write a line to each output."""
    folder = os.path.join(env[b"COVEY_DIR"], b"replay")
    for name in op.inputs:
        if not wait_for_file(os.path.join(folder, name), env):
            raise StagingError("exit", f"cannot read its input {quoted(name)}")
    time.sleep(op.seconds)
    if op.outputs:
        os.makedirs(folder, exist_ok=True)
    for name in op.outputs:
        with open(os.path.join(folder, name), "wb") as file:
            file.write(f"written by a stand-in for {op.label}\n".encode())
