"""The part of srun and salloc that happens in the caller's own process: starting crews, or a command."""

import os
import re
import select
import shutil
import signal
from typing import Any

import msgspec

from covey.executors.mpi.detect import Search, library_of
from covey.model.pilots import Allocation
from covey.model.task_spec import GangMember, Template
from covey.sites import batch_system as systems
from covey.sites.variables import JOB, is_of_job, without_stand_ins
from covey.slurm_compat.shim.client import Line, own_environment, write

_LAUNCHERS = re.compile(rb"\b(mpirun|mpiexec|orterun|orted|prted|hydra_\w+_proxy)\b")
_FORWARDED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_Launch = tuple[list[Any], Any, bool]  # words, environment, and whether it is a crew on this host


def main(line: Line, what: str, *details: Any) -> int:
    woken, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    for caught in (*_FORWARDED, signal.SIGCHLD):
        signal.signal(caught, lambda *_: None)
    pids = _start_step(line, *details) if what == "step" else [_spawn(details[0], details[1], [], False)]
    sources = [line.socket.fileno(), woken]
    while True:
        ready = select.select(sources, [], [])[0]
        if 0 in ready:
            sources.remove(0)
            line.send("input", _read_input())
        for number in os.read(woken, 4096) if woken in ready else ():
            if number != signal.SIGCHLD:
                line.send("signal", number)
            while pids and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] in pids:
                    pids.remove(ended[0])
                    code = os.waitstatus_to_exitcode(ended[1])
                    line.send("ended", code if code >= 0 else 128 - code, len(pids))
        if sources[0] in ready:
            order, *more = line.receive()
            if order == "exit":
                return int(more[0])
            if order == "write":
                write(*more)
            elif order == "more" and 0 not in sources:
                sources.append(0)
            elif order == "signal":
                for pid in pids:
                    os.kill(pid, more[0])


def _read_input() -> bytes:
    try:
        return os.read(0, 1 << 16)
    except OSError:
        return b""


def _spawn(words: list[Any], env: Any, actions: list[Any], detached: bool) -> int:
    group: dict[str, Any] = {"setpgroup": 0} if detached else {}
    return os.posix_spawnp(words[0], words, env, file_actions=actions, setsigdef=(signal.SIGXFSZ,), **group)


def _start_step(line: Line, plan: dict[str, Any]) -> list[int]:
    source, output, errors = plan["streams"]
    writing = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if plan["append"] else os.O_TRUNC)
    if source:
        os.dup2(os.open(source, os.O_RDONLY), 0)
    fds = [
        0 if plan["terminal"] else os.open(os.devnull, os.O_RDONLY),
        os.open(output, writing, 0o666) if output else 1,
    ]
    fds.append(2 if not errors else fds[1] if errors == output else os.open(errors, writing, 0o666))
    actions = [(os.POSIX_SPAWN_DUP2, fd, number) for number, fd in enumerate(fds) if fd != number]
    os.chdir(plan["cwd"])
    # A crew here outlives a killed srun by the moment that it needs to end its tasks.
    return [_spawn(words, env, actions, here and not plan["terminal"]) for words, env, here in _launches(line, plan)]


def _launches(line: Line, plan: dict[str, Any]) -> list[_Launch]:
    """The real Slurm, or an mpiexec, must see neither covey's stand-ins nor the variables of covey's job."""
    team, allocation = msgspec.msgpack.decode(plan["places"], type=tuple[list[GangMember], Allocation | None])
    env = {os.fsdecode(name): os.fsdecode(value) for name, value in own_environment().items()}
    env = without_stand_ins({name: value for name, value in env.items() if name == JOB or not is_of_job(name)})
    os.environ.clear()
    os.environ.update(env)
    crew = [f"{line.folder}/crew", *plan["step"]]
    programs = [] if plan["mpi"] == "none" or plan["terminal"] else plan["programs"]
    programs = [words for words in programs if not _LAUNCHERS.search(b" ".join(words))]
    search = Search.of({**os.environb, b"PATH": os.environb.get(b"PATH", b"") + b":."})
    if program := next((words for words in programs if library_of(list(map(os.fsdecode, words)), search).family), None):
        from covey.executors.mpi.launch import launch_ranks

        words = list(map(os.fsencode, [*crew, "rank"]))
        program = [os.fsencode(shutil.which(os.fsdecode(program[0]), path=search.path) or program[0]), *program[1:]]
        return [(*launch_ranks(words, dict(os.environb), Template(), team, allocation, False, program), False)]
    here = systems.own_host(allocation, env) if allocation else os.uname().nodename
    hosts = list(dict.fromkeys(member.host for member in team))
    launches: list[_Launch] = [([*crew, "host", here], env, True)] if here in hosts else []
    if others := [host for host in hosts if host != here]:
        if not allocation:
            raise OSError(f"cannot reach {others[0]} from outside that job; use salloc --no-shell to hold the nodes")
        for command, own in systems.launch(allocation, others, [*crew, "host"]):
            # A crew binds its tasks itself. Where Slurm cannot bind, it would say so in the job's output.
            launches.append(([word for word in command if word != "--cpu-bind=none"], own, False))
    return launches
