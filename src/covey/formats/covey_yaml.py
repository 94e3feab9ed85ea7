"""The reader of covey's own YAML format, which has named steps under `tasks`. See docs/reference/task-files.md."""

import os
from typing import TYPE_CHECKING

from msgspec.structs import replace

from covey.formats.command_template import CommandTemplate
from covey.formats.covey_yaml_steps import Step, refuse_cycles, submissions_of_steps, workflow_of_steps
from covey.formats.covey_yaml_sweeps import SWEEP_KEYS, Sweep
from covey.formats.placeholders import Parts, Placeholders, mentioned_names, pattern_of
from covey.formats.submission_building import relative_id
from covey.formats.text_input import display_name, located
from covey.formats.yaml_located import Node, compose
from covey.model import limits
from covey.model.errors import InputError, unknown
from covey.model.options import OPTIONS, SOFTWARE_OPTIONS, check_options, with_option
from covey.model.start_conditions import has_kind, with_after
from covey.model.task_spec import Pattern, Submission, Template

if TYPE_CHECKING:
    from covey.formats.abstract_workflow import Workflow

_STEP_KEYS = ("run", *SWEEP_KEYS, "after", "inputs", "outputs", "temporary", "cache", "label", *OPTIONS)
_FOR_EVERY_STEP = ("shell", "strict")
_TOP_KEYS = ("tasks", *_FOR_EVERY_STEP)
_BOOLEANS = {"true": True, "yes": True, "false": False, "no": False}


def read_covey_yaml(text: str, path: str, base: Template, as_workflow: bool) -> "list[Submission] | Workflow":
    """Return a workflow if the file needs planning or `as_workflow` asks for one, and otherwise its submissions."""
    root = compose(text, display_name(path))
    nodes = _step_nodes(root)
    top = root.mapping("the file", "")
    base = _with_options(base, {key: top[key] for key in _FOR_EVERY_STEP if key in top}, Placeholders([]))
    steps: dict[str, Step] = {}
    task_count = 0
    for name, node in nodes.items():
        steps[name] = _read_step(name, node, base, os.path.dirname(path), task_count)
        task_count = steps[name].end
    for name, step in steps.items():
        if after := nodes[name].mapping(name, "").get("after"):
            _read_after(step, after, steps)
    refuse_cycles(steps)
    if as_workflow or any(step.needs_planning for step in steps.values()):
        return workflow_of_steps(steps, display_name(path))
    return submissions_of_steps(steps)


def _step_nodes(root: Node) -> dict[str, Node]:
    top = root.mapping("the file", "tasks:")
    for key, node in top.items():
        if key not in _TOP_KEYS and not node.anchored and not key.startswith("x-"):
            raise node.error(unknown("key", key, _TOP_KEYS))
    tasks = top.get("tasks", root)
    if tasks is root or tasks.null or not tasks.value:
        raise tasks.error('there is nothing to run; write "tasks:", and under it a name and a "run" for each step')
    return tasks.mapping('"tasks"', "simulate: {run: ./sim}")


def _read_step(name: str, node: Node, base: Template, folder: str, first: int) -> Step:
    """Return a step whose tasks are numbered from `first`. Its `after` is read later, when all steps are known."""
    keys = _step_keys(name, node)
    run = keys["run"]
    command = _read_command(run)
    sweep = Sweep(keys, folder, mentioned_names(command))
    placeholders = Placeholders(sweep.names, sweep.origin)
    for column in sweep.listed_columns:
        placeholders.use(column)  # A sweep's names tell its tasks apart, even if nothing mentions them.
    base = _with_options(base, keys, placeholders)
    with located(node.where):
        check_options(base)
    with located(run.where):
        command_template = CommandTemplate(command, base, placeholders)
    inputs = _read_paths(keys.get("inputs"), placeholders)
    outputs = _read_paths(keys.get("outputs"), placeholders)
    temporary = _read_paths(keys.get("temporary"), placeholders)
    label = pattern_of(_split(keys["label"], placeholders)) if "label" in keys else ()

    # By now every placeholder has been seen, so it is known which params the tasks have.
    title = command_template.template([]).name or name
    task_label = command_template.name or _default_label(title, placeholders)
    template = replace(command_template.template(task_label), name=title)
    rows = sweep.rows(placeholders.used, command_template, run, limits.LISTED_TASKS - first)
    cache = _read_cache(keys.get("cache"))
    return Step(name, node.file, node.line, template, first, rows, inputs, outputs, temporary, label, cache)


