"""The conversion of a command with placeholders into the template that its tasks share."""

import re
import shlex
from collections.abc import Sequence

from msgspec.structs import replace

from covey.formats.placeholders import Parts, Placeholders, has_placeholder, pattern_of
from covey.formats.text_input import encoded
from covey.model import limits
from covey.model.commands import SHELL, fill, shell_argv
from covey.model.errors import InputError
from covey.model.option_parsers import to_bytes
from covey.model.task_spec import Command, Pattern, Template

_WHOLE_NUMBER = re.compile(rb"[-+]?[0-9]+")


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
        self._numeric_params: set[int] = set()  # The positions of those that stand in shell arithmetic.
        self._exports: dict[bytes, Pattern] = {}
        if isinstance(command, str):
            self.line = placeholders.split(command.strip())
            argv = self._argv_of_shell_line(placeholders.split(command))
        else:
            argv = [placeholders.split(argument) for argument in command]
            self.line = _join_as_line(argv)
            argv = self._rewrite_scripts(argv)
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
        for position in self._numeric_params:
            if not _WHOLE_NUMBER.fullmatch(params[position]):
                return (
                    f'{{{self._placeholders.name_at(position)}}} is "{params[position].decode()[:40]}", '
                    "and stands in shell arithmetic; only whole numbers can stand there"
                )
        if sum(map(len, params)) <= self._safe_length:
            return None
        if any(len(fill(pattern, list(params))) > limits.ARGUMENT_BYTES for pattern in self._patterns):
            return f"an argument would be longer than {limits.ARGUMENT_BYTES:,} bytes; pass that value in a file"
        return None

    def _argv_of_shell_line(self, parts: Parts) -> list[Parts]:
        """Return the argv that runs a shell line. A line that a shell would only split is run without one."""
        if not has_placeholder(parts):
            line = encoded(_sample(parts).lstrip().removesuffix("\n"))
            return [[argument.decode(errors="surrogateescape")] for argument in shell_argv(line)]
        argv = _split_at_blanks(self.line)
        # As the program, a param could name one of the shell's own commands.
        if has_placeholder(argv[0]) or shell_argv(encoded(_sample(self.line)))[0] == SHELL:
            return [[SHELL.decode()], ["-c"], self._rewrite_script(parts)]
        return self._rewrite_scripts(argv)

    def _rewrite_scripts(self, argv: list[Parts]) -> list[Parts]:
        """Return the argv with no param inside an argument that a shell will take as its script."""
        samples = [_sample(argument) for argument in argv]
        if not any(sample.endswith("sh") for sample in samples):
            return argv
        from covey.formats.shell_rewriting import awaits_script

        return [
            self._rewrite_script(argument) if len(argument) > 1 and awaits_script(samples[:index]) else argument
            for index, argument in enumerate(argv)
        ]

    def _rewrite_script(self, parts: Parts) -> Parts:
        """Return a script that reads its params from variables, and export those."""
        from covey.formats.shell_rewriting import rewrite_script, variable_for

        script, numeric_params = rewrite_script(parts)
        self._numeric_params |= numeric_params
        self._exports |= {variable_for(part).encode(): (part,) for part in parts if isinstance(part, int)}
        return [script]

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
