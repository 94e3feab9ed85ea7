"""The part of srun and salloc that runs in the caller's own process, once the server has granted the resources.

It starts a step's stepds, or salloc's command. Then it passes input and signals to the server, and reports each child
that ends.
"""

import os
import re
import select
import shutil
import signal
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from covey.executors.mpi.detect import Search, library_of
from covey.model.pilots import Allocation
from covey.model.task_spec import GangMember, Template
from covey.sites import batch_system
from covey.sites.variables import JOB, is_of_job, without_stand_ins
from covey.slurm_compat.shim.client import Line, original_environment, shell_status, write_all

if TYPE_CHECKING:
    from covey.slurm_compat.shim.messages import StepLaunch

_MPI_LAUNCHERS = re.compile(rb"\b(mpirun|mpiexec|orterun|orted|prted|hydra_\w+_proxy)\b")
_FORWARDED_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_STDIN, _STDOUT, _STDERR = 0, 1, 2
_INPUT_CHUNK = 1 << 16


class _Child(NamedTuple):
    """A process to start: a stepd, a launcher that starts stepds on other hosts, or salloc's command."""

    argv: list[str] | list[bytes]
    env: Mapping[str, str] | Mapping[bytes, bytes]
    own_process_group: bool = False

    def spawn(self, file_actions: Sequence[tuple[int, int, int]] = ()) -> int:
        """Start the process, and return its pid."""
        options: dict[str, Any] = {"file_actions": file_actions, "setsigdef": (signal.SIGXFSZ,)}
        if self.own_process_group:
            options["setpgroup"] = 0
        return os.posix_spawnp(self.argv[0], self.argv, self.env, **options)


def main(channel: Line, what: str, *details: Any) -> int:
    """Start a "step" or a "command", and return the exit status that the server gives."""
    signal_pipe = _catch_signals()
    pids = _start_step(channel.folder, *details) if what == "step" else [_Child(*details).spawn()]
    return _Relay(channel, signal_pipe, pids).run()


def _catch_signals() -> int:
    """Return a pipe from which the number of each signal that arrives can be read."""
    read_end, write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
    for number in (*_FORWARDED_SIGNALS, signal.SIGCHLD):
        signal.signal(number, lambda *_: None)
    return read_end


class _Relay:
    """Passes input, signals and the children's exit statuses to the server, and obeys the server's messages."""

    def __init__(self, channel: Line, signal_pipe: int, pids: list[int]) -> None:
        self._channel = channel
        self._signal_pipe = signal_pipe
        self._pids = pids
        self._watched = {channel.socket.fileno(), signal_pipe}  # and the input, while the server wants more of it

    def run(self) -> int:
        """Return the exit status, once the server has given it."""
        while True:
            readable, _, _ = select.select(self._watched, [], [])
            if _STDIN in readable:
                self._pass_input()
            if self._signal_pipe in readable:
                self._pass_signals()
            if self._channel.socket.fileno() in readable:
                kind, *details = self._channel.receive()
                if kind == "exit":
                    return int(details[0])
                self._obey(kind, details)

    def _pass_input(self) -> None:
        self._watched.remove(_STDIN)
        try:
            data = os.read(_STDIN, _INPUT_CHUNK)
        except OSError:
            data = b""
        self._channel.send("input", data)

    def _pass_signals(self) -> None:
        for number in os.read(self._signal_pipe, 4096):
            if number != signal.SIGCHLD:
                self._channel.send("signal", number)
            self._reap()

    def _reap(self) -> None:
        while self._pids:
            pid, wait_status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                return
            if pid in self._pids:
                self._pids.remove(pid)
                self._channel.send("ended", shell_status(os.waitstatus_to_exitcode(wait_status)), len(self._pids))

    def _obey(self, kind: str, details: list[Any]) -> None:
        if kind == "write":
            write_all(*details)
        elif kind == "more":
            self._watched.add(_STDIN)
        elif kind == "signal":
            for pid in self._pids:
                os.kill(pid, details[0])


