"""The abstract workflow that every format is read into: tasks, the files that they use, and declared edges."""

import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from msgspec import Struct

from covey.formats.pegasus_catalogs import Catalogs, Profiles
from covey.formats.text_input import line_at
from covey.model.commands import name_of, params_of
from covey.model.errors import InputError
from covey.model.task_spec import Block, Submission, Template
from covey.stored import stored_name

Streams = tuple[str | None, str | None, str | None]
"""The files for a task's standard input, output and error."""

TaskKind = Literal["program", "script", "workflow", "dag"]

_LARGEST_AMOUNT = 1e18


@stored_name
class WorkflowTask(Struct, gc=False):
    """One task of a workflow, before planning. Catalogs hold pickles of it: keep its fields' names and order."""

    id: str
    label: str  # What listings call it.
    name: str  # The name of its transformation or step.
    line: int  # It is 0 in JSON, whose parser gives no lines.
    inputs: list[str]
    outputs: list[str]
    parents: list[int]  # The declared ones, numbered through the tasks and then through the barriers.
    runtime: float | None = None
    temporary: set[str] = set()  # The outputs that nobody wants once they have been read.
    optional: tuple[str, ...] = ()  # The inputs and outputs that need not exist.
    profiles: Profiles | None = None
    cache: bool | None = None  # With None, it is cached if it has outputs.

    # In covey's own formats, the command is known.
    template: Template | None = None
    values: list[bytes] | None = None  # Its params.

    # In the others, it is looked up.
    kind: TaskKind = "program"
    program: str = ""  # By its kind: `namespace::name:version`, a shell script, or a sub-workflow's file.
    arguments: str = ""  # They are quoted as for a shell.
    streams: Streams = (None, None, None)
    checkpoints: tuple[str, ...] = ()  # The outputs that its next attempt reads.
    requires: tuple[str, ...] = ()  # The other transformations that it calls.


class OpenGlob(NamedTuple):
    """A step whose `glob` waits for tasks that write files without naming them."""

    step: str
    writers: list[int]  # The positions of those tasks.
    remembered: Callable[[str], list[str] | None]  # Gives the files that it once found in this version of their work.


class UnreadSteps(Protocol):
    """The steps of a workflow whose tasks are not known yet, because of an `OpenGlob`."""

    source: tuple[str, str, dict[str, list[str]]]  # The file's text, its path, and what `--set` gave.

    @property
    def names(self) -> list[str]: ...

    def open_globs(self) -> list[OpenGlob]: ...

    def may_write(self, name: str) -> bool:
        """Return whether one of them may have this file as an output, or a file in it, or a folder that holds it."""

    def with_globs(self, versions: dict[str, str]) -> "Workflow":
        """Return the workflow after these steps have looked for their files, given their writers' version."""


@dataclass
class Workflow:
    """A workflow as its file gives it, in any format."""

    file: str
    name: str
    logical: bool  # Its files have logical names, and live in scratch folders. Otherwise they are paths.
    tasks: list[WorkflowTask] = field(default_factory=list)
    barriers: list[range] = field(default_factory=list)  # Each stands for the end of all the tasks in its range.
    conditional: set[int] = field(default_factory=set)  # The barriers that tasks wait for by a start condition.
    catalogs: Catalogs = field(default_factory=Catalogs)
    profiles: Profiles = field(default_factory=dict)
    sizes: dict[str, float] = field(default_factory=dict)  # The recorded sizes of files, in bytes.
    unregistered: set[str] = field(default_factory=set)  # The outputs that are not for the user's replica catalog.
    isolates_jobs: bool = False  # Unless a profile says otherwise, each job has a folder of its own.
    text: str = ""  # A JSON file's text, in which `where` searches for a task.

    # Only covey's own YAML has these.
    urls: dict[str, str] = field(default_factory=dict)  # By the name of the local copy.
    show_command: dict[str, Callable[[list[bytes]], str]] = field(default_factory=dict)  # By step, given the params.
    listings: dict[str, list[str]] = field(default_factory=dict)  # What each glob has found, by its catalog key.
    notes: list[str] = field(default_factory=list)
    unread: UnreadSteps | None = None

    def where(self, task: WorkflowTask) -> str:
        """Return the `file:line` at which a task is defined."""
        line = task.line
        if not line:
            offset = self.text.find(json.dumps(task.id, ensure_ascii=False))
            line = line_at(self.text, max(0, offset))
        return f"{self.file}:{line}"

    def parse_runtime(self, value: object) -> float | None:
        """Return the seconds in a recorded runtime. One that is no number is noted as ignored."""
        seconds = parse_amount(value)
        if seconds is None and value not in (None, ""):
            self.catalogs.ignored[f'the runtime "{str(value)[:60]}"'] = None
        return seconds

    def positions_by_id(self) -> dict[str, int]:
        """Return each task's position by its id. Refuse a workflow that has no task, or uses an id twice."""
        if not self.tasks:
            raise InputError(f"{self.file}:1: the workflow has no task; add one")
        positions: dict[str, int] = {}
        for position, task in enumerate(self.tasks):
            first = positions.setdefault(task.id, position)
            if first != position:
                raise InputError(
                    f'{self.where(task)}: the id "{task.id}" is taken by {self.where(self.tasks[first])}; '
                    "give each task its own"
                )
        return positions


def parse_amount(value: object) -> float | None:
    """Return a recorded runtime or size, or None if it is no number. Generators write negative ones, which give 0."""
    try:
        number = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return None
    return max(0.0, number) if abs(number) < _LARGEST_AMOUNT else None


def split_arguments(text: str) -> list[str]:
    """Split a task's arguments as a shell would. Raise ValueError if a quote is not closed."""
    if "'" in text or '"' in text or "\\" in text:
        return shlex.split(text)
    return text.split()  # This is many times as fast.


def workflow_of_commands(file: str, submissions: list[Submission]) -> Workflow:
    """Return a list of commands as a workflow with no edges."""
    workflow = Workflow(file, file, logical=False)
    for submission in submissions:
        template = submission.template
        block = Block(template, 1, submission.count, submission.args, submission.index)
        for offset in range(submission.count):
            label = name_of(block, offset)
            task = WorkflowTask(label, label, "commands", line=1, inputs=[], outputs=[], parents=[])
            task.runtime = template.estimate
            task.template = template
            task.values = params_of(block, offset)
            workflow.tasks.append(task)
    return workflow
