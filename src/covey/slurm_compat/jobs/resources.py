"""From the options that size a job to what its task needs."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from covey.model.errors import InputError
from covey.model.gangs import count_slots, why_unfit
from covey.model.nodes import BOUNDLESS, Capacity
from covey.model.slurm_job import JobPart, MemberShare
from covey.model.task_spec import GPU, Needs
from covey.sites.hosts import expand
from covey.slurm_compat.errors import SlurmError
from covey.slurm_compat.parsing import values
from covey.slurm_compat.parsing.options import MEMORY, Options
from covey.slurm_compat.request import user_name

_MEGABYTE = 1 << 20
_MOST_TASKS = 1 << 22
_REPEATED = {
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
_SIZES = {"mem": "SLURM_MEM_PER_NODE", "mem-per-cpu": "SLURM_MEM_PER_CPU", "mem-per-gpu": "SLURM_MEM_PER_GPU"}


class Cluster(NamedTuple):
    groups: list[list[Capacity]]  # the nodes that one job may span
    names: dict[str, str]  # covey's name for each node, by the one that jobs see
    pretended: bool


class ResourceRequest:
    """What a job or a step asks for. A count is 0 if it is not given."""

    def __init__(self, options: Options) -> None:
        def read(name: str, parse: Callable[[str], int] = values.parse_count) -> int:
            return parse(options[name]) if name in options else 0

        self.options = options
        self.nodes, self.most_nodes = values.parse_nodes(options["nodes"]) if "nodes" in options else (0, 0)
        self.tasks, self.per_node, self.cpus = read("ntasks"), read("ntasks-per-node"), read("cpus-per-task")
        self.least_cpus, self.cpus_per_gpu = read("mincpus"), read("cpus-per-gpu")
        gres = values.parse_gres(options.get("gres", ""))
        if others := sorted(gres.keys() - {"gpu"}):
            cause = f'Invalid generic resource (gres) specification: covey has "gpu" only, and no "{others[0]}"'
            raise options.error("gres", cause)
        self.gpus, self.gpus_per_task = read("gpus", values.parse_gpus), read("gpus-per-task", values.parse_gpus)
        self.gpus_per_node = read("gpus-per-node", values.parse_gpus) or gres.get("gpu", 0)
        if len(given := sorted(options.keys() & MEMORY)) > 1:
            raise options.error(given[-1], "--mem, --mem-per-cpu, and --mem-per-gpu are mutually exclusive.")
        self.memory = tuple(read(name, values.parse_memory) for name in _SIZES)
        self.named, self.excluded = self._hosts("nodelist"), self._hosts("exclude")
        if per_gpu := read("ntasks-per-gpu"):
            self.tasks = self.tasks or per_gpu * (self.gpus or self.gpus_per_node * (self.nodes or 1))
            self.gpus = self.gpus or (0 if self.gpus_per_node else -(-self.tasks // per_gpu))
        if self.gpus and self.gpus_per_task and not self.tasks:
            self.tasks = max(1, self.gpus // self.gpus_per_task)
        if max(self.tasks, (self.nodes or 1) * (self.per_node or 1)) > _MOST_TASKS:
            raise options.error("ntasks", f"more than the limit of {_MOST_TASKS:,} tasks")

    def _hosts(self, name: str) -> list[str]:
        if "/" in self.options.get(name, ""):
            raise self.options.error(name, f"covey does not support a file for --{name}; list the nodes")
        try:
            return list(dict.fromkeys(expand(self.options.get(name, ""))))
        except InputError as error:
            raise self.options.error(name, f"Invalid --{name} specification: {error}") from None

    def gpus_on(self, counts: Sequence[int]) -> list[int]:
        """On each node, given its tasks."""
        if self.gpus_per_task or self.gpus_per_node:
            return [self.gpus_per_node or self.gpus_per_task * tasks for tasks in counts]
        return [len(range(at, self.gpus, len(counts))) for at in range(len(counts))]

    def megabytes(self, cores: int, gpus: int) -> int:
        return self.memory[0] + self.memory[1] * cores + self.memory[2] * gpus


def shape(parts: Sequence[Options], cluster: Cluster) -> tuple[Needs, tuple[JobPart, ...], list[str]]:
    """With the warnings that Slurm gives."""
    asks, warnings = list(map(ResourceRequest, parts)), []
    for ask in asks:
        ask.nodes = max(ask.nodes, len(ask.named))
        if 0 < ask.tasks < ask.nodes:
            warnings.append(
                f"Warning: can't run {ask.tasks} processes on {ask.nodes} nodes, setting nnodes to {ask.tasks}"
            )
            ask.nodes = ask.most_nodes = ask.tasks
    only, refused = _allowed(asks, cluster), []
    kinds = {(node, len(group)) for group in cluster.groups for node in group} or {(BOUNDLESS, 1 << 16)}
    for node, count in sorted(kinds, key=lambda kind: (kind[0].amounts, kind[1]), reverse=True):
        needs, found = _on(asks, node, count)
        if not cluster.groups or any(count_slots(needs, Counter(group)) for group in cluster.groups):
            return _confined(needs, only), found, warnings
        refused.append(needs)
    raise _unfit(asks[0].options, refused[0], cluster)


def _allowed(asks: list[ResourceRequest], cluster: Cluster) -> tuple[str, ...]:
    for ask in asks:
        if unknown := [name for name in ask.named if name not in cluster.names]:
            raise ask.options.error("nodelist", f"Invalid node name specified: the run has no node {unknown[0]}")
        if ask.named and (ask.nodes > len(ask.named) or len(asks) > 1):
            raise ask.options.error("nodelist", "covey does not support a --nodelist that names only some of the nodes")
    excluded = {name for ask in asks for name in ask.excluded} & cluster.names.keys()
    if not asks[0].named and not excluded:
        return ()
    left = [cluster.names[name] for name in asks[0].named or cluster.names if name not in excluded]
    if len(left) < sum(ask.nodes or 1 for ask in asks):
        raise asks[0].options.error("exclude", "Requested node configuration is not available: too few nodes are left")
    return tuple(left)


def _confined(needs: Needs, only: tuple[str, ...]) -> Needs:
    """Only a task with a team can be kept to some nodes."""
    return replace(needs, only=only, spread=needs.spread or not needs.nodes) if only else needs


def _on(asks: list[ResourceRequest], node: Capacity, count: int) -> tuple[Needs, tuple[JobPart, ...]]:
    """If there were `count` nodes like this one."""
    layouts = [_lay_out(ask, node) for ask in asks]
    parts = [_part(ask, layout) for ask, layout in zip(asks, layouts, strict=True)]
    if len(asks) == 1:
        [ask], [seats] = asks, layouts
        if _is_exclusive(ask):
            return replace(max(seats, key=lambda seat: seat.cores), nodes=len(seats)), tuple(parts)
        by_node = ask.nodes or ask.per_node or ask.least_cpus or ask.gpus or ask.gpus_per_node or ask.memory[0]
        if node.cores == BOUNDLESS.cores and ask.tasks > 1 and not by_node:  # It is too early to tell how many fit.
            return replace(_seat(ask, 1, ask.gpus_per_task), ranks=ask.tasks, spread=True), (
                replace(parts[0], nodes=0),
            )
        return seats[0] if len(seats) == 1 else Needs(spread=True, parts=tuple(seats)), tuple(parts)
    # The parts have nodes of their own, if there are enough.
    members: list[Needs] = []
    for number, (ask, seats) in enumerate(zip(asks, layouts, strict=True)):
        shares: list[MemberShare] = []
        for seat in seats:
            if _is_exclusive(ask) and node.cores < BOUNDLESS.cores:
                seat = replace(seat, cores=max(seat.cores, node.cores))
            others = set(range(len(members))) - {share.member for share in shares}
            at = min(others, key=lambda at: members[at].cores) if len(members) >= count and others else len(members)
            before = members[at] if at < len(members) else Needs(0)
            members[at : at + 1] = [
                Needs(before.cores + seat.cores, before.gpus + seat.gpus, before.memory + seat.memory)
            ]
            shares.append(MemberShare(at, seat.cores, seat.gpus // GPU))
        parts[number] = replace(parts[number], shares=tuple(shares))
    return members[0] if len(members) == 1 else Needs(spread=True, parts=tuple(members)), tuple(parts)


def _is_exclusive(ask: ResourceRequest) -> bool:
    return ask.options.get("exclusive") in ("", "exclusive", "topo")


def _seat(ask: ResourceRequest, tasks: int, gpus: int) -> Needs:
    cores = (ask.cpus or 1) * (1 if "overcommit" in ask.options else tasks)
    cores = max(cores, ask.least_cpus, ask.cpus_per_gpu * gpus)
    return Needs(cores, gpus * GPU, ask.megabytes(cores, gpus) * _MEGABYTE)


def _lay_out(ask: ResourceRequest, node: Capacity) -> list[Needs]:
    """What it needs of each node. Slurm fills the first nodes, and leaves a task for each of the others."""
    one = _seat(ask, 1, ask.gpus_per_task)
    room = max(1, node.slots(Needs(ask.cpus or 1, one.gpus, one.memory if ask.memory[1] else 0)))
    room = ask.per_node or (max(room, ask.tasks) if "overcommit" in ask.options else room)
    needed = max(1, -(-ask.tasks // room), -(-ask.gpus // (ask.gpus_per_node or node.gpus or ask.gpus or 1)))
    nodes = min(max(ask.nodes, needed), ask.most_nodes or needed + ask.nodes)
    tasks = max(nodes, ask.tasks or nodes * (ask.per_node or 1))
    if ask.per_node and tasks > nodes * ask.per_node:
        cause = f"{tasks} tasks do not fit on {nodes} nodes with {ask.per_node} each"
        raise ask.options.error("ntasks-per-node", f"Requested node configuration is not available: {cause}")
    if node.cores == BOUNDLESS.cores or tasks > nodes * room or "spread-job" in ask.options:
        room = ask.per_node or -(-tasks // nodes)
    counts = []
    tasks = nodes * ask.per_node or tasks
    for later in reversed(range(nodes)):
        counts.append(min(room, tasks - later))
        tasks -= counts[-1]
    return [_seat(ask, count, gpus) for count, gpus in zip(counts, ask.gpus_on(counts), strict=True)]


def _part(ask: ResourceRequest, seats: list[Needs]) -> JobPart:
    options = ask.options
    variables = {"SLURM_JOB_ACCOUNT": user_name(), "SLURM_JOB_QOS": "normal"}
    variables |= {variable: options[name] for name, variable in _REPEATED.items() if name in options}
    variables |= {
        variable: str(values.parse_memory(options[name])) for name, variable in _SIZES.items() if name in options
    }
    variables["SLURM_JOB_PARTITION"] = options.get("partition", "covey").partition(",")[0]
    variables |= {"SLURM_OVERCOMMIT": "1"} if "overcommit" in options else {}
    encoded = tuple((name.encode(), os.fsencode(value)) for name, value in variables.items())
    tasks = ask.tasks or ask.per_node * len(seats)
    return JobPart(tasks, ask.cpus or 1, ask.per_node, seats[0].memory // _MEGABYTE, len(seats), (), encoded)


def _unfit(options: Options, needs: Needs, cluster: Cluster) -> SlurmError:
    seats = needs.parts or (replace(needs, nodes=0),)
    largest = Needs(max(s.cores for s in seats), max(s.gpus for s in seats), max(s.memory for s in seats))
    count, groups = needs.nodes or len(seats), [Counter(group) for group in cluster.groups]
    fits = any(count_slots(largest, group) for group in groups)
    cause = why_unfit(replace(largest, nodes=count) if fits else largest, groups)
    wish = f"nodes={count},cores={largest.cores}" + (f",gpus={largest.gpus // GPU}" if largest.gpus else "")
    wish += f",memory={values.show_memory(largest.memory // _MEGABYTE)}" if largest.memory else ""
    blamed = ("gres", "gpus", "gpus-per-node") if "gpus=" in cause else MEMORY if "memory=" in cause else ()
    name = next((name for name in (*blamed, "nodes", "ntasks", "cpus-per-task") if name in options), "")
    advice = f"To try it here all the same, give covey sbatch --pilot local:{wish}"
    return options.error(name, f"Requested node configuration is not available: it {cause}. {advice}")
