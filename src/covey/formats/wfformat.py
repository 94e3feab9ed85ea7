"""WfCommons's WfFormat, versions 1.0 to 1.5: the record of a workflow that has run."""

import re
from typing import Any

import msgspec

from covey.formats.abstract_workflow import Workflow, WorkflowTask, amount
from covey.formats.pegasus_catalogs import program_name
from covey.model.errors import InputError

_Number = float | str | None


class _Part(msgspec.Struct, rename="camel", gc=False):
    """Holds the fields of every version. Each file fills those of its own."""


class _File(_Part):
    id: str = ""
    name: str = ""
    link: str = ""
    size: _Number = None
    size_in_bytes: _Number = None


class _Command(_Part):
    program: str | None = None
    arguments: list[Any] | None = None


class _Task(_Part):
    id: str | int | None = None
    name: str = ""
    category: str | None = None
    parents: list[str | int] | None = None
    children: list[str | int] | None = None
    files: list[_File] | None = None
    input_files: list[str] | None = None
    output_files: list[str] | None = None
    runtime: _Number = None
    runtime_in_seconds: _Number = None
    command: _Command | None = None
    arguments: list[Any] | None = None
    cores: _Number = None
    core_count: _Number = None


class _Tasks(_Part):
    tasks: list[_Task] = []
    files: list[_File] = []


class _Workflow(_Part):
    jobs: list[_Task] = []
    tasks: list[_Task] = []
    specification: _Tasks | None = None
    execution: _Tasks | None = None


class _System(_Part):
    name: str | None = None


class _Instance(_Part):
    workflow: _Workflow
    name: str = ""
    schema_version: str | float = "1.0"
    wms: _System | None = None
    runtime_system: _System | None = None


def read_wfformat(document: Any, file: str, text: str) -> Workflow:
    try:
        instance = msgspec.convert(document, _Instance)
    except msgspec.ValidationError as error:
        raise InputError(f"{file}:1: not valid WfFormat ({error})") from None
    if not str(instance.schema_version).startswith("1."):
        raise InputError(f"{file}:1: this is WfFormat {instance.schema_version}, and covey reads 1.0 to 1.5")
    body, workflow = instance.workflow, Workflow(file, instance.name, logical=True, text=text)
    system = instance.runtime_system or instance.wms
    is_shell = bool(system and (system.name or "").lower() in ("makeflow", "nextflow"))
    if body.specification:
        entries = body.specification.tasks
        runs = {str(run.id): run for run in body.execution.tasks} if body.execution else {}
        workflow.sizes = {each.id: amount(each.size_in_bytes) or 0 for each in body.specification.files}
        ids = [entry.name if entry.id is None else str(entry.id) for entry in entries]
    else:
        entries, runs = body.tasks or body.jobs, {}
        ids = [entry.name for entry in entries]
        if len(set(ids)) < len(ids):
            ids = [entry.name if entry.id is None else str(entry.id) for entry in entries]
    workflow.tasks = [_task(id, e, runs.get(id, e), is_shell, workflow) for id, e in zip(ids, entries, strict=True)]
    _link(workflow, entries)
    return workflow


def _task(id: str, entry: _Task, run: _Task, is_shell: bool, workflow: Workflow) -> WorkflowTask:
    name = entry.category or re.sub(r"_(?:ID)?\d+$", "", entry.name or id)
    task = WorkflowTask(id, id, name, 0, entry.input_files or [], entry.output_files or [], [], cache=True)
    if not id:
        raise InputError(f'{workflow.file}:1: a task has neither "id" nor "name"; give it one')
    for file in entry.files or ():
        if file.link.lower() not in ("input", "output"):
            raise InputError(f'{workflow.where(task)}: the "link" of each file of {id} must be input or output')
        (task.inputs if file.link.lower() == "input" else task.outputs).append(file.name or file.id)
        workflow.sizes[file.name or file.id] = amount(file.size_in_bytes or file.size) or 0
    task.runtime = workflow.seconds(run.runtime if run.runtime_in_seconds is None else run.runtime_in_seconds)
    if (cores := amount(run.core_count or run.cores) or 1) >= 2:
        task.profiles = {"pegasus.cores": str(int(cores))}
    program = (run.command and run.command.program) or name
    task.arguments = " ".join(map(str, (run.command and run.command.arguments) or run.arguments or ()))
    if is_shell:  # Makeflow's arguments are the whole line, and Nextflow's program is a script.
        task.kind, task.program, task.arguments = "script", task.arguments or program, ""
    else:
        task.program = program_name(None, program, None)
    return task


def _link(workflow: Workflow, entries: list[_Task]) -> None:
    tasks, positions = workflow.tasks, workflow.positions()
    for position, entry in enumerate(entries):  # Files name their tasks in either way, whatever their version says.
        positions.setdefault(entry.name, position)
        positions.setdefault(str(entry.id), position)
    for position, entry in enumerate(entries):
        try:
            tasks[position].parents += [positions[str(parent)] for parent in entry.parents or ()]
            for child in entry.children or ():
                tasks[positions[str(child)]].parents.append(position)
        except KeyError as error:
            task = tasks[position]
            raise InputError(f'{workflow.where(task)}: {task.id} names "{error.args[0]}", which is no task') from None
