"""covey's slurmstepd: it runs a step's tasks on one host, or one task as a rank of an MPI launcher.

It passes on the tasks' input and output, delivers signals, and tells the server how each task has ended. One starts
for every step on every host, so this file loads as little as it can.
"""

import os
import select
import signal

from covey.slurm_compat.shim.client import ServerChannel, write_all
from covey.system.launch_spec import LaunchSpec, become

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from covey.slurm_compat.shim.messages import StepdSettings, TaskFile, TaskLaunch

_MAX_UNREAD_INPUT = 16 << 20  # Once one task has left this many bytes unread, the others get no more.
_MAX_LINE_BYTES = 1 << 16  # A longer line is passed on before its end has come.
_OUTPUT_CHUNK = 1 << 20
_STDIN, _STDOUT, _STDERR = 0, 1, 2
_CAUGHT_SIGNALS = (
    *(signal.SIGCHLD, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGPIPE, signal.SIGTERM),
)


class _TaskOutput:
    """Copies one task's output or errors to a descriptor, with the task's label before each line.

    If it is line-buffered, it passes on only whole lines, so that those of different tasks do not mix.
    """

    def __init__(self, destination: int, label: bytes, line_buffered: bool) -> None:
        self._destination = destination
        self._label = label
        self._line_buffered = line_buffered
        self._partial_line = b""
        self._at_line_start = True

    def pass_on(self, data: bytes, is_last: bool) -> None:
        data = self._partial_line + data
        self._partial_line = b""
        if self._line_buffered and not is_last:
            end_of_lines = data.rfind(b"\n") + 1
            if len(data) - end_of_lines < _MAX_LINE_BYTES:
                self._partial_line = data[end_of_lines:]
                data = data[:end_of_lines]
        if data and self._label:
            data = self._labelled(data, is_last)
        write_all(self._destination, data)

    def _labelled(self, data: bytes, is_last: bool) -> bytes:
        # A line break at the very end gets no label yet, since no further line may come.
        data = data[:-1].replace(b"\n", b"\n" + self._label) + data[-1:]
        if self._at_line_start:
            data = self._label + data
        if is_last and not data.endswith(b"\n"):
            data += b"\n"
        self._at_line_start = data.endswith(b"\n")
        return data


