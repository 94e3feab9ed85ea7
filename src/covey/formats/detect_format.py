"""The entry point for task files, which tells a file's format by its content and hands it to that format's reader."""

import os
import re
from typing import TYPE_CHECKING

from covey.formats.command_lists import read_commands
from covey.formats.text_input import check_size, display_name, line_at, read_text
from covey.model import limits
from covey.model.errors import InputError
from covey.model.task_spec import Submission, Template

if TYPE_CHECKING:
    from covey.formats.abstract_workflow import Workflow

_BLANKS_AND_COMMENTS = re.compile(r"(?:\s++|#.*+)*+")
# Shell lines can start with `<`, `{` and `[` too, so each pattern asks for more than its first character.
_XML = re.compile(r"<[?!]|<[A-Za-z][\w:.-]*+(?:\s+[\w:.-]+\s*=\s*[\"']|/?>)")
_JSON = re.compile(r'(?:\[\s*)?\{\s*(?:"[^"\n]*"\s*:|\})|\[\s*(?:"[^"\n]*"\s*,|\])|\["')
_YAML = re.compile(r"""---(?!\S)|%YAML|(?:\{\s*)?["']?[\w.-]+["']?:(?!\S)|tasks\s+:""")
_INTERPRETERS = {".py": "python", ".r": "Rscript", ".jl": "julia", ".pl": "perl"}
_PEGASUS_KEY = r"""(?m)^(?:\{.*?)?["']?(?:pegasus|jobDependencies)["']?[ \t]*:"""


def read_file(
    path: str, base: Template, whole: bool = False, begun: bytes = b"", settings: dict[str, list[str]] | None = None
) -> "list[Submission] | Workflow":
    """Return a file's submissions if it needs no planning, and otherwise its workflow. `whole` always gives that.

    Readers are imported only when needed, so that a plain list of commands starts quickly.
    """
    name = display_name(path)
    suffix = os.path.splitext(path)[1].lower()
    text = read_text(path, limits.FILE_BYTES, begun)
    preamble = _BLANKS_AND_COMMENTS.match(text)
    start = preamble.end() if preamble else 0
    _refuse_table_or_program(name, suffix, line_at(text, start))
    found = _read_other_format(text, path, start, suffix, base, whole)
    if found is None:
        check_size(name, len(text.encode()), limits.YAML_BYTES)
        from covey.formats.covey_yaml import read_covey_yaml

        return read_covey_yaml(text, path, base, whole, settings or {})
    if settings:
        raise InputError(f"--set is for the params of a workflow in covey's YAML, and {name} is none; leave it out")
    return found


def _read_other_format(
    text: str, path: str, start: int, suffix: str, base: Template, whole: bool
) -> "list[Submission] | Workflow | None":
    """Return what `read_file` does for a file whose content begins at `start`, or None if it is in covey's YAML."""
    name = display_name(path)
    named_yaml = suffix in (".yaml", ".yml")
    if _XML.match(text, start):
        from covey.formats.pegasus_dax import read_dax

        return read_dax(text, name)
    if _JSON.match(text, start):
        return _read_json(text, name, named_yaml)
    if named_yaml or _YAML.match(text, start):
        return _read_pegasus_yaml(text, name) if re.search(_PEGASUS_KEY, text) else None
    if suffix in (".json", ".xml", ".dax") or text.startswith("```", start):  # Its lines are not for a shell.
        raise InputError(f"{name}:{line_at(text, start)}: no workflow starts like this; remove what is before it")
    submissions = read_commands(text, name, base)
    if not whole:
        return submissions
    from covey.formats.abstract_workflow import workflow_of_commands

    return workflow_of_commands(name, submissions)


def may_be_workflow(beginning: str) -> bool:
    """Return whether a file that begins with these whole lines is a workflow, or may yet turn out to be one."""
    preamble = _BLANKS_AND_COMMENTS.match(beginning)
    start = preamble.end() if preamble else 0
    is_undecided = beginning[start:].strip() in ("", "{", "[")
    return is_undecided or any(pattern.match(beginning, start) for pattern in (_XML, _JSON, _YAML))


def _refuse_table_or_program(name: str, suffix: str, first_line: int) -> None:
    if suffix in (".csv", ".tsv"):
        raise InputError(
            f"{name}:{first_line}: a table holds values, not commands; use --table {name} -- PROGRAM {{column}}"
        )
    if interpreter := _INTERPRETERS.get(suffix):
        raise InputError(f"{name} is a program, not a list of commands; run it with -- {interpreter} {name}")


def _read_pegasus_yaml(text: str, name: str) -> "Workflow":
    from covey.formats.pegasus_yaml import read_pegasus
    from covey.formats.yaml_fast import load_yaml

    return read_pegasus(load_yaml(text, name), name)


def _read_json(text: str, name: str, named_yaml: bool) -> "Workflow | None":
    """Return a workflow in WfFormat or Pegasus's JSON, or None for covey's own format, since JSON is YAML too."""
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
        from covey.formats.pegasus_yaml import read_pegasus

        return read_pegasus(document, name, text)
    if "tasks" not in keys:
        raise InputError(
            f'{name}:1: JSON that is no workflow: it has none of the keys "workflow", "pegasus" and "tasks"'
        )
    return None
