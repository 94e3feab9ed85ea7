"""What each task of a step runs, with which variables, CPUs and files."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence

from covey.executors.command.slurm_script import file_name, id_variables, job_variables, name_fields
from covey.executors.environment import gpu_mask
from covey.model.nodes import Capacity, Hardware
from covey.sites.slurm import show_counts
from covey.slurm_compat.errors import SlurmError
from covey.slurm_compat.jobs.resources import ResourceRequest
from covey.slurm_compat.parsing.options import Options
from covey.slurm_compat.steps.placement import StepShare
from covey.slurm_compat.steps.state import JobAllocation, Step, StepTask

_NULL = os.devnull.encode()


def text_of(env: Mapping[bytes, bytes]) -> dict[str, str]:
    return {os.fsdecode(name): os.fsdecode(value) for name, value in env.items()}


def step_variables(hall: JobAllocation, step: Step, options: Options, inside: bool) -> dict[str, str]:
    """A caller that is `inside` the job has its variables already."""
    env = {} if inside else text_of(job_variables(hall.job, hall.seats) | id_variables(hall.job, hall.id))
    env |= {} if inside else {"SLURM_JOB_NAME": step.name}
    counts = [len(each.ranks) for each in step.slices]
    own = {"STEP_ID": step.number, "STEPID": step.number, "STEP_NODELIST": step.nodes, "STEP_NUM_NODES": len(counts)}
    own |= {"STEP_NUM_TASKS": sum(counts), "STEP_TASKS_PER_NODE": show_counts(counts)}
    own |= {"TASKS_PER_NODE": show_counts(counts), "UMASK": f"{step.call.umask:04o}"}
    near = all(each.room.seat.member.host == step.call.host for each in step.slices)
    own |= dict.fromkeys(("LAUNCH_NODE_IPADDR", "SRUN_COMM_HOST"), "127.0.0.1" if near else step.call.host)
    if "preserve-env" not in options:
        own |= {"NTASKS": sum(counts), "NPROCS": sum(counts), "NNODES": len(counts)}
    if len(hall.seats) > 1:
        own |= {"JOB_NODELIST": step.nodes, "NODELIST": step.nodes, "JOB_NUM_NODES": len(counts)}
        own["JOB_CPUS_PER_NODE"] = show_counts(each.room.seat.member.cores for each in step.slices)
    env |= {f"SLURM_{name}": str(value) for name, value in own.items()}
    given = {name: value for name, value in options.items() if not options.where[name]}
    names = {"cpus-per-task": "SLURM_CPUS_PER_TASK", "job-name": "SLURM_JOB_NAME"}
    return env | {variable: given[name] for name, variable in names.items() if name in given}


def make_tasks(
    hall: JobAllocation, step: Step, parts: Sequence[tuple[ResourceRequest, list[str], list[StepShare]]]
) -> list[StepTask]:
    """Ranks count through all parts of the step."""
    tasks: list[StepTask] = []
    node = 0
    for ask, words, slices in parts:
        offset = len(tasks)
        for each in slices:
            seat, ranks = each.room.seat, [offset + rank for rank in each.ranks]
            member, cores = seat.member, len(each.cores)
            env = {"SLURM_NODEID": str(node), "SLURMD_NODENAME": seat.name, "SLURM_CPUS_ON_NODE": str(cores)}
            env |= {"SLURM_GTIDS": ",".join(map(str, ranks)), "SLURM_TOPOLOGY_ADDR": seat.name}
            if ask.cpus and len(parts) > 1:
                env["SLURM_CPUS_PER_TASK"] = str(ask.cpus)
            if each.gpus:
                env["SLURM_STEP_GPUS"] = ",".join(member.gpus[gpu] for gpu in each.gpus)
                env["SLURM_GPUS_ON_NODE"] = str(len(each.gpus))
            hardware = Hardware(Capacity(cores), (), member.gpus, member.vendor)
            # Without -c, a task may still count on the CPUs that the job has asked for it.
            free = not ask.cpus and any(part.cpus_per_task > 1 for part in hall.job.parts)
            for local, rank in enumerate(ranks):
                own = each.cores[local * ask.cpus :][: ask.cpus] or each.cores
                gpus = each.gpus[local * ask.gpus_per_task :][: ask.gpus_per_task] or each.gpus
                variables = env | text_of(gpu_mask(hardware, tuple(gpus)))
                variables |= {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(local)}
                cpus = member.cpus if free or not member.cpus else tuple(member.cpus[core] for core in own)
                tasks.append(StepTask(rank, seat, words, variables, cpus, []))
            node += 1
    return sorted(tasks, key=lambda task: task.rank)


def direct_streams(step: Step, options: Options) -> list[bytes | None]:
    """Give each task its own files. Returns those that all share, which srun opens."""
    patterns = [options.get(name, "all") for name in ("input", "output")]
    patterns.append(options.get("error", patterns[1]))
    env = {os.fsencode(name): os.fsencode(value) for name, value in step.env.items() if name.startswith("SLURM")}
    ids = step.env.get("SLURM_ARRAY_JOB_ID", ""), step.env.get("SLURM_ARRAY_TASK_ID", "")
    fields = name_fields(env, (int(ids[0]), int(ids[1])) if all(map(str.isdecimal, ids)) else None)
    fields |= {b"s": b"%d" % step.number, b"J": b"%b.%d" % (fields[b"j"], step.number)}
    shared: list[bytes | None] = []
    for pattern in patterns:
        apart = pattern.isdecimal() or pattern.lower() == "none" or re.search(r"%\d*[tnN]", pattern.replace("%%", ""))
        shared.append(None if apart or pattern.lower() in ("all", "-") else file_name(os.fsencode(pattern), fields))
        for task in step.tasks:
            if pattern.isdecimal() or pattern.lower() == "none":
                task.streams.append(None if pattern == str(task.rank) else _NULL)
            elif apart:
                own = {b"t": b"%d" % task.rank, b"n": task.env["SLURM_NODEID"].encode(), b"N": task.seat.name.encode()}
                task.streams.append(file_name(os.fsencode(pattern), fields | own))
            else:
                task.streams.append(None)
    return shared


def read_programs(name: str, text: str, tasks: list[StepTask], extra: list[str]) -> list[StepTask]:
    """`--multi-prog`: each line has ranks, and what they run."""
    found: dict[int, list[str]] = {}
    for number, line in enumerate(text.replace("\\\n", " ").splitlines(), 1):
        try:
            if not (words := [] if line.lstrip().startswith("#") else shlex.split(line)):
                continue
            ranks = [task.rank for task in tasks] if words[0] == "*" else []
            for first, _, last in (item.partition("-") for item in words[0].split(",") if item != "*"):
                ranks += range(int(first), min(int(last or first), len(tasks)) + 1)
            if len(words) < 2 or max(ranks, default=0) >= len(tasks):
                raise ValueError
        except ValueError:
            raise SlurmError(f"expected ranks below {len(tasks)}, and a program", 1, f"{name}:{number}") from None
        for offset, rank in enumerate(ranks):
            found.setdefault(rank, [word.replace("%t", str(rank)).replace("%o", str(offset)) for word in words[1:]])
    if missing := [task.rank for task in tasks if task.rank not in found]:
        raise SlurmError(f"no program for task {missing[0]}", 1, name)
    return [task._replace(words=found[task.rank] + extra) for task in tasks]
