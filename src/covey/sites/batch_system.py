"""One face for all batch systems. Every run imports this, so a system's own module is loaded only when it is needed.

A RunError means that the batch system did not answer, and so a submission may or may not have gone through.
"""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from covey.model import limits
from covey.model.errors import InputError, RunError
from covey.model.pilots import Allocation, BatchJobStatus
from covey.model.units import parse_count
from covey.sites.pilot_spec import PilotSpec, check, read_spec
from covey.sites.variables import ENDS, HOST, JOB, STAND_INS, task_changes

if TYPE_CHECKING:
    from covey.sites.mpi_support import MpiSupport

__all__ = ["cancel", "fans_out", "find", "find_allocation", "launch", "own_host", "poll", "submit", "task_changes"]


def _system(kind: str) -> Any:
    if kind in ("slurm", "pbs", "ssh", "detached"):
        return import_module(f"covey.sites.{kind}")
    from covey.sites.plugins import Plugin

    return Plugin(kind)


def _keeper(spec: PilotSpec) -> str:
    """Who knows what has become of such a pilot's job."""
    return "detached" if spec.kind == "ssh" or (spec.kind == "slurm" and "job" in spec.options) else spec.kind


def submit(
    spec: str, name: str, words: Sequence[str], log: str, *, after: str | None = None, stdin: bytes = b""
) -> str:
    """Queue a job that runs the set-up lines and then `words`, on its first host. A refusal is an InputError.

    Only SSH passes on `stdin`. It keeps it open for as long as the job lasts.
    """
    check(spec)
    kind, options = read_spec(spec)
    more = {"stdin": stdin} if kind == "ssh" else {}
    return str(_system(kind).submit(options, name, words, os.path.abspath(log), after, **more))


def find(spec: str, name: str) -> str | None:
    """The live job of that name."""
    pilot = read_spec(spec)
    id: str | None = _system(_keeper(pilot)).find(pilot.options, name)
    return id


def poll(jobs: Mapping[str, str]) -> dict[str, BatchJobStatus]:
    """From ids and specs, with one query to each batch system. A job of which nothing could be learnt is left out."""
    keepers = {spec: _keeper(read_spec(spec)) for spec in set(jobs.values())}
    found: dict[str, BatchJobStatus] = {}
    for keeper in set(keepers.values()):
        with suppress(RunError):
            found |= _system(keeper).poll([id for id, spec in jobs.items() if keepers[spec] == keeper])
    return found


def cancel(spec: str, job: str) -> None:
    """A job that has ended already is no error."""
    _system(_keeper(read_spec(spec))).cancel(job)


def find_allocation(env: Mapping[str, str], spec: str | None = None) -> Allocation | None:
    """The allocation that this process is in. In a pilot's job, `spec` is the pilot's."""
    kind, options = read_spec(spec) if spec else (_kind_around(env), {})
    allocation: Allocation | None = None
    if kind == "hostfile":
        from covey.sites.hosts import read_hostfile

        allocation = Allocation("ssh", tuple(read_hostfile(env["COVEY_HOSTFILE"])))
    elif kind in _MARKS:
        allocation = _system(kind).find_allocation(env) if all(map(env.get, _MARKS[kind])) else None
    elif kind != "local":
        allocation = _system(kind).allocation_of(options)
    if not allocation:
        return None
    ends = [allocation.ends, float(env[ENDS]) if "walltime" in options and ENDS in env else None]
    try:
        reserve = options.get("reserve") or parse_count(env.get("COVEY_RESERVE") or 0, 0, limits.CORES)
    except InputError as error:
        raise InputError(f"COVEY_RESERVE: {error}") from None
    return replace(
        allocation,
        ends=min(filter(None, ends), default=None),
        reserve=reserve,
        python=options.get("python", ""),
        facts=allocation.facts + ((("mpi", options["mpi"]),) if "mpi" in options else ()),
    )


_MARKS = {"slurm": ("SLURM_JOB_ID",), "pbs": ("PBS_JOBID", "PBS_NODEFILE")}


def _kind_around(env: Mapping[str, str]) -> str:
    # A task of another run has only its own share, as has one of the many tasks of a step.
    if "COVEY_NODE" in env or "COVEY_WORKER" in env or env.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        return "local"
    if STAND_INS in env and "SLURM_JOB_ID" in env:  # It is the id of one of covey's jobs.
        return "local"
    if env.get("COVEY_HOSTFILE"):
        return "hostfile"
    return next((kind for kind, marks in _MARKS.items() if all(map(env.get, marks))), "local")


def fans_out(allocation: Allocation) -> bool:
    """Whether each manager should start its own children, as it must where every host takes a command of its own."""
    return allocation.system not in _MARKS


def launch(
    allocation: Allocation, hosts: Sequence[str], words: Sequence[str]
) -> list[tuple[list[str], dict[str, str]]]:
    """The commands, with their environments, that start `words` once on each host, and give each a copy of their input.

    Unless the allocation fans out, that input has to be closed once it is written.
    """
    if not hosts:
        return []
    if fans_out(allocation):
        return list(_system("ssh").launch(allocation, hosts, words, own_host(allocation, os.environ)))
    return list(_system(allocation.system).launch(allocation, hosts, words))


def allocation_around_task(env: Mapping[str, str]) -> Allocation | None:
    """Return the batch system's job in which an outer run has started the task that has this environment."""
    if JOB not in env:
        return None
    allocation: Allocation | None = _system("slurm").find_allocation({**env, "SLURM_JOB_ID": env[JOB]})
    return allocation


def mpi_support(allocation: Allocation | None) -> "MpiSupport":
    """Return how MPI ranks are started in this allocation, or outside any."""
    if allocation and allocation.system == "slurm":
        from covey.sites.slurm_mpi import SlurmMpiSupport

        return SlurmMpiSupport(allocation)
    if allocation and allocation.system == "pbs":
        from covey.sites.pbs import PbsMpiSupport

        return PbsMpiSupport(allocation)
    from covey.sites.mpi_support import MpiSupport

    return MpiSupport(allocation)


def own_host(allocation: Allocation, env: Mapping[str, str], here: str = "") -> str:
    """Which of the allocation's hosts this process is on. It is "" on none, as in the shell that salloc gives."""
    names = [host.name for host in allocation.hosts]
    given = env.get("SLURMD_NODENAME" if allocation.system == "slurm" else HOST)
    if given in names:
        return str(given)
    here = here or os.uname().nodename
    bare = {name.rpartition("@")[2]: name for name in names}
    short = {name.partition(".")[0]: bare[name] for name in reversed(bare)}
    return bare.get(here) or short.get(here.partition(".")[0]) or bare.get("localhost", "")
