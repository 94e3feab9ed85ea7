"""The third step: tasks that run one after the other as one job."""

import heapq
from collections.abc import Callable, Iterable

from covey.model.errors import InputError, unknown
from covey.model.options import can_be_clustered
from covey.model.units import parse_count, parse_duration
from covey.planner.graph import Cycle, longest_paths, sort
from covey.planner.plan_state import Plan
from covey.planner.site_selection import common_sites

_KINDS: dict[str, Callable[[str], float] | None] = {
    "label": None,
    "horizontal": None,
    "size": lambda text: parse_count(text, 1),
    "number": lambda text: parse_count(text, 1),
    "runtime": parse_duration,
}


def parse_clustering(items: Iterable[str]) -> dict[str, float]:
    """A kind with no value has 0, and goes by the profiles."""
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


def cluster(plan: Plan) -> None:
    size, kinds = plan.graph.size, plan.choices.clustering
    heads = list(range(len(plan.graph.parents)))  # the node that stands for each one's cluster
    if kinds:
        loose = _joinable(plan)
        if "label" in kinds:
            loose = _by_label(plan, loose, heads)
        levels = _levels(plan, heads)
        if kinds.keys() - {"label"}:
            _by_level(plan, loose, levels, heads)
        if len(set(heads)) == len(heads) and any(plan.runs):
            plan.notes.append("--cluster joins no tasks; it needs labels, profiles, or a value such as size=20")
    members: dict[int, list[int]] = {head: [] for head in heads[:size]}
    for node in plan.graph.order:
        if node < size:
            members[heads[node]].append(node)
    plan.jobs = list(members.values())
    numbers = {head: number for number, head in enumerate(members)}
    plan.job_of = [numbers[head] for head in heads[:size]]


def _joinable(plan: Plan) -> list[int]:
    """Not MPI programs, sub-workflows or copies, nor those on either end of a dependency that looks at each task."""
    watched = {task for barrier in plan.workflow.conditional for task in plan.graph.parents[barrier]}
    joinable = []
    for position, task in enumerate(plan.workflow.tasks):
        template = next(iter(plan.bindings[position].templates.values()))
        apart = not can_be_clustered(template) or position in watched or task.kind == "workflow"
        if plan.runs[position] and not apart and template.when == plan.choices.base.when:
            joinable.append(position)
    return joinable


def _by_label(plan: Plan, positions: list[int], heads: list[int]) -> list[int]:
    """Give those that have none."""
    groups: dict[str, list[int]] = {}
    for position in positions:
        groups.setdefault(plan.tag(position, "label"), []).append(position)
    rest = groups.pop("", [])
    for label, members in groups.items():
        sites = common_sites(plan, members, f'label "{label}"')
        chosen = [site for position in members if (site := plan.sites[position])]
        pinned = any(plan.bindings[position].templates[sites[0]].needs.site for position in members)
        site = next((site for site in chosen if site in sites), sites[0] if chosen or pinned else "")
        for position in members:
            heads[position], plan.sites[position] = members[0], site
    return rest


def _levels(plan: Plan, heads: list[int]) -> list[float]:
    """Of the graph in which each cluster is one node. A barrier among a cluster's members falls within it."""
    graph = plan.graph
    parents: list[set[int]] = [set() for _ in heads]
    for node in [*range(graph.size, len(heads)), *range(graph.size)]:
        head = heads[node]
        for parent in graph.parents[node]:
            inside = parent >= graph.size and head in parents[parent]
            parents[head].update(parents[parent] if inside else [heads[parent]])
    edges = [list(each - {node}) for node, each in enumerate(parents)]
    try:
        return longest_paths(edges, sort(edges), [1] * graph.size)
    except Cycle as cycle:
        path = [node for node in cycle.path if node < graph.size]
        names = [f'label "{tag}"' if (tag := plan.tag(node, "label")) else graph.tasks[node].label for node in path]
        raise InputError(
            f"{plan.workflow.where(graph.tasks[path[0]])}: clustered by label, each of these would wait for the next: "
            f"{' -> '.join([*names, names[0]])}; give the tasks between two of a label that label too"
        ) from None


def _by_level(plan: Plan, positions: list[int], levels: list[float], heads: list[int]) -> None:
    groups: dict[object, list[int]] = {}
    for position in positions:
        key = levels[position], plan.workflow.tasks[position].name, plan.sites[position]
        groups.setdefault(key, []).append(position)
    for members in groups.values():
        for part in _split(plan, members):
            for position in part:
                heads[position] = part[0]


def _split(plan: Plan, members: list[int]) -> list[list[int]]:
    """A transformation's profiles outrank the values on the command line. As in Pegasus, a number outranks a size."""
    kinds, site = plan.choices.clustering, plan.sites[members[0]]
    profiles = plan.bindings[members[0]].profile(site)
    size, number, most = (float(profiles.get(f"pegasus.clusters.{key}", 0)) for key in ("size", "num", "maxruntime"))
    most = most if "runtime" in kinds else 0
    if not (size or number or most):
        size, number, most = (kinds.get(key, 0) for key in ("size", "number", "runtime"))
    if "runtime" in kinds and (most or number):
        runtimes = {position: time for position in members if (time := plan.runtime(position, site)) is not None}
        return _pack(runtimes, most, int(number))
    if number:
        count = min(int(number), len(members))
        return [members[at * len(members) // count : (at + 1) * len(members) // count] for at in range(count)]
    return [members[at : at + int(size)] for at in range(0, len(members), int(size))] if size else []


def _pack(runtimes: dict[int, float], most: float, number: int) -> list[list[int]]:
    """The longest first, each into the emptiest cluster. With `most`, a new one is opened when that is too full."""
    clusters: list[list[int]] = []
    loads: list[tuple[float, int]] = []
    for position in sorted(runtimes, key=lambda position: -runtimes[position]):
        if not loads or (loads[0][0] + runtimes[position] > most if most else len(clusters) < number):
            heapq.heappush(loads, (runtimes[position], len(clusters)))
            clusters.append([position])
        else:
            load, at = loads[0]
            heapq.heapreplace(loads, (load + runtimes[position], at))
            clusters[at].append(position)
    return clusters
