"""The second step: the site at which each task runs."""

import heapq
import os
import sys
from collections import Counter
from collections.abc import Callable
from itertools import count
from random import Random
from typing import NamedTuple

from covey.model.errors import InputError, unknown
from covey.planner.graph import longest_paths
from covey.planner.plan_state import Plan

_BANDWIDTH = 100e6  # bytes a second between two scratch directories, for HEFT's estimates


class Candidate(NamedTuple):
    """What a user's selector is told of a task."""

    id: str
    name: str
    label: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    runtime: float | None


def select_sites(plan: Plan) -> None:
    plan.sites = [""] * plan.graph.size
    selector = plan.choices.selector
    select = _SELECTORS.get(selector) or _import(selector)
    if len(plan.choices.sites) > 1 or selector not in _SELECTORS:
        select(plan, [node for node in plan.graph.order if node < plan.graph.size and plan.runs[node]])


def _in_turn(plan: Plan) -> Callable[[int], str]:
    """Of a task's sites, the one that has been given the fewest."""
    given: Counter[str] = Counter()

    def pick(position: int) -> str:
        site = min(plan.bindings[position].templates, key=given.__getitem__)
        given[site] += 1
        return site

    return pick


def _late(plan: Plan, positions: list[int]) -> None:
    pick = _in_turn(plan)
    for position in positions:
        if not plan.bindings[position].free:
            plan.sites[position] = pick(position)


def _round_robin(plan: Plan, positions: list[int]) -> None:
    """Level by level, so that tasks which can run side by side are the ones that take turns."""
    pick, levels = _in_turn(plan), longest_paths(plan.graph.parents, plan.graph.order, [1] * plan.graph.size)
    for position in sorted(positions, key=levels.__getitem__):
        plan.sites[position] = pick(position)


def _random(plan: Plan, positions: list[int]) -> None:
    """The same for the same workflow, so that `covey plan` shows what `covey run` will do."""
    choice = Random(0).choice
    for position in positions:
        plan.sites[position] = choice(list(plan.bindings[position].templates))


def _group(plan: Plan, positions: list[int]) -> None:
    groups: dict[str, list[int]] = {}
    for position in positions:
        groups.setdefault(plan.tag(position, "group") or plan.tag(position, "label"), []).append(position)
    _late(plan, groups.pop("", []))
    given: Counter[str] = Counter()
    for name, members in groups.items():
        site = min(common_sites(plan, members, f'group "{name}"'), key=given.__getitem__)
        given[site] += len(members)
        for position in members:
            plan.sites[position] = site


def common_sites(plan: Plan, members: list[int], what: str) -> list[str]:
    sites = list(plan.bindings[members[0]].templates)
    for position in members:
        if not (sites := [site for site in sites if site in plan.bindings[position].templates]):
            where = plan.workflow.where(plan.workflow.tasks[position])
            raise InputError(f"{where}: no one site can run all tasks of the {what}; split it")
    return sites


def _heft(plan: Plan, positions: list[int]) -> None:
    """The task with the longest way to go is placed first, at the site where it would end first."""
    graph, sites = plan.graph, {site.name: site for site in plan.choices.sites}
    costs: dict[int, dict[str, float]] = {}
    for position in positions:
        costs[position] = {}
        for name in plan.bindings[position].templates.keys() & sites.keys():
            runtime = plan.runtime(position, name)
            costs[position][name] = (1.0 if runtime is None else runtime) / sites[name].speed
    means = [sum(each.values()) / len(each) if (each := costs.get(node)) else 0 for node in range(graph.size)]
    ranks = longest_paths(graph.children, graph.order[::-1], means)
    free = {name: [0.0] * min(site.cores, graph.size) for name, site in sites.items()}  # when each core is
    ends = [0.0] * len(graph.parents)
    for _, _, node in sorted(zip((-ranks[node] for node in graph.order), count(), graph.order)):
        ready = ends[node] = max(map(ends.__getitem__, graph.parents[node]), default=0.0)
        options = []
        for name, cost in costs.get(node, {}).items():
            needs = plan.bindings[node].templates[name].needs
            width = min(needs.cores * (needs.ranks or 1), len(free[name]))
            start = free[name][0] if width == 1 else heapq.nsmallest(width, free[name])[-1]
            options.append((max(start, ready) + _transfer_time(plan, node, name) + cost, name, width))
        if options:
            ends[node], plan.sites[node], width = min(options)
            for _ in range(width):
                heapq.heapreplace(free[plan.sites[node]], ends[node])


def _transfer_time(plan: Plan, position: int, site: str) -> float:
    if not plan.workflow.sizes:
        return 0.0
    size, here = 0.0, plan.places[site]
    for name in plan.workflow.tasks[position].inputs:
        origin = plan.sites[plan.graph.producers.get(name, position)] or site
        if origin != site and (here.private or plan.places[origin].folder != here.folder):
            size += plan.workflow.sizes.get(name, 0)
    return size / _BANDWIDTH


_SELECTORS: dict[str, Callable[[Plan, list[int]], None]] = {
    "late": _late,
    "random": _random,
    "round-robin": _round_robin,
    "group": _group,
    "heft": _heft,
}


def _import(spec: str) -> Callable[[Plan, list[int]], None]:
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
            task, sites = plan.workflow.tasks[position], list(plan.bindings[position].templates)
            files = tuple(task.inputs), tuple(task.outputs)
            candidate = Candidate(task.id, task.name, plan.tag(position, "label"), *files, plan.runtime(position))
            try:
                site = choose(candidate, sites.copy())
            except Exception as error:
                raise InputError(f"--select: {spec} raised {error!r} for {task.label}") from None
            if site is not None and site not in sites:
                raise InputError(
                    f"--select: {spec} gave {site!r} for {task.label}, which can run at {', '.join(sites)}"
                )
            plan.sites[position] = site or ""
        _late(plan, [position for position in positions if not plan.sites[position]])

    return select
