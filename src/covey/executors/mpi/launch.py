"""The command line that starts a program as MPI ranks, on one node or on several.

covey has booked the cores and GPUs, so the launcher is told to bind nothing. It starts a shell script as each rank,
which picks that rank's share and becomes the program.
"""

import errno
import os
import re
import shlex
import shutil
from collections.abc import Iterator, Sequence
from hashlib import sha256
from typing import NamedTuple

from covey.executors.environment import ALL_MASKS, Env, gpu_mask, share_of
from covey.executors.mpi.detect import (
    Library,
    Mpiexec,
    Search,
    agree,
    find_mpiexec,
    library_of,
    mpiexec_at,
    srun_plugins,
)
from covey.executors.mpi.diagnose import WAY_OUT
from covey.model.errors import InputError
from covey.model.nodes import Capacity, Hardware
from covey.model.pilots import Allocation, Host
from covey.model.task_spec import Function, GangMember, Template
from covey.sites import slurm
from covey.sites.batch_system import own_host
from covey.sites.hosts import compress
from covey.sites.pilot_keys import parse_mpi
from covey.sites.variables import JOB
from covey.system.processes import python_command

_INLINE = 32 << 10
"""Bytes in one argument. Linux takes 128 KiB, and launchers pass all arguments on as one."""

_OPEN_MPI = {
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}
# Only on one host. Across several, Open MPI 5 would then ignore their counts, and put all ranks on the first.
_OVERSUBSCRIBE = {"OMPI_MCA_rmaps_base_oversubscribe": "1", "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe"}
# An mpiexec that sees these starts its processes through the batch system, even on its own host.
_BATCH = ("SLURM_JOBID", "SLURM_JOB_ID", "SLURM_NODELIST", "SLURM_JOB_NODELIST", "PBS_NODEFILE", "PBS_ENVIRONMENT")
_HYDRA_OPTIONS = ("HYDRA_LAUNCHER_EXTRA_ARGS", "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS")  # for its srun or ssh
_BATCH_LAUNCHER = ("HYDRA_BOOTSTRAP", "I_MPI_HYDRA_BOOTSTRAP", *_HYDRA_OPTIONS)  # from Slurm 23.11
_RANK = "${PMI_RANK:-${PMIX_RANK:-${OMPI_COMM_WORLD_RANK:-$PALS_RANKID}}}"

# An MPI library that finds no launcher of its own kind makes each rank a world of one, and all seems well. If the
# program's library is not known, a setting that only the wrong library reads makes it fail to start.
_STOP_OPEN_MPI, _STOP_MPICH = {"OMPI_MCA_pml": "covey_wrong_launcher"}, {"PMI_FD": "60606"}


class _MpiLaunch(NamedTuple):
    """What every way of launching has to know."""

    words: list[str]
    env: dict[str, str]
    template: Template
    team: Sequence[GangMember]
    allocation: Allocation | None
    pin: bool
    library: Library
    search: Search
    apart: bool  # whether any rank is on another host


def launch_ranks(
    words: list[bytes],
    env: Env,
    template: Template,
    team: Sequence[GangMember],
    allocation: Allocation | None,
    pin: bool,
    program: Sequence[bytes] = (),
) -> tuple[list[bytes], Env]:
    """Wrap `words` in a launcher. `program` is the command whose MPI counts, if `words` hide it.

    Ranks follow the team's order, unless Slurm imposes its own: across components, or under Hydra.
    Raises OSError if there is no launcher, or if the one that was asked for would not give one world.
    """
    names = {os.fsdecode(name): os.fsdecode(value) for name, value in env.items()}
    team = [member for member in team if member.ranks]
    search, hosts = Search.of(env), {member.host for member in team}
    apart = len(hosts) > 1 or not _is_here(team[0].host, allocation)
    if not allocation and apart and JOB in names:
        allocation = slurm.find_allocation(names | {"SLURM_JOB_ID": names[JOB]})
    library = library_of(list(map(os.fsdecode, program or words)), search)
    if library.family == "Intel MPI" and "libpmix" in names.get("I_MPI_PMI_LIBRARY", ""):  # It loads that as it starts.
        library = library._replace(pmix=True)
    if not all(member.cpus for member in team):
        names.setdefault("OMPI_MCA_mpi_yield_when_idle", "1")
    job = _MpiLaunch(list(map(os.fsdecode, words)), names, template, team, allocation, pin, library, search, apart)
    if _is_warm(job) and (len(team) > 1 or apart):  # Such a world stays on its cores, so it is pinned once.
        job = job._replace(pin=True)
    launcher = _choose(job)
    command, names = _srun(job, launcher) if isinstance(launcher, str) else _mpiexec(job, launcher)
    if _is_warm(job) and apart:
        command = [*python_command("covey.executors.mpi.output_relay"), *command]
    return list(map(os.fsencode, command)), {os.fsencode(name): os.fsencode(value) for name, value in names.items()}


