"""Telling by its content what kind of file covey was given, and handing it to its reader."""

import os
import re
from typing import TYPE_CHECKING

from covey.formats.command_lists import read_commands
from covey.formats.sources import check_size, line_at, read_text, shown
from covey.model import limits
from covey.model.errors import InputError
from covey.model.task_spec import Submission, Template

if TYPE_CHECKING:
    from covey.formats.abstract_workflow import Workflow

_PREAMBLE = re.compile(r"(?:\s++|#.*+)*+")
# Shell lines can start with `<`, `{` and `[` too, so each pattern asks for more than its first character.
_XML = re.compile(r"<[?!]|<[A-Za-z][\w:.-]*+(?:\s+[\w:.-]+\s*=\s*[\"']|/?>)")
_JSON = re.compile(r'(?:\[\s*)?\{\s*(?:"[^"\n]*"\s*:|\})|\[\s*(?:"[^"\n]*"\s*,|\])|\["')
_YAML = re.compile(r"""---(?!\S)|%YAML|(?:\{\s*)?["']?[\w.-]+["']?:(?!\S)|tasks\s+:""")
_SCRIPTS = {".py": "python", ".r": "Rscript", ".jl": "julia", ".pl": "perl"}
_PEGASUS = r"""(?m)^(?:\{.*?)?["']?(?:pegasus|jobDependencies)["']?[ \t]*:"""


def read_file(path: str, base: Template, whole: bool = False) -> "list[Submission] | Workflow":
    """Tasks that need no planning come as they are to be submitted, unless the `whole` workflow is asked for."""
    name, suffix = shown(path), os.path.splitext(path)[1].lower()
    text = read_text(path, limits.FILE_BYTES)
    preamble = _PREAMBLE.match(text)
    start = preamble.end() if preamble else 0
    named_yaml = suffix in (".yaml", ".yml")
    if suffix in (".csv", ".tsv"):
        where = f"{name}:{line_at(text, start)}"
        raise InputError(f"{where}: a table holds values, not commands; use --table {name} -- PROGRAM {{column}}")
    if suffix in _SCRIPTS:
        raise InputError(f"{name} is a program, not a list of commands; run it with -- {_SCRIPTS[suffix]} {name}")
    if _XML.match(text, start):
        from covey.formats.dax import read_dax

        return read_dax(text, name)
    if _JSON.match(text, start):
        if workflow := _read_json(text, name, named_yaml):
            return workflow
    elif not named_yaml and not _YAML.match(text, start):
        if suffix in (".json", ".xml", ".dax") or text.startswith("```", start):  # Its lines are not for a shell.
            raise InputError(f"{name}:{line_at(text, start)}: no workflow starts like this; remove what is before it")
        tasks = read_commands(text, name, base)
        if not whole:
            return tasks
        from covey.formats.abstract_workflow import of_commands

        return of_commands(name, tasks)
    elif re.search(_PEGASUS, text):
        from covey.formats.pegasus import read_pegasus
        from covey.formats.yaml_fast import load_yaml

        return read_pegasus(load_yaml(text, name), name)
    check_size(name, len(text.encode()), limits.YAML_BYTES)
    from covey.formats.covey_yaml import read_workflow

    return read_workflow(text, path, base, whole)


def _read_json(text: str, name: str, named_yaml: bool) -> "Workflow | None":
    """None for covey's own format, since JSON is YAML too."""
    from covey.formats.yaml_fast import load_json

    try:
        document = load_json(text, name)
    except InputError:
        if named_yaml:
            return None
        raise
    keys = document if isinstance(document, dict) else {}
    if "workflow" in keys:
        from covey.formats.wfformat import read_wfformat

        return read_wfformat(document, name, text)
    if "pegasus" in keys:
        from covey.formats.pegasus import read_pegasus

        return read_pegasus(document, name, text)
    if "tasks" not in keys:
        raise InputError(
            f'{name}:1: JSON that is no workflow: it has none of the keys "workflow", "pegasus" and "tasks"'
        )
    return None
