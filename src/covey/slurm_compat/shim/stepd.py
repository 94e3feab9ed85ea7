"""Runs a step's tasks on one host, or one rank of an MPI world. Like a stand-in, it loads little."""

import os
import select
import signal

from covey.slurm_compat.shim.client import Line, write

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_BACKLOG = 16 << 20  # bytes of input that a task may leave unread before the others get no more
_LINE = 1 << 16
_CAUGHT = [signal.Signals[f"SIG{name}"] for name in ("CHLD", "INT", "QUIT", "HUP", "USR1", "USR2", "PIPE", "TERM")]


class _Stream:
    """One task's output or errors. Whole lines are passed on, so that those of different tasks do not mix."""

    def __init__(self, sink: int, label: bytes, buffered: bool) -> None:
        self._sink, self._label, self._buffered = sink, label, buffered
        self._held, self._fresh = b"", True

    def pass_on(self, data: bytes, last: bool = False) -> None:
        data, self._held = self._held + data, b""
        if self._buffered and not last and len(data) - (cut := data.rfind(b"\n") + 1) < _LINE:
            data, self._held = data[:cut], data[cut:]
        if data and self._label:
            data = self._label * self._fresh + data[:-1].replace(b"\n", b"\n" + self._label) + data[-1:]
            data += b"\n" * (last and not data.endswith(b"\n"))
            self._fresh = data.endswith(b"\n")
        write(self._sink, data)


