"""How the first rank of a command to fail makes itself known to the spawner.

MPI launchers do not agree on what a failed rank means. Hydra waits for the others unless the rank had started MPI, and
srun reports the status of those that it then kills. What they all do is forward standard error, so the news goes there.
"""

import re

from covey.executors.mpi.diagnose import explain_failure
from covey.model.task_spec import Cause, Failure
from covey.system.processes import describe_exit

FAILURE_TIMEOUT = 1.0
"""Seconds that the other ranks have to say what is wrong, and to exit by themselves."""

_MARK = re.compile(rb"\x1e\x02rank (\d+) (-?\d+)\x03\n")
_NOT_STARTED = re.compile(rb"srun: error: task (\d+) launch failed")  # srun may then still exit with 0.


def failure_mark(rank: int, status: int) -> bytes:
    return b"\x1e\x02rank %d %d\x03\n" % (rank, status)


def run_and_mark_failure(command: str, rank_expression: str) -> str:
    """Return shell commands that run a rank's program, and print the mark if it fails before it is told to stop.

    MPI launchers signal a rank's whole process group. The shell must outlast a signal that its program handles.
    """
    mark = rf"""printf '\036\002rank %d %d\003\n' "{rank_expression}" $status >&2"""
    traps = "stopped=; trap stopped=1 TERM; trap : HUP INT QUIT USR1 USR2 ALRM XCPU"
    return f'{traps}; {command}; status=$?; [ $status = 0 ] || [ -n "$stopped" ] || {mark}; exit $status'


class FirstFailure:
    """Reads one task's standard error as it comes, and keeps the `failure` of the first rank that has left a mark."""

    def __init__(self, tail_bytes: int) -> None:
        self._tail_bytes = tail_bytes
        self.failure: Failure | None = None
        self._tail = b""

    def filter(self, data: bytes) -> bytes:
        """Return the data without the marks."""
        if self.failure is None:
            seen = self._tail + data
            self._tail = seen[-self._tail_bytes :]
            if mark := _MARK.search(seen):
                rank, status = map(int, mark.groups())
                errors = seen[: mark.start()][-self._tail_bytes :]
                cause: Cause = "exit" if status > 0 else "crash"
                detail = ": ".join(filter(None, [f"rank {rank} {describe_exit(status)}", explain_failure(errors)]))
                self.failure = Failure(cause, detail, status, stderr=errors)
            elif refusal := _NOT_STARTED.search(seen):
                self.failure = Failure("exit", f"rank {int(refusal[1])} could not be started", 1, stderr=self._tail)
        return _MARK.sub(b"", data)
