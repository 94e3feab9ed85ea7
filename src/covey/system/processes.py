"""Starts covey's own processes, recognises a process again, and ends one with all its descendants."""

import os
import signal
import sys
import time
from collections.abc import Callable, Iterable
from functools import cache

from covey.model.base_struct import Data
from covey.system import scratch
from covey.system.launch_spec import LaunchSpec, spawn
from covey.system.launch_spec import python_command as python_command
from covey.system.loop import Loop

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
"""The version of this Python. Pickled code runs only on the version that made it."""


def _shipped_to() -> str:
    before, mark, within = sys.executable.partition("/covey-env-")
    folder = before + mark + "/".join(within.split("/")[:2])
    return folder if mark and os.path.exists(f"{folder}/covey-manifest.json") else ""


SHIPPED_TO = _shipped_to()
"""The folder with the copy of a driver's environment from which this process runs, if any. See sites/shipping."""

GRACE = 2.0
"""Seconds between SIGTERM and SIGKILL."""

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36

# These are positions among the fields of /proc/PID/stat that follow the program's name.
_STATE = 0
_PROCESS_GROUP = 2
_CPU_TIMES = slice(11, 15)  # Its own and those of the children that it has waited for, in clock ticks.
_THREAD_COUNT = 17
_START_TIME = 19
_ENVIRONMENT_ADDRESS = 47


class Identity(Data):
    """Names a process for good, although pids are used again."""

    host: str
    space: str  # The boot and the pid namespace, within which `pid` means something.
    pid: int
    born: int  # When it started, in clock ticks since the boot.

    @property
    def is_on_this_host(self) -> bool:
        """Whether this process could see it, since both are in one pid namespace on one host."""
        return self.space == _pid_space()

    @property
    def is_alive(self) -> bool:
        """Whether it is still running. That can be told only of one that is near."""
        return _start_time(self.pid) == self.born


def identify(pid: int) -> Identity:
    return Identity(os.uname().nodename, _pid_space(), pid, _start_time(pid) or 0)


@cache
def _pid_space() -> str:
    boot_id = _read_proc("sys/kernel/random/boot_id").decode().strip()
    return f"{boot_id}/{os.stat('/proc/self/ns/pid').st_ino}"


