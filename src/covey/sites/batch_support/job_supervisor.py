"""The process that runs the command of a detached job, in a session of its own. See detached_jobs.py.

It holds the command's input open, touches the log to show that it is alive, and writes how the job ended as the log's
last line. Its standard error is the log, and its last two arguments are the job's name and the log's path.
"""

import os
import signal
import sys
import threading
from contextlib import suppress

import msgspec

from covey.sites.batch_support.detached_jobs import SupervisedCommand, cancel_file, detached_status, last_line
from covey.system import processes

_HEARTBEAT_INTERVAL = 2.0
_AWAITED_SIGNALS = {signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD}
_STDOUT, _STDERR = 1, 2


def main() -> None:
    log = sys.argv[-1]
    command = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=SupervisedCommand)
    signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED_SIGNALS)
    if pid := os.fork():
        os.write(_STDOUT, b"%d" % pid)
        os._exit(0)
    os.dup2(_STDERR, _STDOUT)  # This also closes the pipe on which the submitter waits.
    print(last_line(_run(command, log)), flush=True)


def _run(command: SupervisedCommand, log: str) -> int | None:
    """Run the command once the job before it has ended. Return its exit code, or None if the job is cancelled."""
    while command.after and detached_status(command.after).state != "ended":
        if _wait_for_cancellation(log):
            return None
    pid = _spawn(command)
    while True:
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)
        if _wait_for_cancellation(log):
            _terminate(pid)
            return None


def _wait_for_cancellation(log: str) -> bool:
    """Wait for one heartbeat, or until the command ends. Tell whether the job has been cancelled."""
    caught = signal.sigtimedwait(_AWAITED_SIGNALS, _HEARTBEAT_INTERVAL)
    os.utime(_STDERR)
    if caught and caught.si_signo != signal.SIGCHLD:
        return True
    return os.path.exists(cancel_file(log))


def _spawn(command: SupervisedCommand) -> int:
    read_end, write_end = os.pipe()
    pid = os.posix_spawnp(
        command.argv[0],
        command.argv,
        os.environ,
        file_actions=processes.descriptors(read_end),
        setsigmask=(),
        setsigdef=[signal.SIGPIPE],
    )
    os.close(read_end)
    threading.Thread(target=_write_and_keep_open, args=(write_end, command.stdin), daemon=True).start()
    return pid


def _write_and_keep_open(descriptor: int, data: bytes) -> None:
    with suppress(BrokenPipeError), open(descriptor, "wb", closefd=False) as file:
        file.write(data)


def _terminate(pid: int) -> None:
    processes.send_signal(pid, signal.SIGTERM)
    processes.wait_until(lambda: not processes.is_running(pid), 5 * processes.GRACE)
    processes.send_signal(pid, signal.SIGKILL)