def _start_step(folder: str, step: "StepLaunch") -> list[int]:
    """Start what runs the step's tasks, and return the pids."""
    fds = _open_streams(step)
    file_actions = [(os.POSIX_SPAWN_DUP2, fd, stream) for stream, fd in enumerate(fds) if fd != stream]
    os.chdir(step["cwd"])
    _leave_emulated_job()
    members, allocation = msgspec.msgpack.decode(step["nodes"], type=tuple[list[GangMember], Allocation | None])
    stepd = [f"{folder}/stepd", str(step["job_id"]), str(step["step_id"])]
    if mpi_program := _find_mpi_program(step):
        children = [_stepd_for_each_rank(stepd, members, allocation, mpi_program)]
    else:
        children = _stepd_for_each_host(stepd, members, allocation, step["terminal"])
    return [child.spawn(file_actions) for child in children]


def _open_streams(step: "StepLaunch") -> tuple[int, int, int]:
    """Open the files that all tasks share, and return the descriptors for the children's input, output and errors.

    The input reaches the tasks through the server, so the children get none, unless the task is to use the terminal.
    """
    input_path, output_path, error_path = step["streams"]
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    if not step["append"]:
        flags |= os.O_TRUNC
    if input_path:
        os.dup2(os.open(input_path, os.O_RDONLY), _STDIN)
    input_fd = _STDIN if step["terminal"] else os.open(os.devnull, os.O_RDONLY)
    output_fd = os.open(output_path, flags, 0o666) if output_path else _STDOUT
    if not error_path:
        return input_fd, output_fd, _STDERR
    if error_path == output_path:
        return input_fd, output_fd, output_fd
    return input_fd, output_fd, os.open(error_path, flags, 0o666)


def _leave_emulated_job() -> None:
    """Take covey's shims and the variables of covey's job out of this process's environment.

    The real Slurm, or an MPI launcher, must see neither.
    """
    env = {os.fsdecode(name): os.fsdecode(value) for name, value in original_environment().items()}
    env = {name: value for name, value in env.items() if name == JOB or not is_of_job(name)}
    os.environ.clear()
    os.environ.update(without_stand_ins(env))


def _find_mpi_program(step: "StepLaunch") -> list[bytes] | None:
    """Return the argv of the step's first program that uses MPI and is not itself started by an MPI launcher."""
    if step["mpi"] == "none" or step["terminal"]:
        return None
    # Unlike a shell, Slurm also looks for programs in the working directory.
    search = Search.of({**os.environb, b"PATH": os.environb.get(b"PATH", b"") + b":."})
    for argv in step["programs"]:
        if _MPI_LAUNCHERS.search(b" ".join(argv)):
            continue
        if library_of([os.fsdecode(argument) for argument in argv], search).family:
            path = shutil.which(os.fsdecode(argv[0]), path=search.path) or argv[0]
            return [os.fsencode(path), *argv[1:]]
    return None


def _stepd_for_each_rank(
    stepd: list[str], members: list[GangMember], allocation: Allocation | None, program: list[bytes]
) -> _Child:
    """Return the MPI launcher that suits `program`, set to start a stepd as each of its ranks."""
    from covey.executors.mpi.launch import launch_ranks

    argv = [os.fsencode(argument) for argument in (*stepd, "rank")]
    return _Child(*launch_ranks(argv, dict(os.environb), Template(), members, allocation, False, program))


def _stepd_for_each_host(
    stepd: list[str], members: list[GangMember], allocation: Allocation | None, terminal: bool
) -> list[_Child]:
    """Return this host's stepd, if the step has tasks here, and the launchers that start those of the other hosts."""
    env = dict(os.environ)
    this_host = batch_system.own_host(allocation, env) if allocation else os.uname().nodename
    hosts = dict.fromkeys(member.host for member in members)
    other_hosts = [host for host in hosts if host != this_host]
    children = []
    if this_host in hosts:
        # In a process group of its own, the stepd outlives a killed srun for long enough to end its tasks.
        children.append(_Child([*stepd, "host", this_host], env, own_process_group=not terminal))
    if not other_hosts:
        return children
    if not allocation:
        raise OSError(f"cannot reach {other_hosts[0]} from outside that job; use salloc --no-shell to hold the nodes")
    for argv, launcher_env in batch_system.launch(allocation, other_hosts, [*stepd, "host"]):
        # A stepd binds its tasks itself. Where Slurm cannot bind, this option would make it say so in the job's output.
        children.append(_Child([argument for argument in argv if argument != "--cpu-bind=none"], launcher_env))
    return children
