"""The environment variables of a Slurm job and of its steps, and those that a task in such a job is given."""

from collections.abc import Mapping

from covey.model.pilots import Allocation
from covey.sites.spec_parsing.host_lists import compress, show_counts

JOB_NODES = "COVEY_JOB_NODES"
"""The number of the job's nodes, their names, and the CPUs on each. A step overwrites Slurm's variables for these."""

REAL_JOB = "COVEY_SLURM_JOB"
"""The real Slurm job that a task runs in. A job script that covey runs sees another id in SLURM_JOB_ID."""

OF_JOB = (
    "SLURM_(JOB|ARRAY_|HET_|PACK_|SUBMIT_|NODE|NNODES|TASKS_PER|CPUS_ON|CLUSTER_NAME|WORKING_CLUSTER|RESTART|SCRIPT_)",
    "SLURMD_",
    f"{REAL_JOB}$",
)
OF_STEP = (
    "SLURM_(STEP|PMI|SRUN_|LAUNCH_|CPU_BIND|MEM_|GPU_BIND|GPUS|CPUS_PER|NTASKS|NPROCS|TRES_|THREADS_PER|CPU_FREQ|DIST)",
    "SLURM_(TOPOLOGY_|PTY_|PROCID|LOCALID|NODEID|GTIDS|TASK_PID|PRIO_PROCESS|UMASK|MPI_TYPE|WHOLE|EXACT|OVER|HINT)",
    "SLURM_(HOSTFILE|ARBITRARY|KILL_BAD|NO_KILL|LABELIO|UNBUFFERED|STD(IN|OUT|ERR)MODE|OPEN_MODE|EXPORT_ENV|GRES)",
    "SLURM_(RLIMIT_|EXCLUSIVE)",
    "SRUN_(DEBUG|CPUS_PER_TASK|TRES_PER_TASK)",
    f"{JOB_NODES}$",
)
HARMFUL = (
    *("SLURM_STEP_ID", "SLURM_STEPID", "SLURM_STEP_NODELIST", "SLURM_STEP_NUM_NODES", "SLURM_STEP_NUM_TASKS"),
    *("SLURM_STEP_TASKS_PER_NODE", "SLURM_STEP_RESV_PORTS", "SLURM_GTIDS", "SLURM_PROCID", "SLURM_LOCALID"),
    *("SLURM_NODEID", "SLURM_NTASKS", "SLURM_NPROCS", "SLURM_MPI_TYPE", "SLURM_DISTRIBUTION"),
    *("SLURM_CPU_BIND", "SLURM_CPU_BIND_LIST", "SLURM_CPU_BIND_TYPE"),
)


def show_job_nodes(allocation: Allocation) -> str:
    """Return the value of JOB_NODES."""
    names = compress(host.name for host in allocation.hosts)
    cpus = show_counts(host.cores or 1 for host in allocation.hosts)
    return f"{len(allocation.hosts)} {names} {cpus}"


def for_tasks(env: Mapping[str, str]) -> dict[str, str]:
    """Return what makes a task see the whole job, and not the step in which its launcher has this environment."""
    if "SLURM_JOB_ID" not in env:
        return {}
    # The launchers' step has every CPU, so a task's own srun would wait for ever unless it overlaps.
    found = {"SLURM_OVERLAP": "1", REAL_JOB: env["SLURM_JOB_ID"]}
    if JOB_NODES in env:
        count, names, cpus = env[JOB_NODES].split()
        found |= dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES"), count)
        found |= dict.fromkeys(("SLURM_NODELIST", "SLURM_JOB_NODELIST"), names)
        found |= dict.fromkeys(("SLURM_TASKS_PER_NODE", "SLURM_JOB_CPUS_PER_NODE"), cpus)
    return found
