"""The reader of a list of commands, which has a shell line for each task and no placeholders."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from covey.formats.shell_lines import ShellChoice
from covey.formats.submission_building import split_into_submissions, too_many_tasks
from covey.model import limits
from covey.model.commands import pack_params
from covey.model.errors import InputError
from covey.model.task_spec import Command, Submission, Template

# A line goes on if it ends in an odd number of backslashes.
# Blanks after a backslash that stands alone cannot be seen in an editor, and nobody means them.
_CONTINUED = re.compile(r"(?<!\\)(?:\\\\)*\\$|[ \t]\\[ \t]+$")


def read_commands(text: str, name: str, base: Template) -> list[Submission]:
    """Return the submissions for a list of commands. Errors call the file `name`."""
    shells = ShellChoice(base)
    args: list[bytes] = []
    for number, command in _commands(text, name):
        line = command.encode()
        if len(line) > limits.ARGUMENT_BYTES:
            raise InputError(
                f"{name}:{number}: the command is longer than {limits.ARGUMENT_BYTES:,} bytes; put it in a script"
            )
        if len(args) == limits.LISTED_TASKS:
            raise too_many_tasks(f"{name}:{number}")
        args.append(pack_params(shells.argv(line)))
    if not args:
        raise InputError(f"{name}:1: there is no command to run; write one on each line")
    return split_into_submissions(replace(base, work=Command()), args)


def _commands(text: str, name: str) -> Iterator[tuple[int, str]]:
    """Yield the number of each command's first line, and the command."""
    begun: list[str] = []  # The lines so far of a command that goes on.
    for number, line in enumerate(text.removesuffix("\n").split("\n"), 1):
        if not begun:
            line = line.lstrip("\ufeff").lstrip()  # Files that `cat` has joined keep their byte-order marks.
            if not line or line[0] == "#":
                continue
        if "\\" in line and _CONTINUED.search(line):
            begun.append(line.rstrip()[:-1])
        elif begun:
            command = "".join([*begun, line])
            if command.strip():
                yield number - len(begun), command
            begun = []
        elif "\\" in line:
            yield number, line  # A blank at its end may be escaped.
        else:
            yield number, line.rstrip(" \t")
    if begun:
        raise InputError(f"{name}:{number}: the last line ends in a backslash; finish the command, or remove it")
