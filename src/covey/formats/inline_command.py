"""A command given on covey's own command line, to run once, over an array or over a table."""

from msgspec.structs import replace

from covey.formats.arrays import parse_array
from covey.formats.batches import batches
from covey.formats.command_template import CommandTemplate, check_command
from covey.formats.placeholders import Placeholders, mentioned
from covey.formats.sources import encoded, located
from covey.model.commands import pack_params, shell_argv
from covey.model.errors import InputError
from covey.model.task_spec import Command, Submission, Template


def read_line(
    base: Template, *, words: list[str] | None, shell: str | None, array: str | None, table: str | None
) -> list[Submission]:
    if array is not None and table is not None:
        raise InputError("--array and --table cannot be combined; give one, or use a YAML file with a sweep")
    command = (words or []) if shell is None else shell
    if array is not None:
        return _over_array(command, base, array)
    if table is not None:
        return _over_table(command, base, table)
    check_command(command)
    values = shell_argv(encoded(command)) if isinstance(command, str) else list(map(encoded, command))
    return [Submission(replace(base, work=Command()), 1, [pack_params(values)])]


def _over_array(command: str | list[str], base: Template, spec: str) -> list[Submission]:
    with located("--array"):
        ranges, throttle = parse_array(spec)
    if throttle:
        resources = tuple(sorted((*base.needs.resources, (f"%{throttle}", 1))))
        base = replace(base, needs=replace(base.needs, resources=resources))
    recipe = CommandTemplate(command, base, Placeholders(["i"]))
    if fault := recipe.fault([b"%d" % max(indices[-1] for indices in ranges)]):
        raise InputError(fault)
    template = _template(recipe, base)
    return [
        Submission(template, len(indices), index=(indices.start, indices.step if len(indices) > 1 else 1))
        for indices in ranges
    ]


def _over_table(command: str | list[str], base: Template, path: str) -> list[Submission]:
    from covey.formats.tables import Table

    check_command(command)
    table = Table(path, mentioned(command))
    placeholders = Placeholders(table.columns, " in the header")
    with located(f"{table.name}:{table.line}"):
        recipe = CommandTemplate(command, base, placeholders)
    args = []
    for line, values in table.rows(placeholders.used):
        if fault := recipe.fault(values):
            raise InputError(f"{table.name}:{line}: {fault}")
        args.append(pack_params(values))
    return batches(_template(recipe, base), args)


def _template(recipe: CommandTemplate, base: Template) -> Template:
    return recipe.template(recipe.name if base.name else recipe.line)