def _read_proc(name: str) -> bytes:
    """Return a file under /proc, or nothing if its process has gone or is another user's."""
    try:
        with open(f"/proc/{name}", "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def _stat(pid: int) -> list[bytes]:
    """Return the fields that follow a process's name, or none if it has ended, even if it is yet to be reaped."""
    _, _, after_name = _read_proc(f"{pid}/stat").rpartition(b")")
    fields = after_name.split()
    # A process shows as a zombie as soon as its first thread has ended, while others may still run.
    if fields and fields[_STATE] in (b"Z", b"X") and fields[_THREAD_COUNT] == b"1":
        return []
    return fields


def _start_time(pid: int) -> int | None:
    fields = _stat(pid)
    return int(fields[_START_TIME]) if fields else None


def is_running(pid: int) -> bool:
    return bool(_stat(pid))


def wait_until(condition: Callable[[], object], timeout: float) -> None:
    """Sleep until the condition holds or the time is up. The longer it has waited, the less often it looks."""
    start = time.monotonic()
    while not condition():
        waited = time.monotonic() - start
        if waited >= timeout:
            return
        time.sleep(0.001 + waited / 20)


def start_process(argv: list[str], stdin: int | None = None, stdout: int | None = None) -> int:
    """Start one of covey's own processes, with this one's environment and a process group of its own."""
    return spawn(LaunchSpec([os.fsencode(word) for word in argv], dict(os.environb), streams=(stdin, stdout, None)))


def descriptors(*standard: int | None) -> list[tuple[int, int, int]]:
    """Return the `file_actions` that give a new process these as its standard streams. With None, it inherits one."""
    return [(os.POSIX_SPAWN_DUP2, fd, number) for number, fd in enumerate(standard) if fd is not None]


def _prctl(option: int, value: int) -> None:
    import ctypes

    ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def adopt_orphans(adopts: bool = True) -> None:
    """Become the parent of any descendant that loses its own, so that none can slip away."""
    _prctl(_PR_SET_CHILD_SUBREAPER, adopts)


def set_start_variable(name: bytes, value: bytes) -> None:
    """Set a variable, also as other processes see it in /proc. This one must have started with a value as long."""
    os.environb[name] = value
    offset = (b"\0" + _read_proc("self/environ")).index(b"\0" + name + b"=") + len(name) + 1
    with open("/proc/self/mem", "wb", buffering=0) as memory:
        memory.seek(int(_stat(os.getpid())[_ENVIRONMENT_ADDRESS]) + offset)
        memory.write(value)


def first_environment() -> dict[bytes, bytes]:
    """Return the environment variables with which this process was started."""
    entries = (entry.partition(b"=") for entry in _read_proc("self/environ").split(b"\0"))
    return {name: value for name, _, value in entries if name}


def own_umask() -> int:
    """Return the umask. `os.umask` could tell it only by changing it, under the feet of other threads."""
    _, _, rest = _read_proc("self/status").partition(b"\nUmask:")
    return int(rest.split(None, 1)[0], 8)


def die_with_parent() -> None:
    """Have this process killed when its parent ends, even once it has become another program."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def children_of(pid: int) -> list[int]:
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    return [int(child) for thread in threads for child in _read_proc(f"{pid}/task/{thread}/children").split()]


def with_descendants(pids: Iterable[int]) -> list[int]:
    """Return these processes and all their descendants, each after its parent."""
    found = list(pids)
    for pid in found:  # The list grows while it is walked.
        found += children_of(pid)
    return found


def memory_of(pid: int, limit: int, *, only_descendants: bool = False) -> int:
    """Return the resident bytes of a process and its descendants. Below `limit`, the figure may be too high.

    The quick sum counts a shared page once for each process. The exact one is slow, so it is only the second resort.
    """
    family = with_descendants(children_of(pid) if only_descendants else [pid])
    resident = sum(map(_resident_bytes, family))
    if resident <= limit or len(family) == 1:
        return resident
    return sum(map(_proportional_bytes, family))


def cpu_seconds_of(pid: int) -> float:
    """Return the CPU time that a process and its descendants have used, with that of those which have been reaped."""
    ticks = sum(int(field) for each in with_descendants([pid]) for field in _stat(each)[_CPU_TIMES])
    return ticks / os.sysconf("SC_CLK_TCK")


def usage_of(pid: int) -> tuple[float, int]:
    """Return `cpu_seconds_of` a process, and the peak resident bytes of the largest of it and its descendants."""
    return cpu_seconds_of(pid), max(map(_peak_bytes, with_descendants([pid])))


def _peak_bytes(pid: int) -> int:
    _, found, rest = _read_proc(f"{pid}/status").partition(b"VmHWM:")
    return int(rest.split()[0]) << 10 if found else 0


def _resident_bytes(pid: int) -> int:
    fields = _read_proc(f"{pid}/statm").split()
    if not fields:
        return 0
    _, resident_pages, *_ = fields
    return int(resident_pages) * os.sysconf("SC_PAGE_SIZE")


def _proportional_bytes(pid: int) -> int:
    """Return a process's resident bytes, with each shared page divided among the processes that share it."""
    _, found, rest = _read_proc(f"{pid}/smaps_rollup").partition(b"\nPss:")
    if not found:
        return 0
    kibibytes, *_ = rest.split()
    return int(kibibytes) << 10


def send_signal(pid: int, number: int) -> None:
    """Signal a process, or with a negative pid a process group. One that has gone is no error."""
    try:  # noqa: SIM105 (It runs after every command, and `suppress` takes longer than the call.)
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        pass


def describe_exit(status: int) -> str:
    """Say how a process has ended. A negative status is the number of the signal that has killed it."""
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"


def _reap_children() -> bool:
    """Reap the children that have ended, and tell whether any are left."""
    try:
        while True:
            pid, _ = os.waitpid(-1, os.WNOHANG)
            if not pid:
                return True
    except ChildProcessError:
        return False


def kill_descendants() -> None:
    """Kill all the descendants of this process, which must adopt orphans, and return once none is left."""
    while True:
        for pid in with_descendants(children_of(os.getpid())):
            send_signal(pid, signal.SIGKILL)
        if not _reap_children():
            return
        time.sleep(0.001)


def fork_guardian() -> None:
    """Go on in a child process. The original stays behind, to clear up after the child, however it ends."""
    adopt_orphans()
    child = os.fork()
    if not child:
        adopt_orphans()
        _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
        return
    os.closerange(0, 2)  # Whoever reads the child's output must see its end.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _: send_signal(child, number))
    pid, status = os.wait()
    while pid != child:  # It was an orphan.
        pid, status = os.wait()
    kill_descendants()
    scratch.remove_folders()
    os._exit(os.WEXITSTATUS(status) if os.WIFEXITED(status) else 1)


class Termination:
    """Ends a child of this process and all that it has started, and calls `then` once they have gone.

    Each gets SIGTERM, and after `grace` seconds SIGKILL. Descendants that have lost their parent are children of this
    process by now. They are known by their process group, or by `marker`, a `NAME=value` in their environment.
    """

    def __init__(self, loop: Loop, pid: int, marker: bytes, then: Callable[[], object], grace: float = GRACE) -> None:
        self._loop = loop
        self._pid = pid
        self._marker = marker
        self._then = then
        self._deadline = time.monotonic() + grace
        # The processes to end have their start times here, so that a pid which is used again is left alone.
        self._targets = _start_times([pid]) if pid in loop.children else {}
        self._sent_sigterm: set[int] = set()
        self._pause = 0.001
        self._step()

    def _step(self) -> None:
        self._targets = self._find_targets()
        for pid in self._targets:
            if time.monotonic() > self._deadline:
                send_signal(pid, signal.SIGKILL)
            elif pid not in self._sent_sigterm:
                self._sent_sigterm.add(pid)
                send_signal(pid, signal.SIGTERM)
        if self._targets or self._pid in self._loop.children:
            self._pause = min(2 * self._pause, 0.1)
            self._loop.later(self._pause, self._step)
        else:
            self._then()

    def _find_targets(self) -> dict[int, int]:
        survivors = [pid for pid, start_time in self._targets.items() if _start_time(pid) == start_time]
        orphans = [pid for pid in children_of(os.getpid()) if pid not in self._loop.children]
        return _start_times(with_descendants({*survivors, *filter(self._is_descendant, orphans)}))

    def _is_descendant(self, orphan: int) -> bool:
        fields = _stat(orphan)
        if fields and int(fields[_PROCESS_GROUP]) == self._pid:
            return True
        return self._marker in _read_proc(f"{orphan}/environ").split(b"\0")


def _start_times(pids: Iterable[int]) -> dict[int, int]:
    """Return the start time of each of these processes that is still running."""
    times = {pid: _start_time(pid) for pid in pids}
    return {pid: start_time for pid, start_time in times.items() if start_time}