def _is_here(host: str, allocation: Allocation | None) -> bool:
    return not host or bool(own_host(Allocation(allocation.system if allocation else "", (Host(host),)), os.environ))


def _refuse(launcher: str, cause: str) -> OSError:
    return OSError(errno.EINVAL, cause, launcher)


def _choose(job: _MpiLaunch) -> Mpiexec | str:
    """An mpiexec, or else the name of srun's MPI plug-in, where "" is the site's default."""
    env, library, allocation = job.env, job.library, job.allocation
    wish = env.get("COVEY_MPI") or (dict(allocation.facts).get("mpi", "") if allocation else "")
    try:
        wish, _, plugin = (wish and parse_mpi(wish)).partition(":")
    except InputError as error:
        raise _refuse("mpiexec", f"COVEY_MPI: {error}") from None
    if named := env.get("COVEY_MPIEXEC"):
        if not (path := shutil.which(named, path=job.search.path)):
            raise FileNotFoundError(errno.ENOENT, "COVEY_MPIEXEC names no program", named)
        mpiexec: Mpiexec | None = mpiexec_at(path, job.search)
    else:
        mpiexec = find_mpiexec(library, job.search)
    fits = mpiexec is not None and (agree(library.family, mpiexec.family) or bool(named and not library.sure))
    family = library.family or (mpiexec.family if mpiexec else "")
    pmix = family == "Open MPI" or library.pmix
    if allocation and allocation.system == "slurm" and wish != "mpiexec" and (wish or not named):
        # Cray's MPI has no mpiexec under Slurm, and the site's default plug-in is its own.
        plugin = plugin or ("" if family in ("", "Cray MPICH") else "pmix" if pmix else "pmi2")
        lacking = family == "Intel MPI" and not env.get("I_MPI_PMI_LIBRARY")
        usable = wish or not plugin or (plugin in srun_plugins(job.search) and not lacking)
        if not fits or family == "Cray MPICH" or (job.apart and usable):
            wrong = (plugin.startswith("pmix") and not pmix) or (
                plugin == "pmi2" and library.pmix and family == "Open MPI"
            )
            if library.sure and (wrong or plugin == "none"):
                cause = f"--mpi={plugin} would start each rank of this {family} program as a world of its own"
                raise _refuse("srun", f"{cause}; {WAY_OUT}")
            return plugin
    if not mpiexec:
        raise FileNotFoundError(errno.ENOENT, 'no MPI found; load one, or run "pip install mpich"', "mpiexec")
    if not fits:
        cause = f"it is from {mpiexec.family}, and would start each rank of this {family} program as a world of its own"
        raise _refuse(mpiexec.path, f"{cause}; {WAY_OUT}")
    return mpiexec


def _srun(job: _MpiLaunch, plugin: str) -> tuple[list[str], dict[str, str]]:
    assert job.allocation
    srun = shutil.which("srun", path=job.search.path) or shutil.which("srun")
    if not srun:
        raise FileNotFoundError(errno.ENOENT, "not found on the PATH", "srun")
    members: dict[str, list[GangMember]] = {}
    for member in job.team:
        members.setdefault(member.host, []).append(member)
    parts = slurm.by_component(job.allocation, list(members))
    team = [member for hosts in parts.values() for host in hosts for member in members[host]]
    # With pmi2 by request, the program may be one of an older Open MPI that was built for it.
    chosen = "COVEY_MPI" in job.env or "mpi" in dict(job.allocation.facts)
    stop = (
        _STOP_MPICH
        if plugin.startswith("pmix") and not job.library.pmix
        else _STOP_OPEN_MPI
        if plugin == "pmi2" and not chosen
        else {}
    )
    script = _script(job, team, "$SLURM_PROCID", stop, {})
    order = {host.name: position for position, host in enumerate(job.allocation.hosts)}
    command: list[str] = []
    for component, hosts in parts.items():
        counts = [sum(member.ranks for member in members[host]) for host in hosts]
        command += [":" if command else srun, *slurm.step_options(job.allocation, component, hosts)]
        command += [f"--mpi={plugin}"] if plugin else []
        command += ["--kill-on-bad-exit=1", "--input=none", f"--ntasks={sum(counts)}"]
        if len(set(counts)) == 1 and hosts == sorted(hosts, key=order.__getitem__):
            command += [f"--nodes={len(hosts)}", f"--ntasks-per-node={counts[0]}", "--distribution=block"]
            command.append(f"--nodelist={compress(hosts)}")
        else:
            places = [host for host, count in zip(hosts, counts, strict=True) for _ in range(count)]
            inline = ",".join(places)
            command += [
                "--distribution=arbitrary",
                f"--nodelist={inline if len(inline) < _INLINE else _spill(job, places)}",
            ]
        command += script
    return command, slurm.step_environment(job.allocation, job.env)


