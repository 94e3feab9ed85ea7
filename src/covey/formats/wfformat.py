"""The reader of WfCommons's WfFormat, versions 1.0 to 1.5, which is the record of a workflow that has run."""

import re
from typing import Any

import msgspec

from covey.formats.abstract_workflow import Workflow, WorkflowTask, parse_amount
from covey.formats.pegasus_catalogs import program_name
from covey.model.errors import InputError

_Number = float | str | None


class _Part(msgspec.Struct, rename="camel", gc=False):
    """An object in the JSON. It has the fields of every version, and each file fills those of its own."""


class _File(_Part):
    """A file, as a task or the specification lists it."""

    id: str = ""
    name: str = ""
    link: str = ""
    size: _Number = None
    size_in_bytes: _Number = None


class _Command(_Part):
    """The program and the arguments with which a task ran."""

    program: str | None = None
    arguments: list[Any] | None = None


class _Task(_Part):
    """A task. From version 1.5 on, it has one entry in the specification and one in the execution."""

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
    """The specification or the execution of a workflow."""

    tasks: list[_Task] = []
    files: list[_File] = []


class _Workflow(_Part):
    """The value of the key "workflow". Each version puts the tasks under one of these keys."""

    jobs: list[_Task] = []
    tasks: list[_Task] = []
    specification: _Tasks | None = None
    execution: _Tasks | None = None


class _System(_Part):
    """The workflow system that ran the tasks."""

    name: str | None = None


class _Instance(_Part):
    """The whole document."""

    workflow: _Workflow
    name: str = ""
    schema_version: str | float = "1.0"
    wms: _System | None = None
    runtime_system: _System | None = None


def read_wfformat(document: Any, file: str, text: str) -> Workflow:
    """Return the workflow in a parsed document. Lines are searched for in its `text`."""
    try:
        instance = msgspec.convert(document, _Instance)
    except msgspec.ValidationError as error:
        raise InputError(f"{file}:1: not valid WfFormat ({error})") from None
    if not str(instance.schema_version).startswith("1."):
        raise InputError(f"{file}:1: this is WfFormat {instance.schema_version}, and covey reads 1.0 to 1.5")
    workflow = Workflow(file, instance.name, logical=True, text=text)
    body = instance.workflow
    system = instance.runtime_system or instance.wms or _System()
    runs_scripts = (system.name or "").lower() in ("makeflow", "nextflow")
    executions: dict[str, _Task] = {}
    if body.specification:
        entries = body.specification.tasks
        ids = list(map(_id_or_name, entries))
        workflow.sizes = {each.id: parse_amount(each.size_in_bytes) or 0 for each in body.specification.files}
        if body.execution:
            executions = {str(execution.id): execution for execution in body.execution.tasks}
    else:
        entries = body.tasks or body.jobs
        ids = [entry.name for entry in entries]
        if len(set(ids)) < len(ids):
            ids = list(map(_id_or_name, entries))
    for id, entry in zip(ids, entries, strict=True):
        task = _read_task(id, entry, workflow)
        _add_execution(task, executions.get(id, entry), runs_scripts, workflow)
        workflow.tasks.append(task)
    _add_edges(workflow, entries)
    return workflow


def _id_or_name(entry: _Task) -> str:
    return entry.name if entry.id is None else str(entry.id)


def _read_task(id: str, entry: _Task, workflow: Workflow) -> WorkflowTask:
    """Return a task with its name and files."""
    if not id:
        raise InputError(f'{workflow.file}:1: a task has neither "id" nor "name"; give it one')
    name = entry.category or re.sub(r"_(?:ID)?\d+$", "", entry.name or id)
    inputs, outputs = entry.input_files or [], entry.output_files or []
    task = WorkflowTask(id, id, name, line=0, inputs=inputs, outputs=outputs, parents=[], cache=True)
    for file in entry.files or ():
        file_name = file.name or file.id
        link = file.link.lower()
        if link == "input":
            inputs.append(file_name)
        elif link == "output":
            outputs.append(file_name)
        else:
            raise InputError(f'{workflow.where(task)}: the "link" of each file of {id} must be input or output')
        workflow.sizes[file_name] = parse_amount(file.size_in_bytes or file.size) or 0
    return task


def _add_execution(task: WorkflowTask, execution: _Task, runs_scripts: bool, workflow: Workflow) -> None:
    """Give a task the runtime, the cores and the command with which it ran."""
    runtime = execution.runtime if execution.runtime_in_seconds is None else execution.runtime_in_seconds
    task.runtime = workflow.parse_runtime(runtime)
    cores = int(parse_amount(execution.core_count or execution.cores) or 1)
    if cores > 1:
        task.profiles = {"pegasus.cores": str(cores)}
    command = execution.command or _Command()
    program = command.program or task.name
    arguments = " ".join(map(str, command.arguments or execution.arguments or ()))
    if runs_scripts:  # Makeflow's arguments are the whole line, and Nextflow's program is a script.
        task.kind = "script"
        task.program = arguments or program
    else:
        task.program = program_name(None, program, None)
        task.arguments = arguments


def _add_edges(workflow: Workflow, entries: list[_Task]) -> None:
    tasks = workflow.tasks
    positions = workflow.positions_by_id()
    for position, entry in enumerate(entries):  # Files name their tasks in either way, whatever their version says.
        positions.setdefault(entry.name, position)
        positions.setdefault(str(entry.id), position)
    for position, entry in enumerate(entries):
        task = tasks[position]
        try:
            task.parents += [positions[str(parent)] for parent in entry.parents or ()]
            for child in entry.children or ():
                tasks[positions[str(child)]].parents.append(position)
        except KeyError as error:
            raise InputError(f'{workflow.where(task)}: {task.id} names "{error.args[0]}", which is no task') from None