def _step_keys(name: str, node: Node) -> dict[str, Node]:
    """Return the entries of a step, having checked that all are known and that `run` is among them."""
    keys = node.mapping(f'step "{name}"', "run: ./sim")
    for key, value in keys.items():
        if key not in _STEP_KEYS:
            raise value.error(unknown("key", key, _STEP_KEYS))
    if "run" not in keys or keys["run"].null:
        raise node.error(f'step "{name}" has no command; add "run:" with a shell line or a list of words')
    return keys


def _read_command(run: Node) -> str | list[str]:
    if isinstance(run.value, list):
        return [argument.text("a word") for argument in run.value]
    return run.text('"run"')


def _read_cache(node: Node | None) -> bool | None:
    if node is None or node.null:
        return None
    text = node.text('"cache"').lower()
    if text not in _BOOLEANS:
        raise node.error('"cache" must be true or false')
    return _BOOLEANS[text]


def _with_options(template: Template, keys: dict[str, Node], placeholders: Placeholders) -> Template:
    for key, node in keys.items():
        if key in OPTIONS:
            value = _read_option(key, node, placeholders)
            with located(f"{node.where}: {key}"):
                template = with_option(template, key, value)
    if keys.keys() & SOFTWARE_OPTIONS:
        from covey.files.software_identity import identify_software

        template = identify_software(template)
    return template


def _read_option(key: str, node: Node, placeholders: Placeholders) -> object:
    """Return an option's value in the form that `with_option` takes."""
    option = OPTIONS[key]

    def text_of(node: Node, what: str) -> str:
        text = node.text(f'"{what}"')
        if option.has_placeholders:
            _split(node, placeholders)  # The command's template would find a wrong one too, but not name its line.
        return text

    if node.null:
        return None
    # What goes to the system is given as bytes: the file is UTF-8 whatever the locale is.
    match option.form:
        case "variables":
            entries = node.mapping(f'"{key}"', "NAME: value").items()
            return {name.encode(): None if entry.null else text_of(entry, name).encode() for name, entry in entries}
        case "path":
            return text_of(node, key).encode()
        case "lines":
            return [item.text("a line").encode() for item in node.items()]
        case "amounts":
            entries = node.mapping(f'"{key}"', "licence: 1").items()
            return {name: text_of(entry, name) for name, entry in entries}
        case "list":
            return [item.text(f"a {option.metavar.lower()}") for item in node.items()]
    return text_of(node, key)


def _split(node: Node, placeholders: Placeholders) -> Parts:
    """Split a node's text at its placeholders. An error names the node's line."""
    text = node.text("a path")
    with located(node.where):
        return placeholders.split(text)


def _read_paths(node: Node | None, placeholders: Placeholders) -> list[Pattern]:
    if node is None:
        return []
    paths = []
    for item in node.items():
        if not item.value:
            raise item.error("a path is empty; name a file, or remove the entry")
        paths.append(pattern_of(_split(item, placeholders)))
    return paths


def _read_after(step: Step, node: Node, steps: dict[str, Step]) -> None:
    """Add to a step the entries of its `after`, each of which is a step's name or a dependency in Slurm's syntax."""

    def ids_of(name: str) -> tuple[int, int]:
        if name not in steps:
            raise InputError(unknown("step", name, steps))
        step.conditional_on.append(name)
        return relative_id(steps[name].first), len(steps[name].rows)

    for item in node.items():
        text = item.text("a step's name")
        if text in steps:
            step.after.append(text)
        elif has_kind(text):
            with located(item.where):
                step.template = with_after(step.template, text, ids_of)
        else:
            raise item.error(unknown("step", text, steps))


def _default_label(title: str, placeholders: Placeholders) -> Parts:
    """Return a label that shows a task's params, as in `simulate[seed=1,size=20]`."""
    if not placeholders.used:
        return [title]
    label: Parts = [title]
    for position in range(len(placeholders.used)):
        separator = "," if position else "["
        label += [f"{separator}{placeholders.name_at(position)}=", position]
    return [*label, "]"]
