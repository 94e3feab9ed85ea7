"""Starting processes, knowing them again, and ending them with all their descendants."""

import os
import signal
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

from covey.model.task_spec import Data
from covey.system import launch_spec
from covey.system.launch_spec import LaunchSpec
from covey.system.loop import Loop

PYTHON = "{}.{}".format(*sys.version_info)
"""Pickled code runs only on the version that made it."""

GRACE = 2.0
"""Seconds between SIGTERM and SIGKILL."""

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_IGNORED_HERE = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGQUIT)


class Identity(Data):
    """Names a process for good, although pids are used again."""

    host: str
    space: str  # the boot and the pid namespace, within which `pid` means something
    pid: int
    born: int

    @property
    def is_near(self) -> bool:
        return self.space == _space()

    @property
    def is_alive(self) -> bool:
        """Only for one that is near."""
        return _born(self.pid) == self.born


def identify(pid: int) -> Identity:
    return Identity(os.uname().nodename, _space(), pid, _born(pid) or 0)


@cache
def _space() -> str:
    return f"{_read('/proc/sys/kernel/random/boot_id').decode().strip()}/{os.stat('/proc/self/ns/pid').st_ino}"


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:  # The process has gone, or is not ours.
        return b""


def _stat(pid: int) -> list[bytes]:
    """The fields that follow the name; none for a process that has ended, even if it is yet to be reaped."""
    fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    # A process shows as a zombie as soon as its first thread has ended.
    return [] if not fields or (fields[0] in b"ZX" and fields[17] == b"1") else fields


def _born(pid: int) -> int | None:
    fields = _stat(pid)
    return int(fields[19]) if fields else None


def is_running(pid: int) -> bool:
    return bool(_stat(pid))


def wait_until(condition: Callable[[], object], timeout: float) -> None:
    start = time.monotonic()
    while not condition() and (waited := time.monotonic() - start) < timeout:
        time.sleep(0.001 + waited / 20)


def python_command(program: str, *flags: str) -> list[str]:
    """Return the argv that runs one of covey's functions, given as `module:function`, or as `module` for its `main`.

    No file in the working directory can shadow an import. A command line that is stored must name `covey.stored`.
    """
    module, _, function = program.partition(":")
    home = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    # Imports make no garbage, and looking for it takes a tenth of their time.
    loading = f"gc.disable(); from {module} import {function or 'main'} as main; gc.freeze(); gc.enable()"
    code = f"import gc, sys; sys.path.append({home!r}); {loading}; main()"
    return [sys.executable, "-P", *flags, "-c", code]


def start_process(argv: list[str], stdin: int | None = None, stdout: int | None = None) -> int:
    """Start one of covey's own processes, with this one's environment and a process group of its own."""
    spec = LaunchSpec([os.fsencode(word) for word in argv], dict(os.environb), streams=(stdin, stdout, None))
    return launch_spec.spawn(spec)


def descriptors(*standard: int | None) -> list[tuple[int, int, int]]:
    """What a new process has as its input, output and error. With None, it has this process's."""
    return [(os.POSIX_SPAWN_DUP2, fd, number) for number, fd in enumerate(standard) if fd is not None]


def spawn(program: str | bytes, words: list[Any], env: Mapping[bytes, bytes], fds: list[tuple[int, int, int]]) -> int:
    """Start a program in a process group of its own."""
    return os.posix_spawn(program, words, env, file_actions=fds, setpgroup=0, setsigdef=_IGNORED_HERE)


def _prctl(option: int, value: int) -> None:
    import ctypes

    ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def adopt_orphans() -> None:
    """Become the parent of any descendant that loses its own, so that none can slip away."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def children_of(pid: int) -> list[int]:
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    return [int(child) for thread in threads for child in _read(f"/proc/{pid}/task/{thread}/children").split()]


def with_descendants(pids: Iterable[int]) -> list[int]:
    found = list(pids)
    for pid in found:
        found += children_of(pid)
    return found


def memory_of(pid: int, limit: int) -> int:
    """The resident memory of a process and its descendants."""
    family = with_descendants([pid])
    pages = sum(int(fields[1]) for member in family if (fields := _read(f"/proc/{member}/statm").split()))
    resident = pages * os.sysconf("SC_PAGE_SIZE")
    if resident <= limit or len(family) == 1:
        return resident
    # That sum counts shared pages once for each process. The exact figure is dearer, so it comes second.
    rollups = (_read(f"/proc/{member}/smaps_rollup").partition(b"\nPss:")[2].split() for member in family)
    return sum(int(fields[0]) << 10 for fields in rollups if fields)


def send_signal(pid: int, number: int) -> None:
    """A negative pid names a process group."""
    try:  # noqa: SIM105 (It runs after every command, and `suppress` takes longer than the call.)
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        pass


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"


def kill_descendants() -> None:
    """Return once this process, which adopts orphans, has no descendant left."""
    while True:
        for pid in with_descendants(children_of(os.getpid())):
            send_signal(pid, signal.SIGKILL)
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return
        time.sleep(0.001)


def fork_guardian() -> None:
    """Go on in a child process. The original stays behind, to kill all that the child leaves, however it ends."""
    adopt_orphans()
    child = os.fork()
    if not child:
        adopt_orphans()
        _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
        return
    os.closerange(0, 2)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _: send_signal(child, number))
    while (ended := os.wait())[0] != child:
        pass
    kill_descendants()
    os._exit(os.WEXITSTATUS(ended[1]) if os.WIFEXITED(ended[1]) else 1)


class Termination:
    """Ends a child of this process and all that it has started, and calls back once they have gone.

    Descendants that have lost their parent are children of this process by now. They are known by their process
    group, or by `marker`, an entry that they have inherited in their environment.
    """

    def __init__(self, loop: Loop, pid: int, marker: bytes, then: Callable[[], object], grace: float = GRACE) -> None:
        self._loop, self._pid, self._marker, self._then = loop, pid, marker, then
        self._deadline = time.monotonic() + grace
        self._victims = {pid: _born(pid)} if pid in loop.children else {}
        self._warned: set[int] = set()
        self._pause = 0.001
        self._step()

    def _step(self) -> None:
        known = [pid for pid, born in self._victims.items() if born and _born(pid) == born]
        orphans = [pid for pid in children_of(os.getpid()) if pid not in self._loop.children and self._owns(pid)]
        self._victims = {pid: born for pid in with_descendants({*known, *orphans}) if (born := _born(pid))}
        for pid in self._victims:
            if time.monotonic() > self._deadline:
                send_signal(pid, signal.SIGKILL)
            elif pid not in self._warned:
                self._warned.add(pid)
                send_signal(pid, signal.SIGTERM)
        if self._victims or self._pid in self._loop.children:
            self._pause = min(2 * self._pause, 0.1)
            self._loop.later(self._pause, self._step)
        else:
            self._then()

    def _owns(self, pid: int) -> bool:
        fields = _stat(pid)
        in_group = bool(fields) and int(fields[2]) == self._pid
        return in_group or self._marker in _read(f"/proc/{pid}/environ").split(b"\0")