class _Crew:
    def __init__(self, line: Line, settings: "dict[str, Any]") -> None:
        self._line, self._settings = line, settings
        self._poll = select.poll()
        self._poll.register(line.socket, select.POLLIN)
        self._running: dict[int, int] = {}  # ranks, by pid
        self._outputs: dict[int, _Stream] = {}
        self._inputs: dict[int, bytearray] = {}
        self._input_ended = self._asked = self._terminated = False
        self._group = 0
        self._woken, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._poll.register(self._woken, select.POLLIN)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        for number in _CAUGHT:
            signal.signal(number, lambda *_: None)
        signal.signal(signal.SIGTERM, self._on_terminated)

    def _on_terminated(self, *_: object) -> None:
        """Whoever has sent it to this process has sent it to the tasks too."""
        self._terminated = True

    def start(
        self, rank: int, words: list[bytes], env: dict[bytes, bytes], cpus: list[int], files: "list[Any]"
    ) -> None:
        """Each of `files` is None for this process's own stream, or a path and whether to truncate it."""
        settings, fds = self._settings, [0, 1, 2]
        for number, file in enumerate(() if settings["terminal"] else files):
            flags = (
                os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_TRUNC * bool(file and file[1]) if number else os.O_RDONLY
            )
            try:
                target = os.open(file[0], flags, 0o666) if file else number
            except OSError as error:
                write(2, b"srun: error: cannot open %b: %b\n" % (file[0], str(error.strerror).encode()))
                self._line.send("ended", rank, 1)
                return
            if number:
                source, fds[number] = os.pipe()
                label = b"%*d: " % (settings["label"], rank) if settings["label"] else b""
                self._outputs[source] = _Stream(target, label, settings["buffered"])
                self._poll.register(source, select.POLLIN)
                os.set_blocking(source, False)
            elif file:
                fds[0] = target
            else:
                fds[0], sink = os.pipe()
                self._inputs[sink] = bytearray()
                os.set_blocking(sink, False)
        signal.pthread_sigmask(signal.SIG_BLOCK, _CAUGHT)  # A signal for the task must not meet the crew's handlers.
        if not (pid := os.fork()):
            self._become(words, settings["env"] | env, cpus, fds)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _CAUGHT)
        if settings["grouped"]:
            self._group = self._group or pid
            try:  # noqa: SIM105
                os.setpgid(pid, self._group)
            except OSError:  # It has done so itself, and gone on to its program.
                pass
        self._running[pid] = rank
        for fd in set(fds) - {0, 1, 2}:
            os.close(fd)

    def _become(self, words: list[bytes], env: dict[bytes, bytes], cpus: list[int], fds: list[int]) -> None:
        try:
            for number, fd in enumerate(fds):
                os.dup2(fd, number)
            if self._settings["grouped"]:
                os.setpgid(0, self._group)
            if cpus:
                os.sched_setaffinity(0, cpus)
            for number in (*_CAUGHT, signal.SIGXFSZ):
                signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _CAUGHT)
            env[b"SLURM_TASK_PID"] = b"%d" % os.getpid()
            # Unlike a shell, Slurm also looks in the working directory.
            paths = (os.path.join(folder, words[0]) for folder in (*env.get(b"PATH", b"").split(b":"), b"."))
            found = (
                path for path in paths if b"/" not in words[0] and os.access(path, os.X_OK) and os.path.isfile(path)
            )
            os.execve(next(found, words[0]), words, env)
        except OSError as error:
            write(2, b"srun: error: execve(): %b: %b\n" % (words[0], str(error.strerror).encode()))
            os._exit(error.errno or 1)
        finally:
            os._exit(1)

    def signal(self, number: int) -> None:
        pids = list(self._running)
        for pid in pids:
            try:
                for thread in os.listdir(f"/proc/{pid}/task"):
                    with open(f"/proc/{pid}/task/{thread}/children") as file:
                        pids += map(int, file.read().split())
            except OSError:
                pass
        for pid in pids + [-self._group] * (bool(self._group) and number == signal.SIGKILL):
            try:  # noqa: SIM105
                os.kill(pid, number)
            except OSError:
                pass

    def serve(self) -> None:
        while self._running:
            if not self._asked and all(len(backlog) < _BACKLOG for backlog in self._inputs.values()):
                self._asked = True
                self._line.send("more")
            for fd, _ in self._poll.poll():
                if fd in self._outputs:
                    self._read(fd)
                elif fd in self._inputs:
                    self._feed(fd)
                elif fd == self._woken:
                    os.read(fd, 4096)
                    self._reap()
                elif fd == self._line.socket.fileno():
                    self._obey(*self._line.receive())

    def _obey(self, order: str, detail: "Any") -> None:
        if order == "input":
            self._asked = self._input_ended = not detail
            for fd, backlog in self._inputs.items():
                backlog += detail
                self._poll.register(fd, select.POLLOUT)
        elif detail != signal.SIGTERM or not self._terminated:
            self.signal(detail)

    def _feed(self, fd: int) -> None:
        backlog, over = self._inputs[fd], self._input_ended
        try:
            del backlog[: os.write(fd, backlog)]
        except BlockingIOError:
            return
        except BrokenPipeError:
            backlog, over = bytearray(), True
        if not backlog:
            self._poll.unregister(fd)
            if over:
                del self._inputs[fd]
                os.close(fd)

    def _read(self, fd: int, last: bool = False) -> None:
        try:
            data = os.read(fd, 1 << 20)
        except BlockingIOError:
            data = b""
        else:
            last = last or not data
        try:
            self._outputs[fd].pass_on(data, last)
        except OSError:  # The task finds its output closed, as it would without a crew.
            last = True
        if last:
            del self._outputs[fd]
            self._poll.unregister(fd)
            os.close(fd)

    def _reap(self) -> None:
        while self._running and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            for fd in list(self._outputs) if ended[1] else ():  # Its last words come before srun's.
                self._read(fd)
            if (rank := self._running.pop(ended[0], None)) is not None:
                self._line.send("ended", rank, os.waitstatus_to_exitcode(ended[1]))

    def close(self) -> None:
        self.signal(signal.SIGKILL)
        for fd in list(self._outputs):
            self._read(fd, last=True)


def main(line: Line, settings: "dict[str, Any]", tasks: "list[Any]") -> int:
    """How the tasks have ended is for the desk to tell, so whatever has started this process sees a success."""
    inherited = [fd for fd in map(int, os.listdir("/proc/self/fd")) if fd > 2 and _is_inheritable(fd)]
    os.umask(settings["umask"])
    os.chdir(settings["cwd"])
    crew = _Crew(line, settings)
    try:
        for task in tasks:
            crew.start(*task)
        for fd in inherited:  # An MPI launcher learns of a rank's death when its socket closes.
            os.close(fd)
        crew.serve()
    finally:
        crew.close()
    line.send("done")
    while line.receive()[0] != "exit":
        pass
    return 0


def _is_inheritable(fd: int) -> bool:
    try:
        return os.get_inheritable(fd)
    except OSError:  # It was the listing's own.
        return False
