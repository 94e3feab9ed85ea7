"""Running a program between its inputs and its outputs."""

import errno
import os
import select
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import msgspec

from covey.executors.environment import Env, overlay
from covey.files.errors import StagingError, quoted
from covey.files.outputs import OutputTracker
from covey.files.workdir import WorkDir, await_sight
from covey.model.commands import SHELL
from covey.model.file_ops import Placeholder, RunProgram
from covey.system.processes import describe_exit

Execute = Callable[[list[bytes], Env, bytes | None, RunProgram, WorkDir], bytes]


def run(chore: RunProgram, folder: WorkDir, words: list[bytes], env: Env, execute: Execute) -> None:
    work = OutputTracker(chore, folder)
    if work.is_finished:
        return
    if cached := work.prepare():
        for fd, data in enumerate(msgspec.msgpack.decode(cached), 1):
            _write(fd, data)
        return
    work.make_way()
    program = chore.programs.get(folder.site) or chore.programs.get("") or next(iter(chore.programs.values()))
    cwd = folder.place.folder if folder.setting.scratch else program.cwd
    env = overlay(env | {b"PWD": cwd} if cwd else env.copy(), program.env)
    work.finish(execute(program.words or words, env, cwd, chore, folder), program.installed)


def execute_here(words: list[bytes], env: Env, cwd: bytes | None, chore: RunProgram, folder: WorkDir) -> bytes:
    """Give what the program printed, if that is to be cached."""
    child: subprocess.Popen[bytes] | None = None

    def warn(*_: object) -> None:
        if not child or child.returncode is None:
            folder.warned = True
            if child:
                os.kill(child.pid, chore.warning)

    if chore.warning:
        signal.signal(chore.warning, warn)
    with ExitStack() as stack:
        streams: list[Any] = [None, *[subprocess.PIPE if chore.cached else None] * 2]
        for number, name in enumerate(chore.streams):
            if number == 2 and name and name == chore.streams[1]:
                streams[2] = subprocess.STDOUT
            elif name:
                streams[number] = stack.enter_context(open(folder.path(name), "wb" if number else "rb"))
        options = {"env": env, "cwd": cwd, "stdin": streams[0], "stdout": streams[1], "stderr": streams[2]}
        child = _start(words, options)
    if folder.warned:  # while it was starting
        warn()
    printed = msgspec.msgpack.encode(_relay(child)) if chore.cached else b""
    if status := child.wait():
        raise StagingError("exit" if status > 0 else "crash", describe_exit(status), status)
    return printed


def _start(words: list[bytes], options: dict[str, Any]) -> "subprocess.Popen[bytes]":
    try:
        return subprocess.Popen(words, **options)
    except OSError as error:
        if error.errno == errno.ENOEXEC:  # a script with no #! line
            return subprocess.Popen([SHELL, b"-c", b'"$@"', b"sh", *words], **options)
        what = "enter" if error.filename == options["cwd"] else "run"
        detail = f"cannot {what} {os.fsdecode(error.filename or '')!r}: {error.strerror}"
        raise StagingError("exit", detail, 127 if error.errno == errno.ENOENT else 126) from None


def _relay(child: "subprocess.Popen[bytes]") -> list[bytearray]:
    """Pass its output on as it comes, until it has ended. What it leaves in the background may keep the pipes open."""
    assert child.stdout and child.stderr
    pipes = {child.stdout.fileno(): 1, child.stderr.fileno(): 2}
    kept = [bytearray(), bytearray()]
    while pipes:
        ended = child.poll() is not None
        ready = select.select(list(pipes), [], [], 0 if ended else 0.1)[0]
        for fd in ready:
            if data := os.read(fd, 1 << 20):
                kept[pipes[fd] - 1] += data
                _write(pipes[fd], data)
            else:
                del pipes[fd]
        if ended:
            break
    return kept


def _write(fd: int, data: bytes) -> None:
    with open(fd, "wb", closefd=False) as stream:
        stream.write(data)


def stand_in(chore: Placeholder, env: Env) -> None:
    folder = os.path.join(env[b"COVEY_DIR"], b"replay")
    for name in chore.inputs:
        path = os.path.join(folder, name)
        if not await_sight(lambda: os.path.exists(path) or None, path, env):  # noqa: B023
            raise StagingError("exit", f"cannot read its input {quoted(name)}")
    time.sleep(chore.seconds)
    if chore.outputs:
        os.makedirs(folder, exist_ok=True)
    for name in chore.outputs:
        with open(os.path.join(folder, name), "wb") as file:
            file.write(f"written by a stand-in for {chore.label}\n".encode())
