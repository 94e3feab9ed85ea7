"""The abstract workflow that every format is read into: tasks, the files that they use, and declared edges."""

import json
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

from covey.formats.pegasus_catalogs import Catalogs, Profiles
from covey.formats.sources import line_at
from covey.model.commands import name_of, params_of
from covey.model.errors import InputError
from covey.model.task_spec import Block, Submission, Template
from covey.stored import stored_name

Streams = tuple[str | None, str | None, str | None]


@stored_name
class WorkflowTask(Struct, gc=False):
    id: str
    label: str  # what listings call it
    name: str  # of its transformation or step
    line: int
    inputs: list[str]
    outputs: list[str]
    parents: list[int]  # as declared: positions among the tasks, and then among the barriers
    runtime: float | None = None
    temporary: set[str] = set()  # outputs that nobody wants once they have been read
    optional: tuple[str, ...] = ()
    profiles: Profiles | None = None
    cache: bool | None = None  # None: if it has outputs

    # In covey's own formats, the command is known.
    template: Template | None = None
    values: list[bytes] | None = None

    # In the others, it is looked up.
    kind: Literal["program", "script", "workflow", "dag"] = "program"
    program: str = ""  # `namespace::name:version`, a shell script, or a sub-workflow's file
    arguments: str = ""  # quoted as for a shell
    streams: Streams = (None, None, None)
    checkpoints: tuple[str, ...] = ()
    requires: tuple[str, ...] = ()  # other transformations that it calls


@dataclass
class Workflow:
    file: str
    name: str
    logical: bool  # its files have logical names, and live in scratch folders; otherwise they are paths
    tasks: list[WorkflowTask] = field(default_factory=list)
    barriers: list[range] = field(default_factory=list)  # each stands for the end of all these tasks
    conditional: set[int] = field(default_factory=set)  # barriers that tasks wait for by a condition of their own
    catalogs: Catalogs = field(default_factory=Catalogs)
    profiles: Profiles = field(default_factory=dict)
    sizes: dict[str, float] = field(default_factory=dict)
    text: str = ""  # of JSON, whose parser gives no lines

    def where(self, task: WorkflowTask) -> str:
        line = task.line or line_at(self.text, max(0, self.text.find(json.dumps(task.id, ensure_ascii=False))))
        return f"{self.file}:{line}"

    def seconds(self, value: object) -> float | None:
        """A recorded runtime."""
        if (seconds := amount(value)) is None and value not in (None, ""):
            self.catalogs.ignored[f'the runtime "{str(value)[:60]}"'] = None
        return seconds

    def positions(self) -> dict[str, int]:
        """Each task's, by its id."""
        if not self.tasks:
            raise InputError(f"{self.file}:1: the workflow has no task; add one")
        found: dict[str, int] = {}
        for position, task in enumerate(self.tasks):
            if (first := found.setdefault(task.id, position)) != position:
                raise InputError(
                    f'{self.where(task)}: the id "{task.id}" is taken by {self.where(self.tasks[first])}; '
                    "give each task its own"
                )
        return found


def amount(value: object) -> float | None:
    """A recorded runtime or size. Generators have written negative ones."""
    try:
        number = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return None
    return max(0.0, number) if abs(number) < 1e18 else None


def of_commands(file: str, submitted: list[Submission]) -> Workflow:
    """A list of commands, as a workflow with no edge."""
    workflow = Workflow(file, file, logical=False)
    for each in submitted:
        block = Block(each.template, 1, each.count, each.args, each.index)
        for offset in range(each.count):
            label, template = name_of(block, offset), each.template
            task = WorkflowTask(label, label, "commands", 1, [], [], [], template.estimate)
            task.template, task.values = template, params_of(block, offset)
            workflow.tasks.append(task)
    return workflow
