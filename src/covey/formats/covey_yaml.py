"""covey's YAML: named steps under `tasks`."""

import os
from typing import TYPE_CHECKING

from msgspec.structs import replace

from covey.formats import sweeps
from covey.formats.command_template import CommandTemplate
from covey.formats.placeholders import Parts, Placeholders, mentioned, pattern_of
from covey.formats.sources import located, shown
from covey.formats.steps import Step, abstract, refuse_cycles, submissions
from covey.formats.yaml_located import Node, compose
from covey.model import limits
from covey.model.errors import InputError, unknown
from covey.model.options import OPTIONS, check_options, with_option
from covey.model.start_conditions import has_kind, with_after
from covey.model.task_spec import Pattern, Submission, Template

if TYPE_CHECKING:
    from covey.formats.abstract_workflow import Workflow

_FILES = ("inputs", "outputs", "temporary")
_KEYS = ("run", *sweeps.KEYS, "after", *_FILES, "cache", "label", *OPTIONS)
_FLAGS = {"true": True, "yes": True, "false": False, "no": False}


def read_workflow(text: str, path: str, base: Template, whole: bool) -> "list[Submission] | Workflow":
    nodes = _step_nodes(compose(text, shown(path)))
    steps: dict[str, Step] = {}
    count = 0
    for name in nodes:
        steps[name] = _step(name, nodes, base, os.path.dirname(path), count)
        count = steps[name].end
    for name, step in steps.items():
        _read_after(step, nodes[name].mapping(name, "").get("after"), steps)
    refuse_cycles(steps)
    if whole or any(step.needs_planning for step in steps.values()):
        return abstract(steps, shown(path))
    return submissions(steps)


def _step_nodes(root: Node) -> dict[str, Node]:
    top = root.mapping("the file", "tasks:")
    for key, node in top.items():
        if key != "tasks" and not node.anchored and not key.startswith("x-"):
            raise node.error(unknown("key", key, ["tasks"]))
    tasks = top.get("tasks", root)
    if tasks is root or tasks.null or not tasks.value:
        raise tasks.error('there is nothing to run; write "tasks:", and under it a name and a "run" for each step')
    return tasks.mapping('"tasks"', "simulate: {run: ./sim}")


def _step(name: str, nodes: dict[str, Node], base: Template, folder: str, first: int) -> Step:
    node = nodes[name]
    keys = node.mapping(f'step "{name}"', "run: ./sim")
    for key, value in keys.items():
        if key not in _KEYS:
            raise value.error(unknown("key", key, _KEYS))
    if "run" not in keys or keys["run"].null:
        raise node.error(f'step "{name}" has no command; add "run:" with a shell line or a list of words')

    run = keys["run"]
    command = [word.text("a word") for word in run.value] if isinstance(run.value, list) else run.text('"run"')
    sweep = sweeps.Sweep(keys, folder, mentioned(command))
    placeholders = Placeholders(sweep.names, sweep.origin)
    for column in sweep.listed:
        placeholders.position(column)
    base = _with_options(base, keys, placeholders)
    with located(node.where):
        check_options(base)
    with located(run.where):
        recipe = CommandTemplate(command, base, placeholders)
    inputs, outputs, temporary = (_paths(keys.get(key), placeholders) for key in _FILES)
    label = pattern_of(_split(keys["label"], placeholders)) if "label" in keys else ()

    title = recipe.template([]).name or name
    template = replace(recipe.template(recipe.name or _label(title, placeholders)), name=title)
    rows = sweep.rows(placeholders.used, recipe, run, limits.LISTED_TASKS - first)
    cache = _cache(keys.get("cache"))
    return Step(name, node.file, node.line, template, first, rows, [], inputs, outputs, temporary, label, cache)


def _cache(node: Node | None) -> bool | None:
    if node is None or node.null:
        return None
    if (flag := _FLAGS.get(node.text('"cache"').lower())) is None:
        raise node.error('"cache" must be true or false')
    return flag


def _with_options(template: Template, keys: dict[str, Node], placeholders: Placeholders) -> Template:
    for key, node in keys.items():
        if key in OPTIONS:
            value = _option(key, node, placeholders)
            with located(f"{node.where}: {key}"):
                template = with_option(template, key, value)
    return template


def _option(key: str, node: Node, placeholders: Placeholders) -> object:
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
        case "amounts":
            entries = node.mapping(f'"{key}"', "licence: 1").items()
            return {name: text_of(entry, name) for name, entry in entries}
        case "list":
            return [item.text(f"a {option.metavar.lower()}") for item in node.items()]
    return text_of(node, key)


def _split(node: Node, placeholders: Placeholders) -> Parts:
    text = node.text("a path")
    with located(node.where):
        return placeholders.split(text)


def _paths(node: Node | None, placeholders: Placeholders) -> list[Pattern]:
    paths = []
    for item in node.items() if node else ():
        if not item.value:
            raise item.error("a path is empty; name a file, or remove the entry")
        paths.append(pattern_of(_split(item, placeholders)))
    return paths


def _read_after(step: Step, node: Node | None, steps: dict[str, Step]) -> None:
    def ids_of(name: str) -> tuple[int, int]:
        if name not in steps:
            raise InputError(unknown("step", name, steps))
        step.watched.append(name)
        return -1 - steps[name].first, len(steps[name].rows)

    for item in node.items() if node else ():
        if (text := item.text("a step's name")) in steps:
            step.after.append(text)
        elif has_kind(text):
            with located(item.where):
                step.template = with_after(step.template, text, ids_of)
        else:
            raise item.error(unknown("step", text, steps))


def _label(title: str, placeholders: Placeholders) -> Parts:
    label: Parts = [title]
    for position in range(len(placeholders.used)):
        label += [f"{',' if position else '['}{placeholders.name_at(position)}=", position]
    return [*label, "]"] if placeholders.used else label
