"""Works out what a job's covey task needs, from the job's options and the sizes of the cluster's nodes.

Slurm's options often leave the number of nodes open, as `--ntasks=100` does. So the job is laid out for each kind of
node in turn, the largest first, and the first layout that fits the cluster is taken. Which nodes it then gets is the
root's decision.
"""

import os
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from covey.model.gangs import count_slots, why_unfit
from covey.model.nodes import BOUNDLESS, Capacity
from covey.model.slurm_job import JobPart, MemberShare
from covey.model.task_spec import GPU, Needs
from covey.slurm_compat.cluster import PARTITION, Cluster
from covey.slurm_compat.errors import SlurmError
from covey.slurm_compat.jobs.resource_request import ResourceRequest, divide_up
from covey.slurm_compat.jobs.user import user_name
from covey.slurm_compat.parsing import values
from covey.slurm_compat.parsing.grammar import MEMORY_OPTIONS, Options

_MEGABYTE = 1 << 20
_BOUNDLESS_NODE_COUNT = 1 << 16
_NOT_AVAILABLE = "Requested node configuration is not available"

# A job finds each of these options repeated in a variable.
_OPTION_VARIABLES = {
    "cpus-per-task": "SLURM_CPUS_PER_TASK",
    "ntasks-per-node": "SLURM_NTASKS_PER_NODE",
    "ntasks-per-core": "SLURM_NTASKS_PER_CORE",
    "ntasks-per-socket": "SLURM_NTASKS_PER_SOCKET",
    "ntasks-per-gpu": "SLURM_NTASKS_PER_GPU",
    "threads-per-core": "SLURM_THREADS_PER_CORE",
    "cpus-per-gpu": "SLURM_CPUS_PER_GPU",
    "gpus": "SLURM_GPUS",
    "gpus-per-node": "SLURM_GPUS_PER_NODE",
    "gpus-per-task": "SLURM_GPUS_PER_TASK",
    "distribution": "SLURM_DISTRIBUTION",
    "job-name": "SLURM_JOB_NAME",
    "account": "SLURM_JOB_ACCOUNT",
    "qos": "SLURM_JOB_QOS",
}
_MEMORY_VARIABLES = {
    "mem": "SLURM_MEM_PER_NODE",
    "mem-per-cpu": "SLURM_MEM_PER_CPU",
    "mem-per-gpu": "SLURM_MEM_PER_GPU",
}


class JobSize(NamedTuple):
    """What a job's task needs, and how the job's components divide that."""

    needs: Needs
    components: tuple[JobPart, ...]


def size_job(components: Sequence[Options], cluster: Cluster) -> tuple[JobSize, list[str]]:
    """Return the job's size, and the warnings that Slurm would print. Raise SlurmError if it can never fit."""
    requests = [ResourceRequest(options) for options in components]
    warnings = [warning for request in requests for warning in request.derive_for_job()]
    allowed_nodes = _allowed_nodes(requests, cluster)

    too_large = []
    for node, node_count in _node_kinds(cluster):
        size = _size_ordinary_job(requests[0], node) if len(requests) == 1 else _size_hetjob(requests, node, node_count)
        if not cluster.groups or any(count_slots(size.needs, Counter(group)) for group in cluster.groups):
            return JobSize(_confine(size.needs, allowed_nodes), size.components), warnings
        too_large.append(size.needs)
    raise _explain_unfit(components[0], too_large[0], cluster)


def _node_kinds(cluster: Cluster) -> list[tuple[Capacity, int]]:
    """Return each kind of node with the size of its group, the largest first."""
    kinds = {(node, len(group)) for group in cluster.groups for node in group}
    if not kinds:
        return [(BOUNDLESS, _BOUNDLESS_NODE_COUNT)]
    return sorted(kinds, key=lambda kind: (kind[0].amounts, kind[1]), reverse=True)


def _allowed_nodes(requests: list[ResourceRequest], cluster: Cluster) -> tuple[str, ...]:
    """Return covey's names for the nodes that `--nodelist` and `--exclude` leave, or none if they leave all."""
    for request in requests:
        required = request.required_nodes
        if unknown := [name for name in required if name not in cluster.node_names]:
            raise request.options.error("nodelist", f"Invalid node name specified: the run has no node {unknown[0]}")
        if required and (request.min_nodes > len(required) or len(requests) > 1):
            message = "covey does not support a --nodelist that names only some of the nodes"
            raise request.options.error("nodelist", message)
    first = requests[0]
    excluded = {name for request in requests for name in request.excluded_nodes} & cluster.node_names.keys()
    if not first.required_nodes and not excluded:
        return ()
    candidates = first.required_nodes or cluster.node_names
    allowed = [cluster.node_names[name] for name in candidates if name not in excluded]
    if len(allowed) < sum(request.min_nodes or 1 for request in requests):
        raise first.options.error("exclude", f"{_NOT_AVAILABLE}: too few nodes are left")
    return tuple(allowed)


