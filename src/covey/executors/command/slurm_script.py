"""Starts a Slurm job's script as Slurm would: with its variables, and its streams in files."""

import os
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from covey.core.events import StartBatch
from covey.executors.environment import Env, NodeEnvironment
from covey.executors.function.protocol import TAIL
from covey.model.slurm_job import PRESENT, JobPart, RunningJob, SlurmJob, deal, decode_job
from covey.model.task_spec import Block, GangMember
from covey.sites.hosts import compress
from covey.sites.slurm import show_counts
from covey.system import processes

_FIELD = re.compile(rb"%(\d*)(.)")


class JobNode(NamedTuple):
    """One node of one part of a job."""

    name: str
    member: GangMember  # with this part's cores and GPUs only
    tasks: int


def seats_of(job: SlurmJob, team: Sequence[GangMember]) -> list[list[JobNode]]:
    taken = [(0, 0)] * len(team)
    seats = []
    for part in job.parts:
        members = [] if part.shares else list(team)
        for share in part.shares:
            whole, (cores, gpus) = team[share.member], taken[share.member]
            taken[share.member] = cores + share.cores, gpus + share.gpus
            own = whole.cpus[cores : cores + share.cores], whole.gpus[gpus : gpus + share.gpus]
            members.append(replace(whole, cores=share.cores, cpus=own[0], gpus=own[1]))
        rooms = [part.tasks_per_node or max(1, member.cores // part.cpus_per_task) for member in members]
        counts = deal(part.tasks, rooms) if part.tasks and not part.tasks_per_node else rooms
        seats.append([JobNode(m.node if job.pretended else m.host, m, n) for m, n in zip(members, counts, strict=True)])
    return seats


def _of_part(part: JobPart, seats: list[JobNode]) -> Env:
    found = {
        b"SLURM_JOB_NODELIST": compress(seat.name for seat in seats),
        b"SLURM_JOB_NUM_NODES": str(len(seats)),
        b"SLURM_JOB_CPUS_PER_NODE": show_counts(seat.member.cores for seat in seats),
        b"SLURM_TASKS_PER_NODE": show_counts(seat.tasks for seat in seats),
    }
    if part.tasks:
        found[b"SLURM_NTASKS"] = found[b"SLURM_NPROCS"] = str(part.tasks)
    return dict(part.variables) | {name: value.encode() for name, value in found.items()}


def job_variables(job: SlurmJob, seats: list[list[JobNode]]) -> Env:
    """Those that salloc sets too, but for the ids."""
    parts = [{b"SLURM_JOB_NAME": job.name} | _of_part(part, own) for part, own in zip(job.parts, seats, strict=True)]
    env = dict(job.variables) | parts[0]
    env[b"SLURM_NODELIST"], env[b"SLURM_NNODES"] = env[b"SLURM_JOB_NODELIST"], env[b"SLURM_JOB_NUM_NODES"]
    if len(parts) > 1:
        for name in (b"SLURM_CPUS_PER_TASK", b"SLURM_MEM_PER_NODE", b"SLURM_MEM_PER_CPU"):
            env.pop(name, None)
        for word in (b"HET", b"PACK"):
            env[b"SLURM_%b_SIZE" % word] = b"%d" % len(parts)
            env |= {b"%b_%b_GROUP_%d" % (k, word, n): v for n, part in enumerate(parts) for k, v in part.items()}
    return env


def id_variables(job: SlurmJob, id: int) -> Env:
    names = [b"SLURM_JOB_ID", b"SLURM_JOBID"]
    if len(job.parts) > 1:
        names += [b"SLURM_JOB_ID_%b_GROUP_%d" % (word, n) for word in (b"HET", b"PACK") for n in range(len(job.parts))]
    return dict.fromkeys(names, b"%d" % id)


def name_fields(env: Mapping[bytes, bytes], array: tuple[int, int] | None) -> dict[bytes, bytes]:
    """What the letters in a batch script's file names stand for. `array` is its id and the element's index."""
    id = env[b"SLURM_JOB_ID"]
    first, index = (b"%d" % number for number in array or (int(id), 4294967294))
    fields = {b"j": id, b"J": id, b"A": first, b"a": index, b"s": b"batch", b"t": b"0", b"n": b"0", b"%": b"%"}
    node = env.get(b"SLURMD_NODENAME", b"").partition(b".")[0]
    return fields | {b"N": node, b"x": env.get(b"SLURM_JOB_NAME", b""), b"u": env.get(b"SLURM_JOB_USER", b"")}


def file_name(pattern: bytes, fields: Mapping[bytes, bytes]) -> bytes:
    def fill(match: re.Match[bytes]) -> bytes:
        value = fields.get(match[2], match[0])
        return value.zfill(min(10, int(match[1][:9] or 0))) if match[2] in b"jJAastn" and value.isdigit() else value

    return pattern.replace(b"\\", b"") if b"\\" in pattern else _FIELD.sub(fill, pattern)


class SlurmScriptLauncher:
    """For the tasks of one template in one slot."""

    grace = 8.0  # seconds between SIGTERM and SIGKILL, in which scripts save their work

    def __init__(self, data: bytes, order: StartBatch, place: NodeEnvironment, env: Env) -> None:
        self.data = data
        job = self._job = decode_job(data)
        team = place.team_of(order)
        self._member = None if order.blocks[0].team else team[0]
        self._allocation = allocation = place.allocation
        if allocation:
            hosts = {member.host for member in team}
            self._allocation = replace(allocation, hosts=tuple(host for host in allocation.hosts if host.name in hosts))
        # The job sees neither the real allocation nor covey's own choice of threads.
        foreign = [name for name, _ in place.changes if name.startswith(b"SLURM") and name != b"SLURM_CONF"]
        env = env.copy()
        for name in (*foreign, b"OMP_NUM_THREADS", b"COVEY_TEAM"):
            env.pop(name, None)
            if name in order.context.env:
                env[name] = order.context.env[name]
        if b"SLURM_CPUS_PER_TASK" in env:  # Of all that a job inherits from its submitter's, Slurm mends only this.
            env[b"SLURM_CPUS_PER_TASK"] = b"%d" % job.parts[0].cpus_per_task
        seats = seats_of(job, team)
        self._env = env | job_variables(job, seats) | _of_script(job, seats[0][0])
        self._env.setdefault(b"TMPDIR", b"/tmp")
        self._errors = b""

    def start(self, words: list[bytes], block: Block, id: int, values: list[bytes]) -> int:
        job = self._job
        env = self._env | id_variables(job, id)
        env[b"COVEY_TASK_ID"], env[b"COVEY_ATTEMPT"] = b"%d" % id, b"%d" % block.attempt
        env[PRESENT.encode()] = msgspec.json.encode(RunningJob(id, block.attempt, self._member, self._allocation))
        if block.attempt > 1:
            env[b"SLURM_RESTART_COUNT"] = b"%d" % (block.attempt - 1)
        array = (id - job.position(values), int(values[0])) if job.array else None
        if array:
            env[b"SLURM_ARRAY_JOB_ID"], env[b"SLURM_ARRAY_TASK_ID"] = b"%d" % array[0], values[0]
        fields = name_fields(env, array)
        source, output, errors = (file_name(pattern, fields) for pattern in job.streams)
        writing = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if job.append else os.O_TRUNC)
        self._errors = b""
        with ExitStack() as stack:
            stack.callback(os.umask, os.umask(job.umask))
            # Submitters make a folder such as logs/%j once they have the id, and count on a queue to give them time.
            for pattern, path in zip(job.streams[1:], (output, errors), strict=True):
                if b"%" in os.path.dirname(pattern):
                    os.makedirs(os.path.dirname(path), exist_ok=True)
            fds = [self._open(stack, source, os.O_RDONLY), self._open(stack, output, writing)]
            fds.append(fds[1] if errors in (b"", output) else self._open(stack, errors, writing))
            self._errors, self._id, self._began = errors or output, id, time.monotonic()
            try:
                return processes.spawn(words[0], words, env, processes.descriptors(*fds))
            except OSError as error:
                cause = f"bad interpreter: {error.strerror}"
                os.write(fds[2], f"slurmstepd: error: execve(): {cause}\n".encode())
                raise OSError(error.errno, cause, job.name) from None

    def _open(self, stack: ExitStack, path: bytes, flags: int) -> int:
        try:
            fd = os.open(path, flags | os.O_NONBLOCK, 0o666)  # A named pipe must not hold up the other slots.
        except OSError as error:
            raise OSError(error.errno, f"cannot open {os.fsdecode(path)!r}: {error.strerror}", self._job.name) from None
        stack.callback(os.close, fd)
        os.set_blocking(fd, True)
        return fd

    def note_cancellation(self, cwd: bytes, limit: float | None) -> None:
        """People search their jobs' files for Slurm's words. The launcher's clock has started a little earlier."""
        cause = b" DUE TO TIME LIMIT" if limit and time.monotonic() - self._began > limit - 5 else b""
        facts = self._id, self._env[b"SLURMD_NODENAME"], time.strftime("%Y-%m-%dT%H:%M:%S").encode(), cause
        with suppress(OSError), ExitStack() as stack:
            fd = self._open(stack, os.path.join(cwd, self._errors), os.O_WRONLY | os.O_APPEND)
            os.set_blocking(fd, False)
            os.write(fd, b"slurmstepd: error: *** JOB %d ON %b CANCELLED AT %b%b ***\n" % facts)

    def last_words(self, cwd: bytes) -> bytes:
        """The end of the error file of the task that was started last."""
        path = os.path.join(cwd, self._errors)
        with suppress(OSError):
            if os.path.isfile(path):
                with open(path, "rb") as file:
                    file.seek(max(0, os.path.getsize(path) - TAIL))
                    return file.read(TAIL)
        return b""


def _of_script(job: SlurmJob, seat: JobNode) -> Env:
    env = dict.fromkeys((b"SLURM_PROCID", b"SLURM_LOCALID", b"SLURM_NODEID", b"SLURM_GTIDS"), b"0")
    env |= dict.fromkeys((b"SLURMD_NODENAME", b"HOSTNAME", b"SLURM_TOPOLOGY_ADDR"), seat.name.encode())
    env |= {b"SLURM_TOPOLOGY_ADDR_PATTERN": b"node", b"SLURM_PRIO_PROCESS": b"0"}
    env |= {b"ENVIRONMENT": b"BATCH", b"SLURM_CPUS_ON_NODE": b"%d" % seat.member.cores}
    if gpus := seat.member.gpus:
        env |= {b"SLURM_GPUS_ON_NODE": b"%d" % len(gpus), b"SLURM_JOB_GPUS": ",".join(gpus).encode()}
    if array := job.array:
        numbers = {b"MIN": array.least, b"MAX": array.most, b"STEP": array.step, b"COUNT": array.count}
        env |= {b"SLURM_ARRAY_TASK_" + name: b"%d" % number for name, number in numbers.items()}
    return env
