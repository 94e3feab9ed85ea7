"""Which environment variables belong to a job, to one of its steps, or to the user."""

import os
import re
from collections.abc import Mapping

from covey.model.nodes import MASKS

HOST = "COVEY_HOST"
"""This host's name in its allocation, where SSH has started the process."""

ENDS = "COVEY_PILOT_ENDS"
"""When the pilot's walltime is over, counted from before its set-up lines."""

LOGIN_PATH = "COVEY_LOGIN_PATH"
"""PATH before the set-up lines, where a login shell has made the environment anew."""

JOB_NODES = "COVEY_JOB_NODES"
"""A Slurm job's nodes and the CPUs on each. A step overwrites Slurm's own variables for these."""

JOB = "COVEY_SLURM_JOB"
"""The real Slurm job that a task runs in. A job script that covey runs sees another id in SLURM_JOB_ID."""

STAND_INS = "COVEY_STAND_INS"
"""The folder on the PATH that has covey's own sbatch, srun and the others."""

_STEP = (
    r"SLURM_(STEP|PMI|SRUN_|LAUNCH_|CPU_BIND|MEM_|GPU_BIND|GPUS|CPUS_PER|NTASKS|NPROCS|TRES_|THREADS_PER|CPU_FREQ|DIST"
    r"|TOPOLOGY_|PTY_|PROCID|LOCALID|NODEID|GTIDS|TASK_PID|PRIO_PROCESS|UMASK|MPI_TYPE|WHOLE|EXACT|OVER|HINT|HOSTFILE"
    r"|ARBITRARY|KILL_BAD|NO_KILL|LABELIO|UNBUFFERED|STD(IN|OUT|ERR)MODE|OPEN_MODE|EXPORT_ENV|GRES|RLIMIT_|EXCLUSIVE)"
    r"|SRUN_(DEBUG|CPUS_PER_TASK|TRES_PER_TASK)"
    r"|PMI_(RANK|SIZE|FD|PORT|ID|JOBID|LOCAL_|CONTROL_|SHARED_SECRET|UNIVERSE_SIZE|SPAWNED|HOSTNAME|KVSNAME)"
    r"|PMIX_(RANK|ID|NAMESPACE|SERVER_|SECURITY_|GDS_|DSTORE_|SYSTEM_TMPDIR|HOSTNAME|BFROP_|PTL_|VERSION)"
    r"|OMPI_(COMM_WORLD_|UNIVERSE_SIZE|APP_CTX|NUM_APP|FIRST_RANKS|ARGV|COMMAND|FILE_LOC|MCA_(ess|orte_(hnp|local|ess)))"
    r"|PALS_(APID|APINFO|RANKID|LOCAL_|NODEID|SPOOL_DIR|DEPTH|FD|PMI)|MPI_LOCAL|HYDI_"
)
_JOB = (
    r"SLURM_(JOB|ARRAY_|HET_|PACK_|SUBMIT_|NODE|NNODES|TASKS_PER|CPUS_ON|CLUSTER_NAME|WORKING_CLUSTER|RESTART|SCRIPT_)"
    r"|SLURMD_|PBS_(JOB|NODE|O_|ARRAY|QUEUE|ENVIRONMENT|TASKNUM|MOMPORT|VNODENUM)|NCPUS$"
    rf"|{HOST}$|{ENDS}$|{LOGIN_PATH}$|{JOB_NODES}$|{JOB}$"
)
# A submitter's environment is not known in advance, so those that would do harm are listed in full.
_ANY_STEP = (
    *(f"SLURM_{name}" for name in ("STEP_ID", "STEPID", "STEP_NODELIST", "STEP_NUM_NODES", "STEP_NUM_TASKS", "GTIDS")),
    *(f"SLURM_{name}" for name in ("STEP_TASKS_PER_NODE", "STEP_RESV_PORTS", "PROCID", "LOCALID", "NODEID", "NTASKS")),
    *(f"SLURM_{name}" for name in ("NPROCS", "CPU_BIND", "CPU_BIND_LIST", "CPU_BIND_TYPE", "MPI_TYPE", "DISTRIBUTION")),
    *(f"PMI_{name}" for name in ("RANK", "SIZE", "FD", "PORT", "ID", "JOBID", "CONTROL_PORT", "SHARED_SECRET")),
    *(f"PMIX_{name}" for name in ("RANK", "ID", "NAMESPACE", *(f"SERVER_URI{n}" for n in ("", 2, 21, 3, 4, 41)))),
    *("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_MCA_ess", "PALS_APID", "PALS_RANKID"),
)
_MASKS = (*MASKS.values(), "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
_SHELL = ("_", "PWD", "OLDPWD", "SHLVL")


def is_of_job(name: str) -> bool:
    """Whether a batch system or an MPI launcher has set this variable."""
    return bool(re.match(_STEP, name) or re.match(_JOB, name))


def without_stand_ins(env: Mapping[str, str]) -> dict[str, str]:
    """For calls that have to reach the real Slurm."""
    found = dict(env)
    if folder := found.pop(STAND_INS, None):
        found["PATH"] = ":".join(each for each in env.get("PATH", os.defpath).split(":") if each != folder)
    return found


def outside_job(env: Mapping[str, str]) -> dict[str, str]:
    """What a new job, or a new step, may inherit."""
    inside = "SLURM_JOB_ID" in env or "PBS_JOBID" in env
    granted = (*_MASKS, "OMP_NUM_THREADS", "TMPDIR") if inside else ()
    own = without_stand_ins(env)
    return {name: value for name, value in own.items() if not is_of_job(name) and name not in granted}


def task_changes(env: dict[bytes, bytes], reference: dict[bytes, bytes]) -> tuple[tuple[bytes, bytes | None], ...]:
    """What a launcher with `env` lays over each submitter's environment. `reference` is the root's."""
    own, root = ({os.fsdecode(name): os.fsdecode(value) for name, value in e.items()} for e in (env, reference))
    changes: dict[str, str | None] = dict.fromkeys(_ANY_STEP)
    login = own.get(LOGIN_PATH) if own.get(LOGIN_PATH) != root.get(LOGIN_PATH) else None
    for name in {*own, *root} - {*_MASKS, *_SHELL}:
        if re.match(_STEP, name) or name in (HOST, ENDS, LOGIN_PATH, JOB_NODES):
            changes[name] = None
        elif re.match(_JOB, name) or (own.get(name) != root.get(name) and (name in own or login is None)):
            changes[name] = own.get(name)
    if login is not None:
        # What the set-up lines have added comes first, and what the host has anyway comes last.
        usual = login.split(":")
        added = [folder for folder in own.get("PATH", "").split(":") if folder not in usual]
        path = ":".join(dict.fromkeys(filter(None, [*added, *root.get("PATH", "").split(":"), *usual])))
        changes["PATH"] = path
        if path == root.get("PATH"):
            del changes["PATH"]
    if "SLURM_JOB_ID" in own:
        changes["SLURM_OVERLAP"] = "1"  # The launchers' step holds every CPU, so a task's own srun would wait for ever.
        changes[JOB] = own["SLURM_JOB_ID"]
        if JOB_NODES in own:
            count, nodes, cpus = own[JOB_NODES].split()
            changes |= dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES"), count)
            changes |= dict.fromkeys(("SLURM_NODELIST", "SLURM_JOB_NODELIST"), nodes)
            changes |= dict.fromkeys(("SLURM_TASKS_PER_NODE", "SLURM_JOB_CPUS_PER_NODE"), cpus)
    return tuple((os.fsencode(k), v if v is None else os.fsencode(v)) for k, v in sorted(changes.items()))
