"""The conversion of a command with placeholders into the template that its tasks share."""

import re
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from covey.formats.placeholders import Parts, Placeholders, has_placeholder, pattern_of
from covey.formats.shell_lines import ShellChoice
from covey.formats.text_input import encoded
from covey.model import limits
from covey.model.commands import fill
from covey.model.errors import InputError
from covey.model.option_parsers import to_bytes
from covey.model.task_spec import Command, Pattern, Template

if TYPE_CHECKING:
    from covey.formats.shell_value_rules import Rule


def check_command(command: str | list[str]) -> None:
    """Refuse a shell line or an argv that is empty, or that no program could be given."""
    argv = [command] if isinstance(command, str) else command
    if not argv or not argv[0].strip():
        raise InputError("the command is empty; name a program to run")
    for argument in argv:
        to_bytes(encoded(argument))


class CommandTemplate:
    """A shell line or an argv, together with those options of `base` that may hold placeholders too.

    `line` is the command as it was written. `name` is the option of that name if it holds a placeholder, or else empty.
    """

    def __init__(self, command: str | list[str], base: Template, placeholders: Placeholders) -> None:
        check_command(command)
        self._placeholders = placeholders
        self._rules: dict[int, Rule] = {}  # By position, for the params that a shell evaluates.
        self._exports: dict[bytes, Pattern] = {}
        self._shells = ShellChoice(base)
        if isinstance(command, str):
            self.line = placeholders.split(command.strip())
            argv = self._argv_of_shell_line(placeholders.split(command))
        else:
            argv = [placeholders.split(argument) for argument in command]
            self.line = _join_as_line(argv)
            argv = self._rewrite_scripts([*map(_as_parts, self._shells.before_program(encoded(command[0]))), *argv])
        self._argv = tuple(map(pattern_of, argv))
        self._base = base
        self._cwd: Pattern = ()
        self.name: Parts = []
        self._take_varying_options()
        variables = [(name, *value) for name, value in self._exports.items()]
        self._patterns = [*self._argv, self._cwd, *variables]
        # While a task's params are no longer than this in all, nothing that they go into can be too long.
        self._safe_length = min(map(_room_for_params, self._patterns))
        if self._safe_length < 0:
            raise InputError(f"the command grows past {limits.ARGUMENT_BYTES:,} bytes; put it in a script")

    def template(self, label: Parts) -> Template:
        """Return the template of the command's tasks, which listings will call by this label."""
        exports = tuple(self._exports.items())
        names = tuple(self._placeholders.names[column] for column in self._placeholders.used)
        work = Command(self._argv, exports, pattern_of(label), cwd=self._cwd, param_names=names)
        return replace(self._base, work=work)

    def why_refused(self, params: Sequence[bytes]) -> str | None:
        """Return why the command cannot take these params, or None if it can."""
        for position, rule in self._rules.items():
            if not rule.allowed.fullmatch(params[position]):
                value = params[position].decode(errors="replace")[:40]
                return f'{{{self._placeholders.name_at(position)}}} is "{value}", and {rule.reason}'
        if sum(map(len, params)) <= self._safe_length:
            return None
        if any(len(fill(pattern, list(params))) > limits.ARGUMENT_BYTES for pattern in self._patterns):
            return f"an argument would be longer than {limits.ARGUMENT_BYTES:,} bytes; pass that value in a file"
        return None

    def _argv_of_shell_line(self, parts: Parts) -> list[Parts]:
        """Return the argv that runs a shell line. A line that a shell would only split is run without one."""
        if not has_placeholder(parts):
            line = encoded(_sample(parts).lstrip().removesuffix("\n"))
            return list(map(_as_parts, self._shells.argv(line)))
        argv = _split_at_blanks(self.line)
        # As the program, a param could name one of the shell's own commands.
        if not has_placeholder(argv[0]) and self._shells.split(encoded(_sample(self.line))):
            return self._rewrite_scripts(argv)
        shell = self._shells.shell_for(encoded(_sample(parts)))
        argv = self._rewrite_scripts([*map(_as_parts, shell), ["-c"], parts], is_line=True)
        if has_placeholder(argv[-1]):
            raise InputError(f'placeholders need a shell like sh, bash or zsh, and "{shell[0].decode()}" is none')
        return argv

    def _rewrite_scripts(self, argv: list[Parts], is_line: bool = False) -> list[Parts]:
        """Return the argv with no param inside an argument that a shell will take as its script."""
        if not any(map(has_placeholder, argv)) or not any("sh" in _sample(argument) for argument in argv):
            return argv
        from covey.formats.shell_rewriting import rewrite_scripts

        argv, self._exports, self._rules = rewrite_scripts(argv, is_line)
        return argv

    def _take_varying_options(self) -> None:
        """Move the options that differ from task to task out of the template, and into the command's patterns."""
        env = []
        for variable, value in self._base.env:
            fixed, pattern = self._fixed_or_pattern(value)
            if pattern:
                self._exports[variable] = pattern
            else:
                env.append((variable, fixed))
        cwd, self._cwd = self._fixed_or_pattern(self._base.cwd)
        name_parts = self._placeholders.split(self._base.name or "")
        name = None
        if has_placeholder(name_parts):
            self.name = name_parts
        elif name_parts:
            name = _sample(name_parts)
        self._base = replace(self._base, name=name, cwd=cwd, env=tuple(env))

    def _fixed_or_pattern(self, value: bytes | None) -> tuple[bytes | None, Pattern]:
        """Return an option's value and () if it is the same for every task, or else None and its pattern."""
        if value is None:
            return None, ()
        parts = self._placeholders.split(value.decode(errors="surrogateescape"))
        if has_placeholder(parts):
            return None, pattern_of(parts)
        return encoded(_sample(parts)), ()


def _as_parts(argument: bytes) -> Parts:
    return [argument.decode(errors="surrogateescape")]


def _sample(parts: Parts) -> str:
    """Return the text with a harmless letter for each placeholder."""
    return "".join(part if isinstance(part, str) else "x" for part in parts)


def _room_for_params(pattern: Pattern) -> int:
    """Return how long each param of a pattern may be without making its text too long for an argument."""
    fixed_length = sum(len(part) for part in pattern if isinstance(part, bytes))
    uses = len([part for part in pattern if isinstance(part, int)])
    return (limits.ARGUMENT_BYTES - fixed_length) // max(uses, 1)


def _split_at_blanks(line: Parts) -> list[Parts]:
    argv: list[Parts] = [[]]
    for part in line:
        if isinstance(part, int):
            argv[-1].append(part)
        else:
            continuation, *others = re.split(r"[ \t]+", part)
            argv[-1].append(continuation)
            argv += [[other] for other in others]
    return [[part for part in argument if part != ""] for argument in argv]


def _join_as_line(argv: list[Parts]) -> Parts:
    """Return an argv as a user would type it into a shell."""
    line = list(_quoted(argv[0]))
    for argument in argv[1:]:
        line += [" ", *_quoted(argument)]
    return line


def _quoted(argument: Parts) -> Parts:
    sample = _sample(argument)
    if shlex.quote(sample) == sample:
        return argument
    escaped = [part.replace("'", "'\\''") if isinstance(part, str) else part for part in argument]
    return ["'", *escaped, "'"]
