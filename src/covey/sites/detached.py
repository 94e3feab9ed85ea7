"""Jobs that no batch system keeps: an SSH client, or an srun into an allocation that exists.

A keeper process, in a session of its own, runs the command, holds its input open, and writes how it ended as the last
line of the log. A job's id is `HOST:PID LOG`. From another host, the log's age tells whether the keeper is alive, and
a file beside the log cancels the job.
"""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

import msgspec

from covey.model.errors import InputError, RunError
from covey.model.pilots import BatchJobStatus, Options
from covey.system import processes

_BEAT, _SILENCE = 2.0, 180.0
_Order = tuple[list[bytes], str | None, bytes]


def start(
    name: str, words: Sequence[str], env: Mapping[str, str], log: str, after: str | None, stdin: bytes = b""
) -> str:
    order = msgspec.msgpack.encode((list(map(os.fsencode, words)), after, stdin))
    try:
        with suppress(FileNotFoundError):
            os.unlink(f"{log}.cancel")
        with open(log, "ab") as output:
            command = [*processes.python_command(__name__), name, log]
            pid = subprocess.run(
                command, input=order, stdout=subprocess.PIPE, stderr=output, env=env, start_new_session=True, timeout=60
            ).stdout
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        pid = b""
    if not pid:
        raise RunError(f"cannot start {name}; see {log}")
    return _id(int(pid), log)


def _id(pid: int, log: str) -> str:
    return f"{os.uname().nodename}:{pid} {log}"


def _kept(pid: int) -> list[str]:
    """The name and log of the job that this process keeps, if it is a keeper."""
    with suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
        words = os.fsdecode(file.read()).split("\0")[:-1]
        if len(words) > 2 and __name__ in words[-3] and os.fstat(file.fileno()).st_uid == os.getuid():
            return words[-2:]
    return []


def find(options: Options, name: str) -> str | None:
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        if (kept := _kept(pid))[:1] == [name]:
            return _id(pid, kept[1])
    return None


def _read_id(id: str) -> tuple[int | None, str]:
    """The keeper's pid if it is on this host, and the log."""
    where, _, log = id.partition(" ")
    host, _, pid = where.rpartition(":")
    return int(pid) if host == os.uname().nodename else None, log


def status(id: str) -> BatchJobStatus:
    pid, log = _read_id(id)
    if pid and _kept(pid)[1:] == [log]:
        return BatchJobStatus("running")
    with suppress(OSError), open(log, "rb") as file:
        stat = os.fstat(file.fileno())
        file.seek(max(0, stat.st_size - 200))
        if last := re.search(rb"covey: the job (?:ended with status (-?\d+)|was cancelled)\n\Z", file.read()):
            return BatchJobStatus("ended", "", int(last[1])) if last[1] else BatchJobStatus("ended", "cancelled")
        if not pid and time.time() - stat.st_mtime < _SILENCE:
            return BatchJobStatus("running")
    return BatchJobStatus("ended", "its process has gone")


def poll(ids: Sequence[str]) -> dict[str, BatchJobStatus]:
    return {id: status(id) for id in ids}


def cancel(id: str) -> None:
    pid, log = _read_id(id)
    if not pid:
        with suppress(FileNotFoundError), open(f"{log}.cancel", "w"):
            pass
    elif _kept(pid)[1:] == [log]:
        processes.send_signal(pid, signal.SIGTERM)


def main() -> None:
    log = sys.argv[-1]
    words, after, stdin = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=_Order)
    signals = {signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD}
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    if pid := os.fork():
        os.write(1, b"%d" % pid)
        os._exit(0)
    os.dup2(2, 1)

    def is_wanted() -> bool:
        """Wait for a beat, or until the command ends."""
        caught = signal.sigtimedwait(signals, _BEAT)
        os.utime(2)
        return (not caught or caught.si_signo == signal.SIGCHLD) and not os.path.exists(f"{log}.cancel")

    wanted, code = True, None
    while wanted and after and status(after).state != "ended":
        wanted = is_wanted()
    if wanted:
        source, sink = os.pipe()
        actions = processes.descriptors(source)
        pid = os.posix_spawnp(
            words[0], words, os.environ, file_actions=actions, setsigmask=(), setsigdef=[signal.SIGPIPE]
        )
        os.close(source)
        threading.Thread(target=_feed, args=(sink, stdin), daemon=True).start()
        while wanted and (code := _reap(pid)) is None:
            wanted = is_wanted()
        if code is None:
            processes.send_signal(pid, signal.SIGTERM)
            processes.wait_until(lambda: not processes.is_running(pid), 5 * processes.GRACE)
            processes.send_signal(pid, signal.SIGKILL)
    print("covey: the job", "was cancelled" if code is None else f"ended with status {code}", flush=True)


def _feed(sink: int, data: bytes) -> None:
    with suppress(BrokenPipeError), open(sink, "wb", closefd=False) as file:
        file.write(data)


def _reap(pid: int) -> int | None:
    ended, code = os.waitpid(pid, os.WNOHANG)
    return os.waitstatus_to_exitcode(code) if ended else None
