"""The steps of covey's YAML, and the two things that they become: submissions, or an abstract workflow."""

import os
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import TYPE_CHECKING

from covey.formats.submission_building import relative_after, split_into_submissions
from covey.model.commands import fill, pack_params
from covey.model.errors import InputError
from covey.model.task_spec import Command, Pattern, Submission, Template

if TYPE_CHECKING:
    from covey.formats.abstract_workflow import Workflow, WorkflowTask


@dataclass
class Step:
    """One entry under `tasks`, whose tasks share a template. Tasks are numbered from 0 through all the steps."""

    name: str
    file: str
    line: int
    template: Template
    first: int  # The number of its first task.
    rows: list[list[bytes]]  # The params of each task.
    inputs: list[Pattern]
    outputs: list[Pattern]
    temporary: list[Pattern]
    label: Pattern  # What its tasks are clustered or placed by.
    cache: bool | None
    after: list[str] = field(default_factory=list)  # The steps that must succeed first.
    conditional_on: list[str] = field(default_factory=list)  # The steps that it depends on by one of Slurm's kinds.

    @property
    def end(self) -> int:
        """The number after that of its last task."""
        return self.first + len(self.rows)

    @property
    def needs_planning(self) -> bool:
        return bool(self.inputs or self.outputs or self.temporary or self.cache)


def refuse_cycles(steps: dict[str, Step]) -> None:
    """Raise an error if steps wait for each other in a circle. It starts with the step that is first in the file."""
    try:
        TopologicalSorter({name: step.after + step.conditional_on for name, step in steps.items()}).prepare()
    except CycleError as error:
        cycle = error.args[1]  # It has parents first, and the same step at both ends.
        path = list(reversed(cycle[1:]))
        step = min((steps[name] for name in path), key=lambda step: step.first)
        start = path.index(step.name)
        names = " -> ".join(path[start:] + path[: start + 1])
        raise InputError(
            f'{step.file}:{step.line}: a cycle, in which each waits for the next: {names}; remove an entry of "after"'
        ) from None


def submissions_of_steps(steps: dict[str, Step]) -> list[Submission]:
    """Return the submissions for steps that need no planning."""
    submissions = []
    for step in steps.values():
        after = relative_after((steps[name].first, steps[name].end) for name in step.after)
        submissions += split_into_submissions(step.template, list(map(pack_params, step.rows)), after)
    return submissions


def workflow_of_steps(steps: dict[str, Step], file: str) -> "Workflow":
    """Return the steps as a workflow, in which a barrier stands for each step that others wait for."""
    from covey.formats.abstract_workflow import Workflow

    workflow = Workflow(file, os.path.basename(file), logical=False)
    task_count = sum(len(step.rows) for step in steps.values())
    barriers: dict[tuple[str, bool], int] = {}

    def barrier_for(name: str, conditional: bool) -> int:
        if (name, conditional) not in barriers:
            node = task_count + len(barriers)
            barriers[name, conditional] = node
            workflow.barriers.append(range(steps[name].first, steps[name].end))
            if conditional:
                workflow.conditional.add(node)
        return barriers[name, conditional]

    for step in steps.values():
        parents = [barrier_for(name, conditional=False) for name in dict.fromkeys(step.after)]
        parents += [barrier_for(name, conditional=True) for name in dict.fromkeys(step.conditional_on)]
        workflow.tasks += _tasks_of_step(step, parents)
    return workflow


def _tasks_of_step(step: Step, parents: list[int]) -> "list[WorkflowTask]":
    from covey.formats.abstract_workflow import WorkflowTask

    template = step.template
    command = template.work
    assert isinstance(command, Command)
    here = os.path.join(os.getcwdb(), b"")
    step_folder = os.path.join(here, template.cwd or b"")

    def paths(patterns: list[Pattern], folder: bytes, params: list[bytes]) -> list[str]:
        """Return a task's paths in normal form. Those below the current directory are relative to it."""
        absolute = [os.path.normpath(os.path.join(folder, fill(pattern, params))) for pattern in patterns]
        return [path.removeprefix(here).decode(errors="surrogateescape") for path in absolute]

    tasks = []
    for params in step.rows:
        folder = os.path.join(step_folder, fill(command.cwd, params)) if command.cwd else step_folder
        label = fill(command.label, params).decode(errors="replace")
        inputs = paths(step.inputs, folder, params)
        outputs = paths(step.outputs, folder, params)
        task = WorkflowTask(label, label, step.name, step.line, inputs, outputs, parents, template.estimate)
        task.template = template
        task.values = params
        task.cache = step.cache
        if step.temporary:
            temporary = paths(step.temporary, folder, params)
            task.temporary.update(temporary)
            task.outputs += temporary
        if step.label:
            task.profiles = {"pegasus.label": fill(step.label, params).decode(errors="replace")}
        tasks.append(task)
    return tasks
