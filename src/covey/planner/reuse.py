"""The first step: which tasks need not run.

1. From the last task up, as Pegasus does: drop those whose outputs the replica catalog lists, and then those that
   only they needed.
2. From the first task down: one that differs from its record has changed, and so has all that depends on it.
3. From the last task up: an unchanged task runs if a file of its is gone that the user or a running task needs.
"""

import os

from covey.files.catalog import CatalogRecord, subworkflow_key
from covey.planner.file_locations import FileLocations
from covey.planner.identities import Identities
from covey.planner.plan_state import Plan

_NEW = "it has not run before"


def reuse(plan: Plan, identities: Identities, replicas: FileLocations) -> None:
    size = plan.graph.size
    plan.runs, plan.since = [True] * size, [plan.time] * len(plan.graph.parents)
    plan.reasons = ["it is replayed" if plan.pretends else "it is forced" if plan.choices.force else _NEW] * size
    if plan.pretends or plan.choices.force:
        return
    steps = _Reuse(plan, identities, replicas)
    if not plan.workflow.catalogs.replicas.keys().isdisjoint(plan.graph.producers):
        steps.drop_supplied()
    if plan.catalog.exists:
        steps.find_changes()
        steps.find_needs()


class _Reuse:
    def __init__(self, plan: Plan, identities: Identities, replicas: FileLocations) -> None:
        self._plan, self._graph, self._tasks = plan, plan.graph, plan.workflow.tasks
        self._identities, self._replicas = identities, replicas

    def drop_supplied(self) -> None:
        plan, graph = self._plan, self._graph
        read = set(plan.choices.kept)
        for position in reversed(graph.order):
            task, children = self._tasks[position], graph.children[position]
            listed = {name for name in task.outputs if name not in task.inputs and self._is_listed(position, name)}
            spare = all(name in listed or (name in task.temporary and name not in read) for name in task.outputs)
            if spare and (listed or (children and plan.supplied.issuperset(children))):
                plan.supplied.add(position)
                plan.runs[position], plan.since[position] = False, 0
                plan.reasons[position] = "the replica catalog has its outputs" if listed else "nothing needs it"
            else:
                read.update(task.inputs)

    def _is_listed(self, position: int, name: str) -> bool:
        """A file that covey made goes by its record, even if the user has listed it since."""
        if not (replicas := self._replicas.listed(name, by_pattern=False)):
            return False
        record = self._plan.catalog.get(self._identities.key(position))
        copy = record and record.outputs.get(os.fsencode(name))
        return not copy or replicas[0].location != self._replicas.target(name) or not self._replicas.has(name, copy)

    def find_changes(self) -> None:
        plan, graph, since = self._plan, self._graph, self._plan.since
        for node in graph.order:
            if node >= graph.size:
                since[node] = max(map(since.__getitem__, graph.parents[node]), default=0)
            elif plan.has_copies(node):
                plan.reasons[node] = "it has copies"
            elif node not in plan.supplied and (record := plan.catalog.get(self._identities.key(node))):
                if reason := self._change(node, record):
                    plan.reasons[node] = reason
                else:
                    plan.records[node], since[node] = record, record.since

    def _change(self, position: int, record: CatalogRecord) -> str | None:
        plan, task = self._plan, self._tasks[position]
        if task.cache is False:
            return "it is not cached"
        if not record.command:
            return "it did not finish"
        if (command := self._identities.command(position)) != record.command:
            same = command.split()[0] == record.command.split()[0]
            return "the tasks before it have changed" if same else "its command has changed"
        if record.installed:
            site, path = record.installed
            found = plan.workflow.catalogs.transformation(task.program)
            if found and site in found[1].sites and found[1].sites[site].location != path:
                return "its program has changed"
        return (
            self._change_above(position, record)
            or self._change_of_inputs(position, record)
            or self._change_of_files(position, record)
        )

    def _change_above(self, position: int, record: CatalogRecord) -> str | None:
        since, node = self._plan.since, position
        while newer := [parent for parent in self._graph.parents[node] if since[parent] > record.plan][:1]:
            if (node := newer[0]) < self._graph.size:
                return f"it depends on {self._tasks[node].name}, which has changed"
        return None

    def _change_of_inputs(self, position: int, record: CatalogRecord) -> str | None:
        task, recorded = self._tasks[position], {os.fsdecode(name): digest for name, digest in record.inputs.items()}
        for name in task.inputs:
            producer = self._graph.producers.get(name)
            if producer is None or producer in self._plan.supplied or (producer == position and not task.template):
                digest = self._replicas.digest(name)
                if digest is None and not self._replicas.sources(name):
                    if name in task.optional and not recorded.get(name):
                        continue
                    return f"its input {name} is missing"
                if digest != recorded.get(name):
                    return f"its input {name} {'has changed' if name in recorded else 'is new'}"
            elif name not in recorded:
                return f"its input {name} is new"
        return next((f"it no longer reads {name}" for name in recorded.keys() - task.inputs), None)

    def _change_of_files(self, position: int, record: CatalogRecord) -> str | None:
        plan, task = self._plan, self._tasks[position]
        if task.kind == "workflow":
            inner = plan.catalog.get(subworkflow_key(self._identities.key(position))) or CatalogRecord()
            for path, digest in inner.inputs.items():
                if plan.catalog.digest(path) != digest:
                    return f"its input {os.fsdecode(path)} has changed"
        # Whoever deletes a result in their own directory wants it made anew, with all that follows from it.
        if not plan.workflow.logical and (name := self._lost(record, set(task.outputs) - task.temporary)):
            return f"its output {name} {'has changed' if os.path.exists(name) else 'is gone'}"
        return None

    def _lost(self, record: CatalogRecord, names: set[str]) -> str | None:
        copies = ((os.fsdecode(name), copy) for name, copy in record.outputs.items())
        return next((name for name, copy in copies if name in names and not self._replicas.has(name, copy)), None)

    def find_needs(self) -> None:
        plan, graph = self._plan, self._graph
        read, awaited = set(plan.choices.kept), set[int]()
        for node in reversed(graph.order):
            if record := plan.records.get(node):
                reason = self._need(node, record, read, node in awaited)
                plan.runs[node] = reason is not None
                plan.reasons[node] = reason or ("it is up to date" if self._is_cached(node) else "nothing needs it")
            if plan.runs[node] if node < graph.size else node in awaited:
                awaited.update(graph.parents[node])
                read.update(self._tasks[node].inputs if node < graph.size else ())

    def _is_cached(self, position: int) -> bool:
        return bool(self._tasks[position].cache or self._tasks[position].outputs)

    def _need(self, position: int, record: CatalogRecord, read: set[str], awaited: bool) -> str | None:
        task = self._tasks[position]
        if not self._is_cached(position):
            return "it declares no outputs" if awaited or not self._graph.children[position] else None
        names = read & task.temporary
        if self._plan.workflow.logical:
            names |= set(task.outputs) - task.temporary
        name = self._lost(record, names) if names else None
        return name and f"its output {name} is gone{', and is needed' if name in task.temporary else ''}"
