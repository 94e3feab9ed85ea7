"""covey's YAML: named steps under `tasks`."""

import os

from msgspec.structs import replace

from covey.formats import sweeps
from covey.formats.dependencies import link
from covey.formats.documents import Node, compose
from covey.formats.file_edges import file_edges
from covey.formats.placeholders import Parts, Placeholders, mentioned, pattern_of
from covey.formats.recipes import Recipe
from covey.formats.sources import located, shown
from covey.formats.steps import Step
from covey.model import limits
from covey.model.errors import unknown
from covey.model.options import OPTIONS, with_option
from covey.model.tasks import Pattern, Tasks, Template

_KEYS = ("run", *sweeps.KEYS, "after", "inputs", "outputs", *OPTIONS)


def read_workflow(text: str, path: str, base: Template) -> list[Tasks]:
    nodes = _step_nodes(compose(text, shown(path)))
    steps: list[Step] = []
    count = 0
    for name in nodes:
        steps.append(_step(name, nodes, base, os.path.dirname(path), count))
        count += len(steps[-1].rows)
    return link(steps, file_edges(steps))


def _step_nodes(root: Node) -> dict[str, Node]:
    top = root.mapping("the file", "tasks:")
    if "pegasus" in top:
        raise top["pegasus"].error("Pegasus YAML cannot be run; give a list of commands or covey YAML")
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
    with located(run.where):
        recipe = Recipe(command, base, placeholders)
    inputs, outputs = (_paths(keys.get(key), placeholders) for key in ("inputs", "outputs"))

    title = recipe.template([]).name or name
    template = replace(recipe.template(recipe.name or _label(title, placeholders), outputs), name=title)
    rows = sweep.rows(placeholders.used, recipe, run, limits.LISTED_TASKS - first)
    return Step(name, node.where, template, first, rows, inputs, _after(keys.get("after"), nodes))


def _with_options(template: Template, keys: dict[str, Node], placeholders: Placeholders) -> Template:
    for key, node in keys.items():
        if key in OPTIONS:
            value = _option(key, node, placeholders)
            with located(f"{node.where}: {key}"):
                template = with_option(template, key, value)
    return template


def _option(key: str, node: Node, placeholders: Placeholders) -> object:
    def checked(node: Node, what: str) -> str:
        # The recipe would find a wrong placeholder too, but could not name its line.
        text = node.text(f'"{what}"')
        _split(node, placeholders)
        return text

    if node.null:
        return None
    # What goes to the system is given as bytes: the file is UTF-8 whatever the locale is.
    match key:
        case "env":
            entries = node.mapping('"env"', "NAME: value").items()
            return {name.encode(): None if entry.null else checked(entry, name).encode() for name, entry in entries}
        case "cwd":
            return checked(node, key).encode()
        case "name":
            return checked(node, key)
        case "resources":
            entries = node.mapping('"resources"', "licence: 1").items()
            return {name: entry.text(f'"{name}"') for name, entry in entries}
        case "tags":
            return [item.text("a tag") for item in node.items()]
    return node.text(f'"{key}"')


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


def _after(node: Node | None, steps: dict[str, Node]) -> list[str]:
    names = []
    for item in node.items() if node else ():
        if (name := item.text("a step's name")) not in steps:
            raise item.error(unknown("step", name, steps))
        names.append(name)
    return names


def _label(title: str, placeholders: Placeholders) -> Parts:
    label: Parts = [title]
    for position in range(len(placeholders.used)):
        label += [f"{',' if position else '['}{placeholders.name_at(position)}=", position]
    return [*label, "]"] if placeholders.used else label
