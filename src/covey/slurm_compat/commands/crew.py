"""Gives a crew its tasks, and hears how they end. Its words are the job, the step, and "host" or "rank"."""

import os
from typing import TYPE_CHECKING, Any

from covey.executors.environment import ALL_MASKS
from covey.sites.batch_system import own_host
from covey.sites.variables import HOST
from covey.slurm_compat.errors import SlurmError
from covey.slurm_compat.request import Request
from covey.slurm_compat.steps.state import JobAllocation, Step, StepTask

if TYPE_CHECKING:
    from covey.slurm_compat.server import Server

_RANKS = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", "PALS_RANKID", "SLURM_PROCID")
_NOT_FOR_MPI = {"PATH", "PWD", "OLDPWD", "SHLVL", "_", "OMP_NUM_THREADS", *map(os.fsdecode, ALL_MASKS)}


async def perform(desk: "Server", call: Request) -> int:
    hall = desk.halls.get(int(call.words[0]))
    if not hall or not (step := hall.steps.get(int(call.words[1]))) or step.ended:
        return 1
    mpi, tasks = call.words[2] == "rank", _claim(hall, step, call)
    settings = step.settings | {"grouped": not mpi and not step.settings["terminal"]}
    call.hand_over("stepd", settings, [_orders(step, task) for task in tasks])
    step.crews.add(call)
    try:
        while (message := await call.inbox.get())[0] != "done":
            if message[0] == "ended":
                step.task_ended(next(task for task in tasks if task.rank == message[1]), message[2])
            else:
                step.hungry.add(call)
                step.feed()
        return 0
    finally:
        step.crews.remove(call)
        step.feed()
        if step.left:
            hall.finish(step)


def _claim(hall: JobAllocation, step: Step, call: Request) -> list[StepTask]:
    host = call.words[3] if len(call.words) > 3 else call.host
    if len(call.words) < 4 and hall.allocation:
        host = own_host(hall.allocation, {"SLURMD_NODENAME": call.host, HOST: call.host} | call.env, call.host)
    tasks = [task for task in step.unclaimed.values() if task.seat.member.host == host]
    if not tasks:
        raise SlurmError(f"step {hall.id}.{step.number} has no task for {call.host}")
    if call.words[2] == "host":
        return [step.unclaimed.pop(task.rank) for task in tasks]
    # The launcher has numbered the ranks, and has set what an MPI library needs to find the others.
    rank = next((int(call.env[name]) for name in _RANKS if name in call.env), 0)
    task = step.unclaimed.pop(next((task for task in tasks if task.rank == rank), tasks[0]).rank)
    added = {name: value for name, value in call.env.items() if step.call.env.get(name) != value}
    added = {k: v for k, v in added.items() if k not in _NOT_FOR_MPI and (k[:5] != "SLURM" or k[:9] == "SLURM_PMI")}
    return [task._replace(rank=rank, env=added | task.env | {"SLURM_PROCID": str(rank)})]


def _orders(step: Step, task: StepTask) -> tuple[Any, ...]:
    files = []
    for path in task.streams:
        files.append(path and (path, not step.settings["append"] and path not in step.truncated))
        step.truncated.add(path or b"")
    env = {os.fsencode(name): os.fsencode(value) for name, value in task.env.items()}
    return task.rank, list(map(os.fsencode, task.words)), env, task.cpus, files
