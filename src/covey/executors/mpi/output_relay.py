"""Runs the launcher of a warm MPI world that spans hosts, and tells its leader when a task's output has all arrived.

A launcher forwards what ranks print in its own time, which may be after the result. So each rank ends a task's output
with a mark. The relay passes on all but the marks, and for each writes a byte to a pipe that the leader reads.
"""

import os
import select
import signal
import sys
import threading

from covey.system import processes

MARK = b"\x1e\x02cvy\x03\n"
"""It ends a line, since srun holds an unfinished one back."""


def sift(data: bytes) -> tuple[bytes, int, bytes]:
    """The output, the number of marks, and an end that may be the start of a mark."""
    *whole, rest = data.split(MARK)
    held = next((size for size in range(len(MARK) - 1, 0, -1) if rest.endswith(MARK[:size])), 0)
    return b"".join([*whole, rest[: len(rest) - held]]), len(whole), rest[len(rest) - held :]


def _close_after(pid: int, fd: int) -> None:
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    os.close(fd)


def main() -> None:
    receipts, out, err = os.pipe(), os.pipe(), os.pipe()
    env = {**os.environb, b"COVEY_RELAY": b"/proc/%d/fd/%d" % (os.getpid(), receipts[0])}
    actions = processes.descriptors(None, out[1], err[1])
    pid = os.posix_spawn(sys.argv[1], sys.argv[1:], env, file_actions=actions, setsigdef=[signal.SIGPIPE])
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The launcher gets one too, and may have last words.
    ended, alive = os.pipe()
    threading.Thread(target=_close_after, args=(pid, alive), daemon=True).start()
    sinks, held = {out[0]: sys.stdout.buffer, err[0]: sys.stderr.buffer}, {out[0]: b"", err[0]: b""}
    while sources := set(select.select([*sinks, ended], [], [])[0]) - {ended}:
        for source in sources:
            data, marks, held[source] = sift(held[source] + os.read(source, 1 << 16))
            sinks[source].write(data)
            sinks[source].flush()
            os.write(receipts[1], bytes(marks))
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    sys.exit(code if code >= 0 else 128 - code)
