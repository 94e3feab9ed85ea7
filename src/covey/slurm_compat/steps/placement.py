"""Chooses the nodes, cores and GPUs for a step's tasks, from what its job has free."""

from collections.abc import Sequence
from itertools import count, islice
from typing import NamedTuple

from covey.executors.command.slurm_script import JobNode
from covey.model.slurm_job import distribute_tasks
from covey.slurm_compat.errors import SlurmError
from covey.slurm_compat.jobs.resource_request import ResourceRequest

_UNLIMITED_MEMORY = 1 << 40
_UNLIMITED_TASKS = 1 << 30
_GPU_OPTIONS = ("gres", "gpus", "gpus-per-node", "gpus-per-task")
_BAD_GRES = "Invalid generic resource (gres) specification"


class FreeResources:
    """What a job has on one node and no step holds. Cores and GPUs are numbered from 0 among the job's."""

    def __init__(self, node: JobNode, memory: int, step_gpus: int) -> None:
        """`memory` is the job's on this node, in megabytes. A job that has asked for none has no limit."""
        self.node = node
        self.cores = list(range(node.member.cores))
        self.gpus = list(range(len(node.member.gpus)))
        self.step_gpus = step_gpus or len(self.gpus)  # A step that names no number takes so many.
        self.memory = memory or _UNLIMITED_MEMORY

    def take(self, share: "StepShare") -> None:
        self.cores = [core for core in self.cores if core not in share.cores]
        self.gpus = [gpu for gpu in self.gpus if gpu not in share.gpus]
        self.memory -= share.memory

    def give_back(self, share: "StepShare") -> None:
        self.cores = sorted(self.cores + share.cores)
        self.gpus = sorted(self.gpus + share.gpus)
        self.memory += share.memory


class StepShare(NamedTuple):
    """What a step has on one node."""

    source: FreeResources
    ranks: list[int]  # of its tasks there
    cores: list[int]
    gpus: list[int]
    memory: int

    @property
    def node(self) -> JobNode:
        return self.source.node


def place_step(request: ResourceRequest, nodes: Sequence[FreeResources], job_id: int) -> list[StepShare]:
    """Return the step's share of each node that it is to run on, without taking them.

    Raise SlurmError, in Slurm's words, if the step does not fit in what is free.
    """
    if request.min_nodes > len(nodes):
        raise SlurmError(f"Only allocated {len(nodes)} nodes asked for {request.min_nodes}")
    names = [free.node.name for free in nodes]
    if missing := [name for name in request.required_nodes if name not in names]:
        raise cannot_create_step(job_id, f"Requested node configuration is not available: the job has no {missing[0]}")

    tasks = request.tasks or _min_nodes(request) * (request.tasks_per_node or 1)
    slots = _slots_on_usable_nodes(request, nodes)
    chosen = _choose_nodes(request, tasks, slots, len(nodes))
    if not chosen:
        raise cannot_create_step(job_id, _what_is_lacking(request, tasks, nodes))
    chosen.sort(key=nodes.index)

    # An overcommitted step has slots without end, but should still get a task on every core before any has two.
    tasks_on_nodes = distribute_tasks(tasks, [min(slots[free], max(1, len(free.cores))) for free in chosen])
    gpus_on_nodes = _gpus_on_nodes(request, chosen, tasks_on_nodes)
    if any(gpus > len(free.gpus) for free, gpus in zip(chosen, gpus_on_nodes, strict=True)):
        raise cannot_create_step(job_id, _BAD_GRES)
    ranks_on_nodes = _distribute_ranks(request.options.get("distribution", "block"), tasks_on_nodes)
    return [
        _share(request, free, ranks, gpus)
        for free, ranks, gpus in zip(chosen, ranks_on_nodes, gpus_on_nodes, strict=True)
    ]


def cannot_create_step(job_id: int, cause: str) -> SlurmError:
    return SlurmError(f"Unable to create step for job {job_id}: {cause}")


def _min_nodes(request: ResourceRequest) -> int:
    return max(1, request.min_nodes, len(request.required_nodes))


def _is_exact(request: ResourceRequest) -> bool:
    """Return whether the step takes only its tasks' cores. Otherwise it takes all of the job's on its nodes."""
    if "whole" in request.options:
        return False
    return request.options.has_any("exact", "exclusive", "cpus-per-task")


def _takes_all_gpus(request: ResourceRequest) -> bool:
    """Return whether the step takes all of the job's GPUs on its nodes, as it does unless it asks for a number."""
    return not request.options.has_any(*_GPU_OPTIONS)


