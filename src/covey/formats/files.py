"""Telling what kind of file `covey run` was given, and handing it to its reader."""

import os
import re

from covey.formats.command_lists import read_commands
from covey.formats.sources import check_size, line_at, read_text, shown
from covey.model import limits
from covey.model.errors import InputError
from covey.model.tasks import Tasks, Template

_PREAMBLE = re.compile(r"(?:\s++|#.*+)*+")
# Shell lines can start with `<`, `{` and `[` too, so each pattern asks for more than its first character.
_XML = re.compile(r"<[?!]|<[A-Za-z][\w:.-]*+(?:\s+[\w:.-]+=[\"']|/?>)")
_JSON = re.compile(r'(?:\[\s*)?\{\s*(?:"[^"\n]*"\s*:|\})|\[\s*(?:"[^"\n]*"\s*,|\])|\["')
_YAML = re.compile(r"""---(?!\S)|%YAML|(?:\{\s*)?["']?[\w.-]+["']?:(?!\S)|tasks\s+:""")


def read_file(path: str, base: Template) -> list[Tasks]:
    name, suffix = shown(path), os.path.splitext(path)[1].lower()
    text = read_text(path, limits.FILE_BYTES)
    preamble = _PREAMBLE.match(text)
    start = preamble.end() if preamble else 0
    if suffix not in (".yaml", ".yml"):
        where = f"{name}:{line_at(text, start)}"
        if suffix in (".csv", ".tsv"):
            raise InputError(f"{where}: a table holds values, not commands; use --table {name} -- PROGRAM {{column}}")
        for kind, opening in (("XML", _XML), ("JSON", _JSON)):
            if opening.match(text, start):
                raise InputError(f"{where}: {kind} cannot be run; give a list of commands or covey YAML")
        if not _YAML.match(text, start):
            return read_commands(text, name, base)
    check_size(name, len(text.encode()), limits.YAML_BYTES)
    from covey.formats.workflows import read_workflow

    return read_workflow(text, path, base)
