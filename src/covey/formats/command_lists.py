"""The reader of a list of commands, which has a shell line for each task and no placeholders."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from covey.formats.shell_lines import ShellChoice
from covey.formats.submission_building import split_into_submissions, too_many_tasks
from covey.formats.text_input import line_at, warn
from covey.model import limits
from covey.model.commands import pack_params
from covey.model.errors import InputError
from covey.model.task_spec import Command, Submission, Template

# A line goes on if it ends in an odd number of backslashes.
# Blanks after a backslash that stands alone cannot be seen in an editor, and nobody means them.
_CONTINUED = re.compile(r"(?<!\\)(?:\\\\)*\\$|[ \t]\\[ \t]+$")


_DIRECTIVE = r"(?m)^[ \t]*#(?:(DISBATCH)\b|(?:SBATCH|PBS|BSUB|COBALT|MSUB|OAR|HQ|SWARM|swarm|FLUX:|flux:|\$)[ \t]+-)"


def read_commands(text: str, name: str, base: Template) -> list[Submission]:
    """Return the submissions for a list of commands. Errors call the file `name`."""
    submissions = read_some_commands(text, name, base)
    if not submissions:
        raise InputError(f"{name}:1: there is no command to run; write one on each line")
    return submissions


def ends_command(line: str) -> bool:
    """Return whether a line leaves no command to be continued on the next."""
    return not _CONTINUED.search(line)


def read_some_commands(text: str, name: str, base: Template, first_line: int = 1) -> list[Submission]:
    """Return the submissions for those lines of a list that begin at `first_line`."""
    if "#" in text:
        _check_directives(text, name, first_line)
    shells = ShellChoice(base)
    args: list[bytes] = []
    for number, command in _commands(text, name, first_line):
        line = command.encode()
        if len(line) > limits.ARGUMENT_BYTES:
            raise InputError(
                f"{name}:{number}: the command is longer than {limits.ARGUMENT_BYTES:,} bytes; put it in a script"
            )
        if len(args) == limits.LISTED_TASKS:
            raise too_many_tasks(f"{name}:{number}")
        args.append(pack_params(shells.argv(line)))
    return split_into_submissions(replace(base, work=Command()), args)


def _check_directives(text: str, name: str, first_line: int) -> None:
    """Refuse the comments by which another tool changes the commands, and warn of those that ask for resources."""
    found = list(re.finditer(_DIRECTIVE, text))
    if not found:
        return
    match = next((each for each in found if each[1]), found[0])
    where = f"{name}:{line_at(text, match.start()) + first_line - 1}"
    directive = match[0].split()[0]
    if match[1]:
        way_out = "write each command out in full, or use a workflow, whose `after` is a barrier"
        raise InputError(f"{where}: covey does not follow {directive} lines; {way_out}")
    way_out = (
        "to run the file as one job, use `covey sbatch`" if directive == "#SBATCH" else "give its options as flags"
    )
    warn(where, f"{directive} lines are ignored, and every other line is a task of its own; {way_out}")


def _commands(text: str, name: str, first_line: int) -> Iterator[tuple[int, str]]:
    """Yield the number of each command's first line, and the command."""
    begun: list[str] = []  # The lines so far of a command that goes on.
    for number, line in enumerate(text.removesuffix("\n").split("\n"), first_line):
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
