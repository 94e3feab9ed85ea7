"""The step of planning that groups tasks into clusters. A cluster's members run one after the other as one task.

While clusters are formed, each is known by its head, which is one of its members. `heads` gives the head for each node
of the graph, and a node that has joined no others is its own.
"""

import heapq
from collections.abc import Callable, Iterable

from covey.model.errors import InputError, unknown
from covey.model.options import can_be_clustered
from covey.model.units import parse_count, parse_duration
from covey.planner.graph import Cycle, longest_paths, topological_order
from covey.planner.plan_and_options import Plan
from covey.planner.site_selection import common_sites

# The kinds of clustering, each with the parser of its value if it takes one.
_KINDS: dict[str, Callable[[str], float] | None] = {
    "label": None,
    "horizontal": None,
    "size": lambda text: parse_count(text, 1),
    "number": lambda text: parse_count(text, 1),
    "runtime": parse_duration,
}


def parse_clustering(items: Iterable[str]) -> dict[str, float]:
    """Return the value of each kind that `--cluster` names. A kind without one has 0, and goes by the profiles."""
    kinds: dict[str, float] = {}
    for item in items:
        kind, equals, value = item.partition("=")
        if kind not in _KINDS:
            raise InputError(unknown("kind of clustering", kind, _KINDS))
        parse = _KINDS[kind]
        if equals and not parse:
            raise InputError(f"{kind} takes no value")
        if not equals and kind in ("size", "number"):
            raise InputError(f"{kind} needs a value, as in {kind}=20")
        kinds[kind] = parse(value) if parse and equals else 0
    return kinds


def cluster_tasks(plan: Plan) -> None:
    """Fill in the plan's clusters. Every task is in one, by itself unless `--cluster` joins it to others."""
    task_count = plan.graph.size
    heads = list(range(len(plan.graph.parents)))
    if plan.options.clustering:
        _join(plan, heads)
    members: dict[int, list[int]] = {head: [] for head in heads[:task_count]}
    for node in plan.graph.order:
        if node < task_count:
            members[heads[node]].append(node)
    plan.clusters = list(members.values())
    numbers = {head: number for number, head in enumerate(members)}
    plan.cluster_of = [numbers[head] for head in heads[:task_count]]


def _join(plan: Plan, heads: list[int]) -> None:
    """Join tasks by label first, and then those that are left by level."""
    kinds = plan.options.clustering
    candidates = _joinable(plan)
    if "label" in kinds:
        candidates = _join_by_label(plan, candidates, heads)
    levels = _cluster_levels(plan, heads)  # This also refuses labels that make a cycle.
    if kinds.keys() - {"label"}:
        _join_by_level(plan, candidates, levels, heads)
    if len(set(heads)) == len(heads) and any(plan.runs) and not plan.has_later_stage:
        plan.notes.append("--cluster joins no tasks; it needs labels, profiles, or a value such as size=20")


def _joinable(plan: Plan) -> list[int]:
    """Return the positions of the tasks that will run and may share a cluster.

    MPI programs, sub-workflows and replicated tasks may not. Nor may those on either end of a dependency that looks at
    how each task has ended.
    """
    watched = {task for barrier in plan.workflow.conditional for task in plan.graph.parents[barrier]}
    joinable = []
    for position, task in enumerate(plan.workflow.tasks):
        if not plan.runs[position] or position in watched or task.kind == "workflow":
            continue
        template = plan.bindings[position].template_at()
        if can_be_clustered(template) and template.when == plan.options.base.when:
            joinable.append(position)
    return joinable


def _join_by_label(plan: Plan, positions: list[int], heads: list[int]) -> list[int]:
    """Join the tasks of each label, move them to one site, and return the tasks that have no label."""
    by_label: dict[str, list[int]] = {}
    for position in positions:
        by_label.setdefault(plan.tag(position, "label"), []).append(position)
    unlabelled = by_label.pop("", [])
    for label, members in by_label.items():
        site = _site_for_label(plan, label, members)
        for position in members:
            heads[position] = members[0]
            plan.sites[position] = site
    return unlabelled


