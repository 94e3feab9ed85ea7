"""The step of planning that selects the site at which each task runs, by the selector that `--select` names."""

import heapq
import os
import sys
from collections import Counter
from collections.abc import Callable
from random import Random
from typing import NamedTuple

from covey.model.errors import InputError, unknown
from covey.planner.graph import longest_paths
from covey.planner.plan_and_options import Plan

_BANDWIDTH = 100e6  # HEFT assumes this many bytes a second between two scratch directories.
_DEFAULT_RUNTIME = 1.0  # HEFT assumes this many seconds for a task that has no recorded runtime.

_Selector = Callable[[Plan, list[int]], None]
"""A selector fills in `plan.sites` for the tasks at these positions, which are in topological order."""


class Candidate(NamedTuple):
    """What a user's selector is told of a task."""

    id: str
    name: str
    label: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    runtime: float | None


def select_sites(plan: Plan) -> None:
    """Fill in the site of each task that runs. With one site, only a user's own selector is asked."""
    plan.sites = [""] * plan.graph.size
    name = plan.options.selector
    select = _SELECTORS.get(name) or _import_selector(name)
    if len(plan.options.sites) > 1 or name not in _SELECTORS:
        select(plan, [node for node in plan.graph.order if node < plan.graph.size and plan.runs[node]])


def common_sites(plan: Plan, members: list[int], what: str) -> list[str]:
    """Return the sites that can run all these tasks. If there is none, raise an error that calls them `what`."""
    sites = list(plan.bindings[members[0]].templates)
    for position in members:
        sites = [site for site in sites if site in plan.bindings[position].templates]
        if not sites:
            where = plan.workflow.where(plan.workflow.tasks[position])
            raise InputError(f"{where}: no one site can run all tasks of the {what}; split it")
    return sites


def _assign_in_turn(plan: Plan, positions: list[int]) -> None:
    """Give each task that one of its sites which has been given the fewest so far."""
    given: Counter[str] = Counter()
    for position in positions:
        site = min(plan.bindings[position].templates, key=given.__getitem__)
        given[site] += 1
        plan.sites[position] = site


def _select_late(plan: Plan, positions: list[int]) -> None:
    """Leave the choice to the run, for every task that can run anywhere."""
    _assign_in_turn(plan, [position for position in positions if not plan.bindings[position].runs_anywhere])


def _select_round_robin(plan: Plan, positions: list[int]) -> None:
    """Assign sites in turn, level by level, so that tasks which can run side by side are the ones that take turns."""
    levels = plan.graph.levels()
    _assign_in_turn(plan, sorted(positions, key=levels.__getitem__))


def _select_at_random(plan: Plan, positions: list[int]) -> None:
    """Draw sites with a fixed seed, so that `covey plan` shows what `covey run` will do."""
    choice = Random(0).choice
    for position in positions:
        plan.sites[position] = choice(list(plan.bindings[position].templates))


def _select_by_group(plan: Plan, positions: list[int]) -> None:
    """Send the tasks of each group, or else of each label, to one site."""
    groups: dict[str, list[int]] = {}
    for position in positions:
        groups.setdefault(plan.tag(position, "group") or plan.tag(position, "label"), []).append(position)
    _select_late(plan, groups.pop("", []))
    given: Counter[str] = Counter()
    for name, members in groups.items():
        site = min(common_sites(plan, members, f'group "{name}"'), key=given.__getitem__)
        given[site] += len(members)
        for position in members:
            plan.sites[position] = site


def _select_by_heft(plan: Plan, positions: list[int]) -> None:
    """Place the task with the longest way to go first, at the site where it would end first."""
    graph = plan.graph
    costs = _runtimes_by_site(plan, positions)
    mean_costs = [0.0] * graph.size
    for position, by_site in costs.items():
        if by_site:
            mean_costs[position] = sum(by_site.values()) / len(by_site)
    way_to_go = longest_paths(graph.children, graph.order[::-1], mean_costs)
    # Each site has a heap of the times at which its cores become free.
    free_times = {site.name: [0.0] * min(site.cores, graph.size) for site in plan.options.sites}
    ends = [0.0] * len(graph.parents)
    for node in sorted(graph.order, key=lambda node: -way_to_go[node]):
        ready = max(map(ends.__getitem__, graph.parents[node]), default=0.0)
        ends[node] = ready
        offers = []
        for site, cost in costs.get(node, {}).items():
            needs = plan.bindings[node].templates[site].needs
            cores = min(needs.cores * (needs.ranks or 1), len(free_times[site]))
            free = free_times[site][0] if cores == 1 else heapq.nsmallest(cores, free_times[site])[-1]
            end = max(free, ready) + _transfer_time(plan, node, site) + cost
            offers.append((end, site, cores))
        if offers:
            end, site, cores = min(offers)
            ends[node] = end
            plan.sites[node] = site
            for _ in range(cores):
                heapq.heapreplace(free_times[site], end)


def _runtimes_by_site(plan: Plan, positions: list[int]) -> dict[int, dict[str, float]]:
    """Return how long each of these tasks would take at each of the run's sites that can run it."""
    speeds = {site.name: site.speed for site in plan.options.sites}
    runtimes: dict[int, dict[str, float]] = {}
    for position in positions:
        runtimes[position] = {}
        for site in plan.bindings[position].templates.keys() & speeds.keys():
            runtime = plan.runtime(position, site)
            if runtime is None:
                runtime = _DEFAULT_RUNTIME
            runtimes[position][site] = runtime / speeds[site]
    return runtimes


def _transfer_time(plan: Plan, position: int, site: str) -> float:
    """Return the seconds that it would take to bring a task's inputs from other sites to this one."""
    if not plan.workflow.sizes:
        return 0.0
    size = 0.0
    here = plan.storage[site]
    for name in plan.workflow.tasks[position].inputs:
        origin = plan.sites[plan.graph.producers.get(name, position)] or site
        if origin != site and (here.private or plan.storage[origin].folder != here.folder):
            size += plan.workflow.sizes.get(name, 0)
    return size / _BANDWIDTH


_SELECTORS: dict[str, _Selector] = {
    "late": _select_late,
    "random": _select_at_random,
    "round-robin": _select_round_robin,
    "group": _select_by_group,
    "heft": _select_by_heft,
}


def _import_selector(spec: str) -> _Selector:
    """Return a selector that asks the user's `module:function` for each task. An answer of None means `late`."""
    if ":" not in spec:
        raise InputError(f"--select: {unknown('selector', spec, _SELECTORS)}")
    from pkgutil import resolve_name

    sys.path.append(os.getcwd())
    try:
        choose = resolve_name(spec)
    except Exception as error:
        raise InputError(f"--select: cannot import {spec}: {error!r}") from None

    def select(plan: Plan, positions: list[int]) -> None:
        for position in positions:
            task = plan.workflow.tasks[position]
            sites = list(plan.bindings[position].templates)
            label, runtime = plan.tag(position, "label"), plan.runtime(position)
            candidate = Candidate(task.id, task.name, label, tuple(task.inputs), tuple(task.outputs), runtime)
            try:
                site = choose(candidate, sites.copy())
            except Exception as error:
                raise InputError(f"--select: {spec} raised {error!r} for {task.label}") from None
            if site is not None and site not in sites:
                raise InputError(
                    f"--select: {spec} gave {site!r} for {task.label}, which can run at {', '.join(sites)}"
                )
            plan.sites[position] = site or ""
        _select_late(plan, [position for position in positions if not plan.sites[position]])

    return select