class _Stepd:
    """The running tasks of one stepd, with the pipes to and from them."""

    def __init__(self, channel: ServerChannel, settings: "StepdSettings") -> None:
        self._channel = channel
        self._settings = settings
        self._ranks: dict[int, int] = {}  # of the running tasks, by pid
        self._has_children = False
        self._process_group = 0  # of the tasks, once the first has started, if they have their own
        self._outputs: dict[int, _TaskOutput] = {}  # by the pipe that is read
        self._unread_input: dict[int, bytearray] = {}  # by the pipe that is written
        self._next_chunk = 0  # of the input
        self._input_requested = False
        self._input_ended = False
        self._got_sigterm = False

        self._signal_pipe, write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
        for number in _CAUGHT_SIGNALS:
            signal.signal(number, lambda *_: None)
        signal.signal(signal.SIGTERM, self._on_sigterm)

        self._poll = select.poll()
        self._poll.register(channel.socket, select.POLLIN)
        self._poll.register(self._signal_pipe, select.POLLIN)

    def _on_sigterm(self, *_: object) -> None:
        self._got_sigterm = True

    # Starting tasks.

    def start(self, task: "TaskLaunch") -> None:
        """Start one task. If one of its files cannot be opened, report it as failed instead."""
        try:
            fds = self._open_streams(task)
        except OSError as error:
            _complain(b"cannot open", os.fsencode(error.filename or ""), error)
            self._channel.send("ended", task["rank"], 1, 0, 0, lasting=True)
            return
        # A signal that is meant for the task must not reach the handlers that it inherits from this process.
        signal.pthread_sigmask(signal.SIG_BLOCK, _CAUGHT_SIGNALS)
        pid = os.fork()
        if not pid:
            self._exec(task, fds)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _CAUGHT_SIGNALS)
        if self._settings["own_process_group"]:
            self._add_to_process_group(pid)
        self._ranks[pid] = task["rank"]
        self._has_children = True
        for fd in set(fds) - {_STDIN, _STDOUT, _STDERR}:
            os.close(fd)

    def _open_streams(self, task: "TaskLaunch") -> tuple[int, int, int]:
        """Return the descriptors that are to be the task's input, output and errors."""
        if self._settings["terminal"]:
            return _STDIN, _STDOUT, _STDERR
        input_file, output_file, error_file = task["files"]
        return (
            self._open_input(input_file),
            self._open_output(output_file, _STDOUT, task["rank"]),
            self._open_output(error_file, _STDERR, task["rank"]),
        )

    def _open_input(self, file: "TaskFile | None") -> int:
        if file:
            return os.open(file["path"], os.O_RDONLY)
        read_end, write_end = os.pipe()
        os.set_blocking(write_end, False)
        self._unread_input[write_end] = bytearray()
        return read_end

    def _open_output(self, file: "TaskFile | None", own_stream: int, rank: int) -> int:
        """Return a pipe whose contents go to `file`, or without one to this process's own stream."""
        destination = own_stream
        if file:
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
            if file["truncate"]:
                flags |= os.O_TRUNC
            destination = os.open(file["path"], flags, 0o666)
        width = self._settings["label_width"]
        label = b"%*d: " % (width, rank) if width else b""
        read_end, write_end = os.pipe()
        os.set_blocking(read_end, False)
        self._outputs[read_end] = _TaskOutput(destination, label, self._settings["line_buffered"])
        self._poll.register(read_end, select.POLLIN)
        return write_end

    def _add_to_process_group(self, pid: int) -> None:
        self._process_group = self._process_group or pid
        try:  # noqa: SIM105 (contextlib would be one more module to load)
            os.setpgid(pid, self._process_group)
        except OSError:  # The task has done so itself, and has gone on to its program.
            pass

    def _exec(self, task: "TaskLaunch", fds: tuple[int, int, int]) -> None:
        """Turn the forked child into the task. This never returns."""
        try:
            if self._settings["own_process_group"]:
                os.setpgid(0, self._process_group)
            for number in _CAUGHT_SIGNALS:
                signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _CAUGHT_SIGNALS)
            env = self._settings["env"] | task["env"] | {b"SLURM_TASK_PID": b"%d" % os.getpid()}
            become(LaunchSpec(task["argv"], env, cpus=task["cpus"], streams=fds, like_shell=False))
        except OSError as error:
            _complain(b"execve():", task["argv"][0], error)
            os._exit(error.errno or 1)
        finally:
            os._exit(1)

    # Serving the running tasks.

    def serve(self) -> None:
        """Pass on input, output and signals until every task has ended."""
        while self._ranks or (self._has_children and self._settings["waits_for_children"]):
            self._request_input()
            for fd, _ in self._poll.poll():
                if fd in self._outputs:
                    self._pass_output(fd)
                elif fd in self._unread_input:
                    self._pass_input(fd)
                elif fd == self._signal_pipe:
                    os.read(fd, 4096)
                    self._reap()
                elif fd == self._channel.socket.fileno():
                    self._obey(*self._channel.receive())

    def _request_input(self) -> None:
        """Ask for the next chunk. That goes on after the last, since the server sends only once all stepds ask."""
        if not self._input_requested and all(len(each) < _MAX_UNREAD_INPUT for each in self._unread_input.values()):
            self._input_requested = True
            self._channel.send("more", self._next_chunk)

    def _obey(self, kind: str, *details: "Any") -> None:
        if kind == "exit":  # The step is over, although its tasks are not.
            raise SystemExit(details[0])
        if kind in ("input", "rejoined"):
            self._input_requested = False
        if kind == "input" and details[0] == self._next_chunk:
            self._next_chunk += 1
            self._input_ended = not details[1]
            for fd, unread in self._unread_input.items():
                unread += details[1]
                self._poll.register(fd, select.POLLOUT)
        # Whoever has sent SIGTERM to this process has sent it to the tasks too.
        elif kind == "signal" and not (details[0] == signal.SIGTERM and self._got_sigterm):
            self._signal_tasks(details[0])

    def _pass_input(self, fd: int) -> None:
        unread = self._unread_input[fd]
        try:
            del unread[: os.write(fd, unread)]
        except BlockingIOError:
            return
        except BrokenPipeError:
            self._close_input(fd)
            return
        if unread:
            return
        if self._input_ended:
            self._close_input(fd)
        else:
            self._poll.unregister(fd)

    def _close_input(self, fd: int) -> None:
        del self._unread_input[fd]
        self._poll.unregister(fd)
        os.close(fd)

    def _pass_output(self, fd: int, is_last: bool = False) -> None:
        try:
            data = os.read(fd, _OUTPUT_CHUNK)
            is_last = is_last or not data
        except BlockingIOError:
            data = b""
        try:
            self._outputs[fd].pass_on(data, is_last)
        except OSError:  # The task then finds its output closed, as it would without a stepd in between.
            is_last = True
        if is_last:
            del self._outputs[fd]
            self._poll.unregister(fd)
            os.close(fd)

    def _reap(self) -> None:
        while self._has_children:
            try:
                pid, wait_status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                self._has_children = False
                return
            if not pid:
                return
            if wait_status:  # What a failed task has printed last must come before srun's message on the failure.
                for fd in list(self._outputs):
                    self._pass_output(fd)
            if pid in self._ranks:
                outcome = os.waitstatus_to_exitcode(wait_status), usage.ru_utime + usage.ru_stime, usage.ru_maxrss << 10
                self._channel.send("ended", self._ranks.pop(pid), *outcome, lasting=True)

    def _signal_tasks(self, number: int) -> None:
        """Send a signal to every task and all its descendants. SIGKILL also goes to orphans in the process group."""
        targets = _with_descendants([os.getpid()])[1:]
        if self._process_group and number == signal.SIGKILL:
            targets.append(-self._process_group)
        for target in targets:
            try:  # noqa: SIM105
                os.kill(target, number)
            except OSError:
                pass

    def close(self) -> None:
        """Kill whatever still runs, and pass on the last of the output."""
        self._signal_tasks(signal.SIGKILL)
        for fd in list(self._outputs):
            self._pass_output(fd, is_last=True)