def _site_for_label(plan: Plan, label: str, members: list[int]) -> str:
    """Return a site that can run all these tasks, or "" if none of them is bound to a site."""
    possible = common_sites(plan, members, f'label "{label}"')
    selected = [plan.sites[position] for position in members if plan.sites[position]]
    for site in selected:
        if site in possible:
            return site
    pinned = any(plan.bindings[position].templates[possible[0]].needs.site for position in members)
    return possible[0] if selected or pinned else ""


def _cluster_levels(plan: Plan, heads: list[int]) -> list[float]:
    """Return each node's level in the graph in which each cluster is one node."""
    graph = plan.graph
    parents: list[set[int]] = [set() for _ in heads]
    barriers_first = [*range(graph.size, len(heads)), *range(graph.size)]
    for node in barriers_first:
        head = heads[node]
        for parent in graph.parents[node]:
            if parent >= graph.size and head in parents[parent]:
                parents[head].update(parents[parent])  # A barrier among a cluster's members falls within it.
            else:
                parents[head].add(heads[parent])
    edges = [list(each - {node}) for node, each in enumerate(parents)]
    try:
        return longest_paths(edges, topological_order(edges), [1] * graph.size)
    except Cycle as cycle:
        raise _cycle_error(plan, [node for node in cycle.path if node < graph.size]) from None


def _cycle_error(plan: Plan, path: list[int]) -> InputError:
    tasks = plan.workflow.tasks
    names = []
    for position in path:
        label = plan.tag(position, "label")
        names.append(f'label "{label}"' if label else tasks[position].label)
    return InputError(
        f"{plan.workflow.where(tasks[path[0]])}: clustered by label, each of these would wait for the next: "
        f"{' -> '.join([*names, names[0]])}; give the tasks between two of a label that label too"
    )


def _join_by_level(plan: Plan, positions: list[int], levels: list[float], heads: list[int]) -> None:
    """Join tasks that have the same level, name and site."""
    alike: dict[object, list[int]] = {}
    for position in positions:
        key = levels[position], plan.workflow.tasks[position].name, plan.sites[position]
        alike.setdefault(key, []).append(position)
    for tasks in alike.values():
        for members in _split(plan, tasks):
            for position in members:
                heads[position] = members[0]


def _split(plan: Plan, tasks: list[int]) -> list[list[int]]:
    """Return the clusters that tasks which are alike should form. A task that is in none stays by itself.

    A transformation's profiles outrank the values on the command line. As in Pegasus, a number outranks a size.
    """
    kinds = plan.options.clustering
    site = plan.sites[tasks[0]]
    profiles = plan.bindings[tasks[0]].profiles_at(site)
    size = int(profiles.get("pegasus.clusters.size", 0))
    number = int(profiles.get("pegasus.clusters.num", 0))
    max_runtime = float(profiles.get("pegasus.clusters.maxruntime", 0)) if "runtime" in kinds else 0
    if not (size or number or max_runtime):
        size = int(kinds.get("size", 0))
        number = int(kinds.get("number", 0))
        max_runtime = kinds.get("runtime", 0)
    if "runtime" in kinds and (max_runtime or number):
        runtimes = {position: plan.runtime(position, site) for position in tasks}
        known = {position: runtime for position, runtime in runtimes.items() if runtime is not None}
        return _pack_by_runtime(known, max_runtime, number)
    if number:
        count = min(number, len(tasks))
        return [tasks[index * len(tasks) // count : (index + 1) * len(tasks) // count] for index in range(count)]
    if size:
        return [tasks[start : start + size] for start in range(0, len(tasks), size)]
    return []


def _pack_by_runtime(runtimes: dict[int, float], max_runtime: float, number: int) -> list[list[int]]:
    """Return clusters that are filled by putting each task, the longest first, into the emptiest one.

    With `max_runtime`, a new cluster is opened when the emptiest is too full. Without it, there are `number` of them.
    """
    clusters: list[list[int]] = []
    loads: list[tuple[float, int]] = []  # A heap of each cluster's runtime and index.
    for position in sorted(runtimes, key=lambda position: -runtimes[position]):
        runtime = runtimes[position]
        if loads:
            load, emptiest = loads[0]
            joins = load + runtime <= max_runtime if max_runtime else len(clusters) >= number
            if joins:
                heapq.heapreplace(loads, (load + runtime, emptiest))
                clusters[emptiest].append(position)
                continue
        heapq.heappush(loads, (runtime, len(clusters)))
        clusters.append([position])
    return clusters
