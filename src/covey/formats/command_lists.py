"""A list of commands: a shell line for each task, with no placeholders."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from covey.formats.batches import batches, too_many
from covey.model import limits
from covey.model.commands import pack_params, shell_argv
from covey.model.errors import InputError
from covey.model.task_spec import Command, Submission, Template

# Blanks after a backslash that stands alone cannot be seen in an editor, and nobody means them.
_CONTINUED = re.compile(r"(?<!\\)(?:\\\\)*\\$|[ \t]\\[ \t]+$")


def read_commands(text: str, name: str, base: Template) -> list[Submission]:
    args: list[bytes] = []
    for number, command in _commands(text, name):
        line = command.encode()
        if len(line) > limits.WORD_BYTES:
            raise InputError(
                f"{name}:{number}: the command is longer than {limits.WORD_BYTES:,} bytes; put it in a script"
            )
        if len(args) == limits.LISTED_TASKS:
            raise too_many(f"{name}:{number}")
        args.append(pack_params(shell_argv(line)))
    if not args:
        raise InputError(f"{name}:1: there is no command to run; write one on each line")
    return batches(replace(base, work=Command()), args)


def _commands(text: str, name: str) -> Iterator[tuple[int, str]]:
    """Each command, with the number of its first line."""
    begun: list[str] = []
    for number, line in enumerate(text.removesuffix("\n").split("\n"), 1):
        if not begun:
            line = line.lstrip("\ufeff").lstrip()  # files joined by `cat` keep their byte-order marks
            if not line or line[0] == "#":
                continue
        if "\\" in line and _CONTINUED.search(line):
            begun.append(line.rstrip()[:-1])
        elif begun:
            if (command := "".join([*begun, line])).strip():
                yield number - len(begun), command
            begun = []
        else:
            yield number, line if "\\" in line else line.rstrip(" \t")
    if begun:
        raise InputError(f"{name}:{number}: the last line ends in a backslash; finish the command, or remove it")
