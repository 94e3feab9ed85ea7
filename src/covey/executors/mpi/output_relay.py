"""A process that runs the MPI launcher of workers on several hosts, and tells when a task's output has all arrived.

An MPI launcher forwards what ranks print in its own time, which may be after the result. So each rank ends a task's
output with a mark. The relay passes on all but the marks, and for each writes a byte, its receipt, to a pipe that the
leading rank reads.
"""

import os
import select
import signal
import sys
import threading
from typing import BinaryIO

from covey.system.launch_spec import LaunchSpec, spawn
from covey.system.shared_descriptors import SharedDescriptors

MARK = b"\x1e\x02cvy\x03\n"
"""Ends a task's output on one stream of one rank. It ends a line too, since srun holds an unfinished one back."""


class _Stream:
    """The MPI launcher's output or errors, on their way to this process's own."""

    def __init__(self, sink: BinaryIO) -> None:
        self.read_end, self.write_end = os.pipe()
        self._sink = sink
        self._held = b""  # It may be the start of a mark.

    def forward(self) -> int:
        """Pass on what has come, without the marks, and return how many marks there were."""
        *marked, rest = (self._held + os.read(self.read_end, 1 << 16)).split(MARK)
        self._held = _start_of_mark(rest)
        self._sink.write(b"".join([*marked, rest.removesuffix(self._held)]))
        self._sink.flush()
        return len(marked)


def _start_of_mark(data: bytes) -> bytes:
    """Return the longest end of the data that a mark begins with."""
    for size in range(len(MARK) - 1, 0, -1):
        if data.endswith(MARK[:size]):
            return MARK[:size]
    return b""


def _watch_exit(pid: int) -> int:
    """Return a descriptor that becomes readable when this child has ended. The child is not reaped."""
    read_end, write_end = os.pipe()

    def close_at_exit() -> None:
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        os.close(write_end)

    threading.Thread(target=close_at_exit, daemon=True).start()
    return read_end


def main() -> None:
    shared = SharedDescriptors(names="COVEY_RELAY" in os.environ)  # launch.py sets it if the ranks are in containers.
    receipts_out, receipts_in = shared.pipe()
    stdout, stderr = _Stream(sys.stdout.buffer), _Stream(sys.stderr.buffer)
    argv = [os.fsencode(word) for word in sys.argv[1:]]
    env = {**os.environb, b"COVEY_RELAY": os.fsencode(shared.path_of(receipts_out))}
    pid = spawn(LaunchSpec(argv, env, streams=(None, stdout.write_end, stderr.write_end)), own_group=False)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The MPI launcher gets one too, and may print as it ends.
    exited = _watch_exit(pid)
    while True:
        readable, _, _ = select.select([stdout.read_end, stderr.read_end, exited], [], [])
        if readable == [exited]:
            break
        for stream in (stdout, stderr):
            if stream.read_end in readable:
                marks = stream.forward()
                os.write(receipts_in, bytes(marks))
    shared.remove_names()
    _, status = os.waitpid(pid, 0)
    code = os.waitstatus_to_exitcode(status)
    sys.exit(code if code >= 0 else 128 - code)  # As a shell does, give 128 plus the number of a signal.