def _confine(needs: Needs, allowed_nodes: tuple[str, ...]) -> Needs:
    """Keep a task to these nodes. Only a gang can be confined, so a task on a part of one node becomes one."""
    if not allowed_nodes:
        return needs
    return replace(needs, only=allowed_nodes, spread=needs.spread or not needs.nodes)


def _size_ordinary_job(request: ResourceRequest, node: Capacity) -> JobSize:
    """Return the size of a job with one component, on nodes like this one."""
    node_needs = _needs_on_each_node(request, node)
    component = _describe_component(request, node_needs)
    if _is_exclusive(request):
        largest = max(node_needs, key=lambda needs: needs.cores)
        return JobSize(replace(largest, nodes=len(node_needs)), (component,))
    if node.cores == BOUNDLESS.cores and request.tasks > 1 and not _depends_on_nodes(request):
        # It is too early to tell how many tasks fit on a node, so the root is left to spread them.
        one_task = _needs_on_node(request, tasks=1, gpus=request.gpus_per_task)
        return JobSize(replace(one_task, ranks=request.tasks, spread=True), (replace(component, nodes=0),))
    return JobSize(_as_gang(node_needs), (component,))


def _size_hetjob(requests: list[ResourceRequest], node: Capacity, node_count: int) -> JobSize:
    """Return the size of a hetjob on so many nodes like this one. Its components share nodes only if they must."""
    members: list[Needs] = []  # what the job needs on each of its nodes
    components = []
    for request in requests:
        node_needs = _needs_on_each_node(request, node)
        shares: list[MemberShare] = []
        for needs in node_needs:
            if _is_exclusive(request) and node.cores < BOUNDLESS.cores:
                needs = replace(needs, cores=max(needs.cores, node.cores), gpus=max(needs.gpus, node.gpus * GPU))
            taken = {share.member for share in shares}
            member = _add_to_gang(members, needs, node_count, taken)
            shares.append(MemberShare(member, needs.cores, needs.gpus // GPU))
        components.append(replace(_describe_component(request, node_needs), shares=tuple(shares)))
    return JobSize(_as_gang(members), tuple(components))


def _add_to_gang(members: list[Needs], needs: Needs, max_members: int, taken: set[int]) -> int:
    """Add `needs` as a new member, or if there are enough, to the smallest that is not `taken`. Return its index."""
    candidates = [index for index in range(len(members)) if index not in taken]
    if len(members) < max_members or not candidates:
        members.append(needs)
        return len(members) - 1
    index = min(candidates, key=lambda index: members[index].cores)
    before = members[index]
    both = Needs(before.cores + needs.cores, before.gpus + needs.gpus, before.memory + needs.memory)
    members[index] = replace(both, gpu_types=before.gpu_types + needs.gpu_types)
    return index


def _as_gang(members: list[Needs]) -> Needs:
    """Return the needs of one task that has these amounts, each on a node of its own."""
    return members[0] if len(members) == 1 else Needs(spread=True, parts=tuple(members))


def _is_exclusive(request: ResourceRequest) -> bool:
    """Return whether it wants whole nodes. `--exclusive=user` and `=mcs` keep out only other people's jobs."""
    return request.options.get("exclusive") in ("", "exclusive", "topo")


def _depends_on_nodes(request: ResourceRequest) -> bool:
    """Return whether it asks for anything that cannot be told for each task alone."""
    per_node = (request.tasks_per_node, request.min_cpus_per_node, request.gpus_per_node, request.memory_per_node)
    return bool(request.min_nodes or request.gpus or any(per_node))


def _needs_on_each_node(request: ResourceRequest, node: Capacity) -> list[Needs]:
    tasks_on_nodes = _tasks_on_each_node(request, node)
    gpus_on_nodes = request.gpus_on_nodes(tasks_on_nodes)
    return [_needs_on_node(request, tasks, gpus) for tasks, gpus in zip(tasks_on_nodes, gpus_on_nodes, strict=True)]


def _needs_on_node(request: ResourceRequest, tasks: int, gpus: int) -> Needs:
    """Return what a component needs of a node on which it has so many tasks and GPUs."""
    cores = request.cpus_per_task or 1
    if "overcommit" not in request.options:
        cores *= tasks
    cores = max(cores, request.min_cpus_per_node, request.cpus_per_gpu * gpus)
    return Needs(cores, gpus * GPU, request.memory_on_node(cores, gpus) * _MEGABYTE, gpu_types=request.gpu_types)


def _tasks_on_each_node(request: ResourceRequest, node: Capacity) -> list[int]:
    """Return how many tasks go on each node. Slurm fills the first nodes, and leaves one task for each of the rest."""
    max_per_node = _max_tasks_per_node(request, node)
    node_count = _node_count(request, node, max_per_node)
    tasks = max(node_count, request.tasks)
    if per_node := request.tasks_per_node:
        if tasks > node_count * per_node:
            cause = f"{tasks} tasks do not fit on {node_count} nodes with {per_node} each"
            raise request.options.error("ntasks-per-node", f"{_NOT_AVAILABLE}: {cause}")
        return [min(per_node, request.tasks or per_node)] * node_count
    if request.tasks_per_gpu:
        counts = [gpus * request.tasks_per_gpu for gpus in request.gpus_on_nodes([0] * node_count)]
        if sum(counts) == tasks:
            return counts

    if node.cores == BOUNDLESS.cores or tasks > node_count * max_per_node or "spread-job" in request.options:
        max_per_node = divide_up(tasks, node_count)
    counts = []
    for later_nodes in reversed(range(node_count)):
        counts.append(min(max_per_node, tasks - later_nodes))
        tasks -= counts[-1]
    return counts


def _max_tasks_per_node(request: ResourceRequest, node: Capacity) -> int:
    """Return how many of a component's tasks one node can take, and at least 1."""
    if request.tasks_per_node:
        return request.tasks_per_node
    one_task = _needs_on_node(request, tasks=1, gpus=request.gpus_per_task)
    memory = one_task.memory if request.memory_per_cpu else 0
    fitting = max(1, node.slots(replace(one_task, cores=request.cpus_per_task or 1, memory=memory)))
    if request.tasks_per_gpu:
        fitting = min(fitting, request.tasks_per_gpu * (node.gpus or 1))
    return max(fitting, request.tasks) if "overcommit" in request.options else fitting


def _node_count(request: ResourceRequest, node: Capacity, max_tasks_per_node: int) -> int:
    """Return the fewest nodes that hold a component's tasks and GPUs, within the range that `--nodes` allows."""
    for_tasks = divide_up(request.tasks, max_tasks_per_node)
    for_gpus = divide_up(request.gpus, request.gpus_per_node or node.gpus or request.gpus or 1)
    count = max(1, request.min_nodes, for_tasks, for_gpus)
    return min(count, request.max_nodes) if request.max_nodes else count


def _describe_component(request: ResourceRequest, node_needs: list[Needs]) -> JobPart:
    """Return what the journal keeps of one component, from which its variables and its steps' defaults follow."""
    options = request.options
    variables = {"SLURM_JOB_ACCOUNT": user_name(), "SLURM_JOB_QOS": "normal"}
    for name, variable in _OPTION_VARIABLES.items():
        if name in options:
            variables[variable] = options[name]
    for name, variable in _MEMORY_VARIABLES.items():
        if name in options:
            variables[variable] = str(values.parse_megabytes(options[name]))
    variables["SLURM_JOB_PARTITION"] = options.get("partition", PARTITION).partition(",")[0]
    if "overcommit" in options:
        variables["SLURM_OVERCOMMIT"] = "1"
    return JobPart(
        tasks=request.tasks or request.tasks_per_node * len(node_needs),
        cpus_per_task=request.cpus_per_task or 1,
        tasks_per_node=request.tasks_per_node,
        memory=node_needs[0].memory // _MEGABYTE,
        nodes=len(node_needs),
        variables=tuple((name.encode(), os.fsencode(value)) for name, value in variables.items()),
        step_gpus=tuple(needs.gpus // GPU for needs in node_needs) if _is_exclusive(request) else (),
        has_derived_tasks=request.has_derived_tasks,
    )


def _explain_unfit(options: Options, needs: Needs, cluster: Cluster) -> SlurmError:
    """Return the error for a job that the cluster cannot hold, which says what it lacks and how to run it anyway."""
    members = needs.parts or (replace(needs, nodes=0),)
    node_count = needs.nodes or len(members)
    largest = Needs(
        cores=max(member.cores for member in members),
        gpus=max(member.gpus for member in members),
        memory=max(member.memory for member in members),
        gpu_types=members[0].gpu_types,
    )
    groups = [Counter(group) for group in cluster.groups]
    if any(count_slots(largest, group) for group in groups):
        cause = why_unfit(replace(largest, nodes=node_count), groups)
        suspects: tuple[str, ...] = ()
    else:
        cause = why_unfit(largest, groups)
        suspects = _options_for_scarce_resource(largest, cluster)
    blamed = next((name for name in (*suspects, "nodes", "ntasks", "cpus-per-task") if name in options), "")

    spec = f"local:nodes={node_count},cores={largest.cores}"
    if largest.gpus:
        spec += f",gpus={largest.gpus // GPU}"
    if largest.memory:
        spec += f",memory={values.show_megabytes(largest.memory // _MEGABYTE)}"
    advice = f"To try it here all the same, give covey sbatch --pilot {spec}"
    return options.error(blamed, f"{_NOT_AVAILABLE}: it {cause}. {advice}")


def _options_for_scarce_resource(needs: Needs, cluster: Cluster) -> tuple[str, ...]:
    """Return the options that ask for GPUs, or those for memory, if that is what no node has enough of."""
    nodes = [node for group in cluster.groups for node in group]
    if needs.gpus > max(len(node.gpus_of_types(needs.gpu_types)) for node in nodes) * GPU:
        return "gres", "gpus", "gpus-per-node"
    if needs.cores <= max(node.cores for node in nodes) and needs.memory > max(node.memory for node in nodes):
        return MEMORY_OPTIONS
    return ()
