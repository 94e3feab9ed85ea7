"""Answers a stepd that srun has started: gives it its tasks, and hears how they end.

A stepd's arguments are the job's id, the step's id, and then either `host [NAME]`, if it is to run all the step's tasks
on its host, or `rank`, if an MPI launcher has started it to run one.
"""

import os

from covey.executors.environment import ALL_MASKS
from covey.sites.allocations import own_host
from covey.sites.variable_names import HOST
from covey.slurm_compat.errors import SlurmError
from covey.slurm_compat.request import Request
from covey.slurm_compat.services import Services
from covey.slurm_compat.steps.job_allocation import JobAllocation
from covey.slurm_compat.steps.step import Step, StepTask

_RANK_VARIABLES = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", "PALS_RANKID", "SLURM_PROCID")
_NOT_FOR_MPI = {"PATH", "PWD", "OLDPWD", "SHLVL", "_", "OMP_NUM_THREADS", *map(os.fsdecode, ALL_MASKS)}


async def perform(request: Request, services: Services) -> int:
    job_id, step_id, scope, *named_host = request.argv
    allocation = services.allocations.get(int(job_id))
    step = allocation.step(int(step_id)) if allocation else None
    if not allocation or not step:
        return 1
    tasks = await step.tasks_for(request, named_host[0] if named_host else _host_of(request, allocation))
    if tasks is None:
        return 1
    if not tasks:
        raise SlurmError(f"step {job_id}.{step_id} has no task for {request.host}")
    if scope == "rank":
        tasks = [_claim_as_mpi_rank(request, step, tasks)]
    else:
        step.claim(request, tasks)

    step.add_stepd(request, tasks, is_mpi_rank=scope == "rank")
    try:
        await _follow_tasks(request, step, {task.rank: task for task in tasks})
        return 0
    finally:
        step.remove_stepd(request)
        allocation.free_if_over(step)


def _host_of(request: Request, allocation: JobAllocation) -> str:
    """Return the name that the stepd's host has in the real allocation, which need not be its host name."""
    if not allocation.real_allocation:
        return request.host
    env = {"SLURMD_NODENAME": request.host, HOST: request.host} | request.env
    return own_host(allocation.real_allocation, env, request.host)


def _claim_as_mpi_rank(request: Request, step: Step, candidates: list[StepTask]) -> StepTask:
    """Claim one of this host's tasks, and return it with the rank and the variables that the MPI launcher has given.

    The launcher numbers the ranks in its own way, and sets what the MPI library needs to find the other ranks.
    """
    rank = next((int(request.env[name]) for name in _RANK_VARIABLES if name in request.env), 0)
    task = next((task for task in candidates if task.rank == rank), candidates[0])
    step.claim(request, [task])
    from_launcher = {
        name: value for name, value in request.env.items() if step.srun.env.get(name) != value and _is_for_mpi(name)
    }
    return task._replace(rank=rank, env=from_launcher | task.env | {"SLURM_PROCID": str(rank)})


def _is_for_mpi(variable: str) -> bool:
    """Return whether a variable that the MPI launcher has set may reach the task. The real Slurm's must not."""
    if variable.startswith("SLURM"):
        return variable.startswith("SLURM_PMI")
    return variable not in _NOT_FOR_MPI


async def _follow_tasks(request: Request, step: Step, tasks: dict[int, StepTask]) -> None:
    while True:
        match await request.receive():
            case ("ended", rank, returncode, cpu_seconds, peak_memory):
                step.on_task_ended(request, tasks[rank], returncode, cpu_seconds, peak_memory)
            case ("more", number):
                step.on_input_wanted(request, number)
            case ("done",):
                return
