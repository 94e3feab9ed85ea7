"""The fourth step: the data tasks that move files in, between sites and out, and clear them away.

A task fetches by itself any input that is not in its folder. So a file that a data task puts at the wrong site, as
happens when sites are bound late, costs one more copy and nothing else.
"""

import os

from covey.model.file_ops import FetchInput, FileOp, InputFile, RemoveFile, StageIn, StageOut
from covey.planner.file_locations import FileLocations
from covey.planner.identities import Identities
from covey.planner.plan_state import DataTask, Plan


def origin_of(plan: Plan, identities: Identities, name: str, reader: int | None = None) -> InputFile:
    """A file, with the key of the record that says where it is."""
    producer = plan.graph.producers.get(name)
    if producer is None or producer == reader or producer in plan.supplied:
        logical = plan.workflow.logical
        return InputFile(os.fsencode(name), identities.staged_key(name) if logical else "", staged=logical)
    return InputFile(os.fsencode(name), identities.key(producer), name in plan.workflow.tasks[producer].optional)


def is_external(plan: Plan, name: str, reader: int) -> bool:
    producer = plan.graph.producers.get(name, reader)
    return producer == reader or producer in plan.supplied


def add_data_tasks(plan: Plan, identities: Identities, replicas: FileLocations) -> None:
    if plan.pretends or not (plan.workflow.logical or any(task.temporary for task in plan.workflow.tasks)):
        return
    staging = _Staging(plan, identities, replicas)
    running = [job for job, members in enumerate(plan.jobs) if plan.runs[members[0]]]
    for job in running:
        staging.supply(job)
    if plan.workflow.logical:
        for job in range(len(plan.jobs)):
            staging.deliver(job)
    staging.clear()


class _Staging:
    def __init__(self, plan: Plan, identities: Identities, replicas: FileLocations) -> None:
        self._plan, self._identities, self._replicas = plan, identities, replicas
        self._tasks = plan.workflow.tasks
        self._users: dict[str, list[int]] = {}  # the jobs and data tasks that need each file in a folder
        self._staged: dict[str, tuple[int, str]] = {}  # the data task that brings each input in, and its site
        self._moved: dict[tuple[str, str], int] = {}

    def _add(self, verb: str, names: list[str], site: str, chores: list[FileOp], after: list[int]) -> int:
        more = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
        self._plan.data.append(DataTask(f"{verb} {names[0]}{more}", site, chores, after))
        return len(self._plan.jobs) + len(self._plan.data) - 1

    def _origin(self, name: str, reader: int | None = None) -> InputFile:
        return origin_of(self._plan, self._identities, name, reader)

    def supply(self, job: int) -> None:
        plan, logical = self._plan, self._plan.workflow.logical
        site, inputs = plan.sites[plan.jobs[job][0]], dict[str, int]()
        for position in plan.jobs[job]:
            task = self._tasks[position]
            for name in (*task.inputs, *task.outputs):
                self._users.setdefault(name, []).append(job)
            inputs |= dict.fromkeys(task.inputs, position)
        if not logical:
            return
        external = [name for name, reader in inputs.items() if is_external(plan, name, reader)]
        if waits := [*self._stage_in(external, site), *self._move(inputs, site)]:
            plan.waits[job] = waits

    def _stage_in(self, names: list[str], site: str) -> set[int]:
        """Files on another site's own disk can be read only there."""
        groups: dict[str, list[str]] = {}
        for name in names:
            if name not in self._staged and (sources := self._replicas.sources(name)):
                far = "://" not in sources[0].location and not os.path.exists(sources[0].location)
                groups.setdefault(sources[0].site if far else site, []).append(name)
        for at, group in groups.items():
            number = self._add("stage-in", group, at, list(map(self._fetch, group)), [])
            self._staged |= dict.fromkeys(group, (number, at))
        return {self._staged[name][0] for name in names if name in self._staged}

    def _fetch(self, name: str) -> FileOp:
        sources = [os.fsencode(each.location) for each in self._replicas.sources(name)]
        sha256, key = self._plan.workflow.catalogs.checksums.get(name, ""), self._identities.staged_key(name)
        return StageIn(os.fsencode(name), key, sources, sha256, name in self._plan.executables)

    def _move(self, inputs: dict[str, int], site: str) -> set[int]:
        plan = self._plan
        if site not in plan.places:
            return set()
        here = plan.places[site]
        groups: dict[int, list[str]] = {}
        for name, reader in inputs.items():
            if is_external(plan, name, reader):
                source, at = self._staged.get(name, (0, site))
            else:
                source, at = plan.job_of[plan.graph.producers[name]], plan.sites[plan.graph.producers[name]]
            there = plan.places.get(at, here)
            if there is not here and (there.folder != here.folder or here.private) and (name, site) not in self._moved:
                groups.setdefault(source, []).append(name)
        for source, names in groups.items():
            chores: list[FileOp] = [FetchInput(self._origin(name, inputs[name])) for name in names]
            number = self._add("transfer", names, site, chores, [source])
            self._moved |= {(name, site): number for name in names}
        return {self._moved[name, site] for name in inputs if (name, site) in self._moved}

    def deliver(self, job: int) -> None:
        plan, first = self._plan, self._plan.jobs[job][0]
        names = [name for position in plan.jobs[job] for name in self._undelivered(position)]
        if first in plan.supplied:
            after = self._stage_in([*names, *plan.choices.kept.intersection(self._tasks[first].outputs)], "")
        else:
            after = {job}
        if names:
            chores: list[FileOp] = [
                StageOut(self._origin(name), os.fsencode(self._replicas.target(name))) for name in names
            ]
            number = self._add("stage-out", names, plan.sites[first], chores, list(after))
            for name in names:
                self._users.setdefault(name, []).append(number)

    def _undelivered(self, position: int) -> list[str]:
        plan, task, replicas = self._plan, self._tasks[position], self._replicas
        names = [name for name in dict.fromkeys(task.outputs) if name not in task.temporary]
        if plan.runs[position]:
            return names
        if position in plan.supplied:
            return [name for name in names if not replicas.is_delivered(name, replicas.digest(name))]
        copies = {name: plan.records[position].outputs.get(os.fsencode(name)) for name in names}
        return [name for name, copy in copies.items() if copy and not replicas.is_delivered(name, copy.sha256)]

    def clear(self) -> None:
        """A file that has one last user is removed by it. Others get a data task for each set of users."""
        plan, groups = self._plan, dict[tuple[int, ...], list[str]]()
        passing = None if plan.workflow.logical else {name for task in self._tasks for name in task.temporary}
        for name, users in self._users.items():
            if (passing is None or name in passing) and name not in plan.choices.kept:
                producer = plan.graph.producers.get(name)
                last = set(users) - {plan.job_of[producer]} if producer is not None else set(users)
                groups.setdefault(tuple(sorted(last or users[:1])), []).append(name)
        for after, names in groups.items():
            chores: list[FileOp] = [RemoveFile(self._origin(name)) for name in names]
            if len(after) > 1 or (after[0] < len(plan.jobs) and plan.has_copies(plan.jobs[after[0]][0])):
                self._add("clean-up", names, "", chores, list(after))
            elif after[0] < len(plan.jobs):
                plan.tails[after[0]] = chores
            else:
                plan.data[after[0] - len(plan.jobs)].chores += chores
