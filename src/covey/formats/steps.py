"""The steps of covey's YAML, and the two things that they become: submissions, or an abstract workflow."""

import os
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import TYPE_CHECKING

from covey.formats.batches import batches
from covey.model.commands import fill, pack_params
from covey.model.errors import InputError
from covey.model.id_ranges import merge_spans
from covey.model.task_spec import Command, Pattern, Submission, Template

if TYPE_CHECKING:
    from covey.formats.abstract_workflow import Workflow


@dataclass
class Step:
    """Tasks with one template. Tasks are numbered from 0 through all the steps of a workflow."""

    name: str
    file: str
    line: int
    template: Template
    first: int
    rows: list[list[bytes]]  # the values of each task
    after: list[str]
    inputs: list[Pattern]
    outputs: list[Pattern]
    temporary: list[Pattern]
    label: Pattern  # that its tasks are clustered or placed by
    cache: bool | None
    watched: list[str] = field(default_factory=list)  # steps that it depends on by one of Slurm's kinds

    @property
    def end(self) -> int:
        return self.first + len(self.rows)

    @property
    def needs_planning(self) -> bool:
        return bool(self.inputs or self.outputs or self.temporary or self.cache)


def refuse_cycles(steps: dict[str, Step]) -> None:
    try:
        TopologicalSorter({name: step.after + step.watched for name, step in steps.items()}).prepare()
    except CycleError as error:
        path = error.args[1][:0:-1]
        start = path.index(min(path, key=lambda name: steps[name].first))
        step, names = steps[path[start]], " -> ".join(path[start:] + path[: start + 1])
        raise InputError(
            f'{step.file}:{step.line}: a cycle, in which each waits for the next: {names}; remove an entry of "after"'
        ) from None


def submissions(steps: dict[str, Step]) -> list[Submission]:
    tasks = []
    for step in steps.values():
        spans = merge_spans((steps[name].first, steps[name].end) for name in step.after)
        after = tuple((-1 - first, end - first) for first, end in spans)
        tasks += batches(step.template, list(map(pack_params, step.rows)), after)
    return tasks


def abstract(steps: dict[str, Step], file: str) -> "Workflow":
    from covey.formats.abstract_workflow import Workflow, WorkflowTask

    workflow = Workflow(file, os.path.basename(file), logical=False)
    count = sum(len(step.rows) for step in steps.values())
    barriers: dict[tuple[str, bool], int] = {}
    here = os.path.join(os.getcwdb(), b"")

    def paths(patterns: list[Pattern], folder: bytes, values: list[bytes]) -> list[str]:
        """As seen from here."""
        whole = [os.path.normpath(os.path.join(folder, fill(pattern, values))) for pattern in patterns]
        return [path.removeprefix(here).decode(errors="surrogateescape") for path in whole]

    for step in steps.values():
        template, command = step.template, step.template.work
        assert isinstance(command, Command)
        waits = [*((name, False) for name in step.after), *((name, True) for name in step.watched)]
        parents = [barriers.setdefault(wait, count + len(barriers)) for wait in dict.fromkeys(waits)]
        shared = os.path.join(here, template.cwd or b"")
        for values in step.rows:
            folder = os.path.join(shared, fill(command.cwd, values)) if command.cwd else shared
            label = fill(command.label, values).decode(errors="replace")
            inputs, outputs = paths(step.inputs, folder, values), paths(step.outputs, folder, values)
            task = WorkflowTask(label, label, step.name, step.line, inputs, outputs, parents, template.estimate)
            task.template, task.values, task.cache = template, values, step.cache
            if step.temporary:
                temporary = paths(step.temporary, folder, values)
                task.temporary.update(temporary)
                outputs += temporary
            if step.label:
                task.profiles = {"pegasus.label": fill(step.label, values).decode(errors="replace")}
            workflow.tasks.append(task)
    workflow.barriers = [range(steps[name].first, steps[name].end) for name, _ in barriers]
    workflow.conditional = {node for (_, watched), node in barriers.items() if watched}
    return workflow
