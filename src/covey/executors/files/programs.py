"""Running a program between its inputs and its outputs."""

import errno
import os
import select
import shutil
import subprocess
import time
from contextlib import ExitStack, suppress
from typing import Any

import msgspec

from covey.executors.environment import Env, overlay
from covey.executors.files.faults import Fault, quoted
from covey.executors.files.folders import Folder, await_sight
from covey.model.chores import Run, StandIn
from covey.model.commands import SHELL
from covey.store.catalog import Catalog, Record
from covey.system.processes import describe_exit


def is_intact(record: Record, catalog: Catalog) -> bool:
    return all(catalog.digest(copy.path) == copy.sha256 for copy in record.outputs.values())


def run(chore: Run, folder: Folder, words: list[bytes], env: Env) -> None:
    catalog, setting = folder.catalog, folder.setting
    before = catalog.get(chore.key)
    # An earlier attempt has finished it, or a later plan has. So a cluster repeats only its unfinished members.
    if before and before.plan >= setting.plan > 0:
        return
    inputs = {file.name: folder.bring(file) for file in chore.inputs}
    if chore.cached and before and before.inputs == inputs and is_intact(before, catalog):
        for fd, data in enumerate(msgspec.msgpack.decode(before.result), 1):
            _write(fd, data)
        return
    found = {name: _make_way(name, chore, folder, before) for name in chore.outputs}

    program = chore.programs.get(folder.site) or chore.programs.get("") or next(iter(chore.programs.values()))
    cwd = folder.place.folder if setting.scratch else program.cwd
    if setting.scratch:
        os.makedirs(folder.place.folder, exist_ok=True)
    env = overlay(env | {b"PWD": cwd} if cwd else env.copy(), program.env)
    printed = _execute(program.words or words, env, cwd, chore, folder)

    outputs = {}
    for name in chore.outputs:
        path = folder.path(name)
        if digest := catalog.digest(path) if name in chore.optional else require_output(path, name, catalog, env):
            foreign = found[name] is not None and (os.path.isdir(path) or found[name] == os.stat(path).st_mtime_ns)
            outputs[name] = folder.copy(name, digest, foreign or (name in inputs and not setting.scratch))
    record = Record(setting.plan, chore.since, chore.command, program.installed, inputs, outputs, result=printed)
    catalog.put(chore.key, record)


def require_output(path: bytes, name: bytes, catalog: Catalog, env: Any) -> str:
    digest = await_sight(lambda: catalog.digest(path), path, env)
    if digest is None:
        raise Fault("output", f"did not write {quoted(name)}", 0)
    return digest


def _make_way(name: bytes, chore: Run, folder: Folder, before: Record | None) -> int | None:
    """Prepare for an output. If something that is not covey's lies there, give its time."""
    path = folder.path(name)
    if not os.path.lexists(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return None
    if folder.setting.scratch:
        if name not in chore.checkpoints and all(file.name != name for file in chore.inputs):
            delete(path)  # It is stale or partial, and must not pass for this attempt's.
        return None
    copy = before.outputs.get(name) if before else None
    return (
        None if copy and not copy.foreign and copy.sha256 == folder.catalog.digest(path) else os.lstat(path).st_mtime_ns
    )


def delete(path: bytes) -> None:
    with suppress(FileNotFoundError):
        shutil.rmtree(path) if os.path.isdir(path) and not os.path.islink(path) else os.unlink(path)


def _execute(words: list[bytes], env: Env, cwd: bytes | None, chore: Run, folder: Folder) -> bytes:
    """Give what the program printed, if that is to be cached."""
    with ExitStack() as stack:
        streams: list[Any] = [None, *[subprocess.PIPE if chore.cached else None] * 2]
        for number, name in enumerate(chore.streams):
            if number == 2 and name and name == chore.streams[1]:
                streams[2] = subprocess.STDOUT
            elif name:
                streams[number] = stack.enter_context(open(folder.path(name), "wb" if number else "rb"))
        options = {"env": env, "cwd": cwd, "stdin": streams[0], "stdout": streams[1], "stderr": streams[2]}
        child = _start(words, options)
    printed = msgspec.msgpack.encode(_relay(child)) if chore.cached else b""
    if status := child.wait():
        raise Fault("exit" if status > 0 else "crash", describe_exit(status), status)
    return printed


def _start(words: list[bytes], options: dict[str, Any]) -> "subprocess.Popen[bytes]":
    try:
        return subprocess.Popen(words, **options)
    except OSError as error:
        if error.errno == errno.ENOEXEC:  # a script with no #! line
            return subprocess.Popen([SHELL, b"-c", b'"$@"', b"sh", *words], **options)
        what = "enter" if error.filename == options["cwd"] else "run"
        detail = f"cannot {what} {os.fsdecode(error.filename or '')!r}: {error.strerror}"
        raise Fault("exit", detail, 127 if error.errno == errno.ENOENT else 126) from None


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


def stand_in(chore: StandIn, env: Env) -> None:
    folder = os.path.join(env[b"COVEY_DIR"], b"replay")
    for name in chore.inputs:
        path = os.path.join(folder, name)
        if not await_sight(lambda: os.path.exists(path) or None, path, env):  # noqa: B023
            raise Fault("exit", f"cannot read its input {quoted(name)}")
    time.sleep(chore.seconds)
    if chore.outputs:
        os.makedirs(folder, exist_ok=True)
    for name in chore.outputs:
        with open(os.path.join(folder, name), "wb") as file:
            file.write(f"written by a stand-in for {chore.label}\n".encode())