def _mpiexec(job: _MpiLaunch, mpiexec: Mpiexec) -> tuple[list[str], dict[str, str]]:
    counts: dict[str, int] = {}
    for member in job.team:
        counts[member.host] = counts.get(member.host, 0) + member.ranks
    open_mpi = mpiexec.family == "Open MPI"
    if job.apart and not open_mpi and job.allocation and job.allocation.system == "slurm":
        # Hydra numbers the hosts as its srun does, whatever order it is given.
        counts = {host.name: counts[host.name] for host in job.allocation.hosts if host.name in counts}
    position = {host: number for number, host in enumerate(counts)}
    team = sorted(job.team, key=lambda member: position[member.host])
    command = [mpiexec.path, "-n", str(sum(counts.values()))]
    if mpiexec.family == "Cray MPICH":
        return [*command, *_pals_places(job, counts), *_script(job, team, _RANK, {}, {})], job.env
    env = (_OPEN_MPI if open_mpi or not mpiexec.family else {"I_MPI_PIN": "0"}) | job.env
    hidden: dict[str, str] = {}
    if not job.apart or not job.allocation or job.allocation.system != "pbs":
        hidden = {name: env.pop(name) for name in (*_BATCH, *_BATCH_LAUNCHER) if name in env}
    stop = _STOP_MPICH if open_mpi else _STOP_OPEN_MPI if mpiexec.family else {}
    script = _script(job, team, _RANK, stop, hidden)
    if not job.apart:
        return command + script, _OVERSUBSCRIBE | env
    env = _reach(job, counts, env)
    passed = [name for name in env if re.fullmatch(r"[A-Za-z_]\w*", name) and not name.startswith(("OMPI_", "PRTE_"))]
    places = ",".join(f"{host}:{count}" for host, count in counts.items())
    if open_mpi:
        lines = [f"{host} slots={count}" for host, count in counts.items()]
        command += ["--host", places] if len(places) < _INLINE else ["--hostfile", _spill(job, lines)]
        command += [word for name in (*passed, *["COVEY_RELAY"] * _is_warm(job)) for word in ("-x", name)]
    elif mpiexec.family == "Intel MPI":  # Only a machine file gives it a count for each host.
        command += ["-machinefile", _spill(job, places.split(","))]
    else:
        command += ["-hosts", places] if len(places) < _INLINE else ["-f", _spill(job, places.split(","))]
    return command + script, env


def _pals_places(job: _MpiLaunch, counts: dict[str, int]) -> list[str]:
    words = ["--cpu-bind", "none", "--no-transfer"]
    if len(each := set(counts.values())) > 1:
        return [
            *words,
            "--ppn",
            "1",
            "--hostfile",
            _spill(job, [h for h, count in counts.items() for _ in range(count)]),
        ]
    places = ",".join(host or os.uname().nodename for host in counts)
    words += ["--hosts", places] if len(places) < _INLINE else ["--hostfile", _spill(job, list(counts))]
    return [*words, "--ppn", str(each.pop())]


