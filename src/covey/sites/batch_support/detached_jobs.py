"""Jobs that are in no queue: a local pilot, an SSH client, or a step in an allocation that exists already.

A supervisor process (job_supervisor.py) runs each one's command. A job's id is `HOST:PID LOG`, with the supervisor's
host and pid. On that host, /proc tells whether the supervisor is alive, and a signal cancels the job. From another
host, the log's age tells, and a file beside the log cancels.
"""

import os
import re
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec

from covey.model.errors import InputError, RunError
from covey.model.pilots import BatchJobStatus, Options
from covey.sites.batch_support.protocol import BatchSystem, JobRequest
from covey.system import processes

_SUPERVISOR = "covey.sites.batch_support.job_supervisor"
_SUPERVISOR_OF_FIRST_RELEASE = "covey.sites.detached"  # One may still be running when its run is resumed.
_START_TIMEOUT = 60.0
_SILENCE_TIMEOUT = 180.0  # A supervisor that has not touched its log for so long counts as dead.
_LAST_LINE = rb"covey: the job (?:ended with status (-?\d+)|was cancelled)\n\Z"
_LAST_LINE_BYTES = 200


class SupervisedCommand(msgspec.Struct):
    """What a supervisor reads from its input. Arguments are bytes, since they need not be UTF-8."""

    argv: list[bytes]
    after: str | None
    stdin: bytes


class _Supervised(NamedTuple):
    """The job that a supervisor's command line names."""

    name: str
    log: str


class DetachedJobs(BatchSystem):
    """The part of a batch system that follows and cancels detached jobs. A subclass says what they run."""

    def is_queued(self, options: Options) -> bool:
        return False

    def status(self, ids: Sequence[str]) -> dict[str, BatchJobStatus]:
        return {id: detached_status(id) for id in ids}

    def cancel(self, id: str) -> None:
        pid, log = _parse_id(id)
        if pid is None:
            with suppress(FileNotFoundError), open(cancel_file(log), "w"):
                pass
        elif _supervises(pid, log):
            processes.send_signal(pid, signal.SIGTERM)

    def find(self, options: Options, name: str) -> str | None:
        pids = [int(entry) for entry in os.listdir("/proc") if entry.isdecimal()]
        for pid in pids:
            job = _job_supervised_by(pid)
            if job and job.name == name:
                return _make_id(pid, job.log)
        return None


def start_detached(job: JobRequest, argv: Sequence[str], env: Mapping[str, str], stdin: bytes = b"") -> str:
    """Start a supervisor that runs `argv` for this job, and return the job's id."""
    import subprocess

    command = SupervisedCommand([os.fsencode(word) for word in argv], job.after, stdin)
    try:
        with suppress(FileNotFoundError):
            os.unlink(cancel_file(job.log))
        with open(job.log, "ab") as log:
            printed_pid = subprocess.run(
                [*processes.python_command(_SUPERVISOR), job.name, job.log],
                input=msgspec.msgpack.encode(command),
                stdout=subprocess.PIPE,
                stderr=log,
                env=env,
                start_new_session=True,
                timeout=_START_TIMEOUT,
            ).stdout
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        printed_pid = b""
    if not printed_pid:
        raise RunError(f"cannot start {job.name}; see {job.log}")
    return _make_id(int(printed_pid), job.log)


def detached_status(id: str) -> BatchJobStatus:
    pid, log = _parse_id(id)
    if pid and _supervises(pid, log):
        return BatchJobStatus("running")
    with suppress(OSError), open(log, "rb") as file:
        stat = os.fstat(file.fileno())
        file.seek(max(0, stat.st_size - _LAST_LINE_BYTES))
        if ending := re.search(_LAST_LINE, file.read()):
            code = ending[1]
            return BatchJobStatus("ended", "", int(code)) if code else BatchJobStatus("ended", "cancelled")
        if pid is None and time.time() - stat.st_mtime < _SILENCE_TIMEOUT:
            return BatchJobStatus("running")
    return BatchJobStatus("ended", "its process has gone")


def last_line(exit_code: int | None) -> str:
    """Return the line with which a supervisor ends the log. A job without an exit code was cancelled."""
    if exit_code is None:
        return "covey: the job was cancelled"
    return f"covey: the job ended with status {exit_code}"


def cancel_file(log: str) -> str:
    """Return the path of the file whose existence cancels the job that has this log."""
    return f"{log}.cancel"


def _make_id(pid: int, log: str) -> str:
    return f"{os.uname().nodename}:{pid} {log}"


def _parse_id(id: str) -> tuple[int | None, str]:
    """Return the supervisor's pid, or None if it is on another host, and the log."""
    process, _, log = id.partition(" ")
    host, _, pid = process.rpartition(":")
    if host != os.uname().nodename:
        return None, log
    return int(pid), log


def _supervises(pid: int, log: str) -> bool:
    job = _job_supervised_by(pid)
    return job is not None and job.log == log


def _job_supervised_by(pid: int) -> _Supervised | None:
    """Return the job of this process, if it is a supervisor and is the user's own."""
    try:
        with open(f"/proc/{pid}/cmdline", "rb") as file:
            is_own = os.fstat(file.fileno()).st_uid == os.getuid()
            argv = os.fsdecode(file.read()).split("\0")[:-1]
    except OSError:
        return None
    if not is_own or len(argv) < 3:
        return None
    *_, code, name, log = argv
    if _SUPERVISOR in code or _SUPERVISOR_OF_FIRST_RELEASE in code:
        return _Supervised(name, log)
    return None