def _complain(action: bytes, path: bytes, error: OSError) -> None:
    write_all(_STDERR, b"srun: error: %b %b: %b\n" % (action, path, str(error.strerror).encode()))


def _with_descendants(pids: list[int]) -> list[int]:
    found = list(pids)
    for pid in found:  # The list grows as children are found, so the loop visits them too.
        try:
            for thread in os.listdir(f"/proc/{pid}/task"):
                with open(f"/proc/{pid}/task/{thread}/children") as file:
                    found += map(int, file.read().split())
        except OSError:  # The process has ended.
            pass
    return found


def _inherited_descriptors() -> list[int]:
    """Return the descriptors, beyond the standard streams, that this process has got from its parent."""
    inherited = []
    for fd in map(int, os.listdir("/proc/self/fd")):
        try:
            if fd > _STDERR and os.get_inheritable(fd):
                inherited.append(fd)
        except OSError:  # This one was open only for the listing.
            pass
    return inherited


def main(channel: ServerChannel, settings: "StepdSettings", tasks: "list[TaskLaunch]") -> int:
    """Run the tasks, and return 0.

    The server reports how the tasks have ended, so whatever has started this process must see a success.
    """
    inherited = _inherited_descriptors()
    os.umask(settings["umask"])
    os.chdir(settings["cwd"])
    if settings["waits_for_children"]:
        from covey.system.processes import adopt_orphans

        adopt_orphans()
    stepd = _Stepd(channel, settings)
    try:
        for task in tasks:
            stepd.start(task)
        # An MPI launcher learns of a rank's death when its socket closes, so only the task may keep that open.
        for fd in inherited:
            os.close(fd)
        stepd.serve()
    finally:
        stepd.close()
    channel.send("done", lasting=True)
    while channel.receive()[0] != "exit":
        pass
    return 0