def _reach(job: _MpiLaunch, counts: dict[str, int], env: dict[str, str]) -> dict[str, str]:
    """Tell mpiexec how to start its helpers on other hosts: in one step of a Slurm job, or else its own way."""
    allocation, way = job.allocation, "rsh"
    if allocation and allocation.system == "slurm" and len(parts := slurm.by_component(allocation, list(counts))) == 1:
        [(component, hosts)] = parts.items()
        way, options = "slurm", " ".join(slurm.step_options(allocation, component, hosts))
        options = re.sub(r" --gpus=\d+", "", options)  # Open MPI's step leaves this host out.
        env = slurm.step_environment(allocation, env) | {"SLURM_NNODES": str(len(hosts))}
        env |= {"SLURM_JOBID": env["SLURM_JOB_ID"], "SLURM_NODELIST": compress(hosts)}
        env |= {"SLURM_TASKS_PER_NODE": slurm.show_counts(counts.values()), "I_MPI_HYDRA_BOOTSTRAP": "slurm"}
    elif not allocation or not (options := " ".join(dict(allocation.facts).get("extra", "").split())):
        return env
    names = [*_HYDRA_OPTIONS, f"OMPI_MCA_plm_{way}_args"]
    return env | dict.fromkeys([*names, f"PRTE_MCA_plm_{way.replace('rsh', 'ssh')}_args"], options)


def _is_warm(job: _MpiLaunch) -> bool:
    return isinstance(job.template.work, Function)


def _script(
    job: _MpiLaunch, team: Sequence[GangMember], rank: str, stop: dict[str, str], hidden: dict[str, str]
) -> list[str]:
    """What the launcher starts as each rank. `hidden` are variables that only the launcher must not see."""
    own = {os.fsdecode(name): value for name, value in job.template.env}
    exports = dict(hidden)
    if not job.library.sure and sum(member.ranks for member in team) > 1:
        exports |= stop
    if _is_warm(job) and (len(team) > 1 or job.apart):
        exports["COVEY_LEADER"] = str(sum(member.ranks for member in team[: team.index(job.team[0])]))
    # srun sets every vendor's mask, to all the GPUs on the host.
    masks = [name.decode() for name in ALL_MASKS] if any(member.vendor for member in team) else []
    exports |= {name: job.env[name] for name in masks if own.get(name) is not None}
    # The words go inside the script, because launchers give a meaning of their own to a lone colon.
    lines = [f"set -- {shlex.join(job.words)}", *([f"unset {' '.join(masks)}"] if masks else []), *_export(exports)]
    cases: dict[str, list[str]] = {}
    for number, (variables, cpus) in enumerate(share for member in team for share in _shares(member)):
        taskset = f"taskset -c {','.join(map(str, cpus))} " if cpus and job.pin else ""
        kept = {name: value for name, value in variables.items() if name not in own}
        cases.setdefault("; ".join([*_export(kept), f'exec {taskset}"$@"']), []).append(str(number))
    choices = " ".join(f"{'|'.join(numbers)}) {line};;" for line, numbers in cases.items())
    lines.append(next(iter(cases)) if len(cases) == 1 else f'case {rank} in {choices} *) exec "$@";; esac')
    script = "; ".join(lines)
    return ["/bin/sh", "-c", script] if len(script) < _INLINE else ["/bin/sh", _spill(job, [script])]


def _export(variables: dict[str, str]) -> list[str]:
    return [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]


def _shares(member: GangMember) -> Iterator[tuple[dict[str, str], tuple[int, ...]]]:
    """Each rank's variables and CPUs."""
    names = tuple(dict.fromkeys(member.gpus))
    hardware, gpus = Hardware(Capacity(member.cores), (), names, member.vendor), tuple(map(names.index, member.gpus))
    for rank in range(member.ranks):
        mask = gpu_mask(hardware, share_of(gpus, rank, member.ranks))
        variables = {name.decode(): value.decode() for name, value in mask.items()}
        variables["OMP_NUM_THREADS"] = str(max(1, member.cores // member.ranks))
        yield variables, share_of(member.cpus, rank, member.ranks)


def _spill(job: _MpiLaunch, lines: Sequence[str]) -> str:
    """A file in the run directory, for what does not fit in an argument. Launches that are alike share one."""
    data = os.fsencode("\n".join([*lines, ""]))
    path = os.path.abspath(os.path.join(job.env.get("COVEY_DIR", ".covey"), "ranks", sha256(data).hexdigest()[:24]))
    if not os.path.exists(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(draft := f"{path}.{os.urandom(4).hex()}", "wb") as file:
            file.write(data)
        os.rename(draft, path)
    return path
