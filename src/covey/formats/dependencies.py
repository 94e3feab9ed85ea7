"""From steps and the edges between their tasks to submissions, each of which waits for one set of tasks."""

from bisect import bisect_right
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import groupby

from covey.formats.batches import batches
from covey.formats.steps import Step
from covey.model.commands import pack_values
from covey.model.errors import InputError
from covey.model.tasks import Span, Tasks


@dataclass
class _Group:
    """Neighbours in a step that wait for the same tasks, so that a cycle of groups is a cycle of tasks."""

    step: Step
    first: int
    count: int
    producers: list[int]


def link(steps: list[Step], edges: dict[int, list[int]]) -> list[Tasks]:
    spans = {step.name: (step.first, step.first + len(step.rows)) for step in steps}
    waits = {step.name: _merged([spans[name] for name in step.after]) for step in steps}
    groups = [group for step in steps for group in _groups(step, waits[step.name], edges)]
    _refuse_cycles(groups)
    tasks: list[Tasks] = []
    for group in groups:
        step, skip = group.step, group.first - group.step.first
        waited = _merged(waits[step.name] + [(task, task + 1) for task in group.producers])
        after = tuple((-1 - first, end - first) for first, end in waited)
        tasks += batches(step.template, list(map(pack_values, step.rows[skip : skip + group.count])), after)
    return tasks


def _groups(step: Step, waited: list[Span], edges: dict[int, list[int]]) -> list[_Group]:
    def producers(task: int) -> list[int]:
        # What `after` covers already is no reason to split the step.
        others = set(edges.get(task, ()))
        return sorted(other for other in others if not any(first <= other < end for first, end in waited))

    if not step.inputs:
        return [_Group(step, step.first, len(step.rows), [])]
    groups = []
    for others, members in groupby(range(step.first, step.first + len(step.rows)), producers):
        tasks = list(members)
        groups.append(_Group(step, tasks[0], len(tasks), others))
    return groups


def _merged(spans: list[Span]) -> list[Span]:
    merged: list[Span] = []
    for first, end in sorted(set(spans)):
        if merged and merged[-1][1] == first:
            first = merged.pop()[0]
        merged.append((first, end))
    return merged


def _refuse_cycles(groups: list[_Group]) -> None:
    """A step's name stands for the end of all its groups, which keeps `after` to one edge for each."""
    firsts = [group.first for group in groups]
    graph: TopologicalSorter[int | str] = TopologicalSorter()
    for number, group in enumerate(groups):
        graph.add(number, *group.step.after, *{bisect_right(firsts, task) - 1 for task in group.producers})
        graph.add(group.step.name, number)
    try:
        graph.prepare()
    except CycleError as error:
        path = [groups[node] for node in reversed(error.args[1][1:]) if isinstance(node, int)]
        start = min(range(len(path)), key=lambda at: path[at].first)
        path = path[start:] + path[: start + 1]
        names = (
            group.step.name if group.count == len(group.step.rows) else group.step.label(group.first) for group in path
        )
        raise InputError(
            f"{path[0].step.where}: a cycle, in which each waits for the next: {' -> '.join(names)}; "
            'remove an entry of "after" or "inputs"'
        ) from None