def _slots_on_usable_nodes(request: ResourceRequest, nodes: Sequence[FreeResources]) -> dict[FreeResources, int]:
    """Return how many of the step's tasks fit on each node that it may use and that has room for any."""
    first = int(request.options.get("relative", 0))
    slots = {free: _slots(request, free) for free in nodes[first:] if free.node.name not in request.excluded_nodes}
    return {free: number for free, number in slots.items() if number}


def _slots(request: ResourceRequest, free: FreeResources) -> int:
    """Return how many of the step's tasks fit on one node now."""
    member = free.node.member
    cpus_per_task = request.cpus_per_task or 1
    if not _is_exact(request) and len(free.cores) < member.cores:
        return 0
    if _takes_all_gpus(request) and len(free.gpus) < free.step_gpus:
        return 0
    if len(free.gpus) < request.gpus_per_node or (request.gpus and not free.gpus):
        return 0
    if request.memory_on_node(cpus_per_task, gpus=0) > free.memory:
        return 0

    is_overcommitted = "overcommit" in request.options and free.cores
    limits = [_UNLIMITED_TASKS if is_overcommitted else len(free.cores) // cpus_per_task]
    if request.gpus_per_task:
        limits.append(len(free.gpus) // request.gpus_per_task)
    if request.memory_per_cpu:
        limits.append(free.memory // (request.memory_per_cpu * cpus_per_task))
    if request.tasks_per_node:
        limits.append(request.tasks_per_node)
    return min(limits)


def _choose_nodes(
    request: ResourceRequest, tasks: int, slots: dict[FreeResources, int], job_nodes: int
) -> list[FreeResources]:
    """Return the fewest nodes that hold the tasks, or none if no choice does.

    The nodes of `--nodelist` are always among them. The others are the job's first, or failing that its emptiest.
    """
    required = [free for free in slots if free.node.name in request.required_nodes]
    if len(required) < len(request.required_nodes):
        return []
    in_order = [free for free in slots if free.node.name not in request.required_nodes]
    emptiest_first = sorted(in_order, key=lambda free: -slots[free])

    least = min(tasks, _min_nodes(request))
    most = min(tasks, max(_min_nodes(request), request.max_nodes or job_nodes))
    for node_count in range(least, most + 1):
        for others in (in_order, emptiest_first):
            chosen = (required + others)[:node_count]
            if len(chosen) >= least and sum(slots[free] for free in chosen) >= tasks:
                return chosen
    return []


def _what_is_lacking(request: ResourceRequest, tasks: int, nodes: Sequence[FreeResources]) -> str:
    """Return Slurm's words for why a step does not fit."""
    free_gpus = [len(free.gpus) for free in nodes]
    if request.gpus_per_node > max(free_gpus) or max(request.gpus, request.gpus_per_task * tasks) > sum(free_gpus):
        return _BAD_GRES
    if request.memory_on_node(cores=1, gpus=0) > nodes[0].memory:
        return "Memory specification can not be satisfied"
    return "More processors requested than permitted"


def _gpus_on_nodes(request: ResourceRequest, chosen: list[FreeResources], tasks_on_nodes: list[int]) -> list[int]:
    if _takes_all_gpus(request):
        return [free.step_gpus for free in chosen]
    return request.gpus_on_nodes(tasks_on_nodes)


def _distribute_ranks(distribution: str, tasks_on_nodes: list[int]) -> list[list[int]]:
    """Return the ranks on each node. The nodes get them in turn, in blocks whose size the distribution sets."""
    method = distribution.lower().removeprefix("plane=").partition(":")[0].partition(",")[0]
    if method.isdecimal():
        block_size = int(method)
    elif method == "cyclic":
        block_size = 1
    else:
        block_size = max(tasks_on_nodes)
    next_ranks = count()
    ranks_on_nodes: list[list[int]] = [[] for _ in tasks_on_nodes]
    while sum(map(len, ranks_on_nodes)) < sum(tasks_on_nodes):
        for ranks, wanted in zip(ranks_on_nodes, tasks_on_nodes, strict=True):
            ranks += islice(next_ranks, min(block_size, wanted - len(ranks)))
    return ranks_on_nodes


def _share(request: ResourceRequest, free: FreeResources, ranks: list[int], gpus: int) -> StepShare:
    cores = free.cores[: len(ranks) * (request.cpus_per_task or 1)] if _is_exact(request) else list(free.cores)
    return StepShare(free, ranks, cores, free.gpus[:gpus], request.memory_on_node(len(cores), gpus))
