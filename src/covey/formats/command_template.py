"""A command with placeholders, made into the template that its tasks share."""

import re
import shlex
from collections.abc import Sequence

from msgspec.structs import replace

from covey.formats.placeholders import Parts, Placeholders, pattern_of, varies
from covey.formats.sources import encoded
from covey.model import limits
from covey.model.commands import SHELL, fill, shell_argv
from covey.model.errors import InputError
from covey.model.option_parsers import to_bytes
from covey.model.task_spec import Command, Pattern, Template

_WHOLE_NUMBER = re.compile(rb"[-+]?[0-9]+")


def check_command(command: str | list[str]) -> None:
    words = [command] if isinstance(command, str) else command
    if not words or not words[0].strip():
        raise InputError("the command is empty; name a program to run")
    for word in words:
        to_bytes(encoded(word))


class CommandTemplate:
    """A shell line or a list of words, with the options of `base` that may hold placeholders too.

    `line` is the command as it was written, and `name` the option of that name if it holds a placeholder.
    """

    def __init__(self, command: str | list[str], base: Template, placeholders: Placeholders) -> None:
        check_command(command)
        self._placeholders = placeholders
        self._numbers: set[int] = set()
        self._exports: dict[bytes, Pattern] = {}
        if isinstance(command, str):
            self.line = placeholders.split(command.strip())
            words = self._shell(placeholders.split(command))
        else:
            words = [placeholders.split(word) for word in command]
            self.line = [part for word in words for part in (" ", *_quoted(word))][1:]
            words = self._guarded(words)
        self._words = tuple(map(pattern_of, words))
        self._base = base
        self._cwd: Pattern = ()
        self.name: Parts = []
        self._take_options()
        patterns = (*self._words, self._cwd, *((name, *value) for name, value in self._exports.items()))
        self._sized = [(pattern, sum(isinstance(part, int) for part in pattern)) for pattern in patterns]
        # While a task's values are shorter than this in all, nothing that they go into can be too long.
        self._room = min(
            (limits.WORD_BYTES - sum(len(part) for part in pattern if isinstance(part, bytes))) // (uses or 1)
            for pattern, uses in self._sized
        )
        if self._room < 0:
            raise InputError(f"the command grows past {limits.WORD_BYTES:,} bytes; put it in a script")

    def template(self, label: Parts) -> Template:
        exports = tuple(self._exports.items())
        work = Command(self._words, exports, pattern_of(label), cwd=self._cwd)
        return replace(self._base, work=work)

    def fault(self, values: Sequence[bytes]) -> str | None:
        """Why the command cannot take these values, if it cannot."""
        for position in self._numbers:
            if not _WHOLE_NUMBER.fullmatch(values[position]):
                return (
                    f'{{{self._placeholders.name_at(position)}}} is "{values[position].decode()[:40]}", '
                    "and stands in shell arithmetic; only whole numbers can stand there"
                )
        if sum(map(len, values)) > self._room and any(
            len(fill(pattern, list(values))) > limits.WORD_BYTES for pattern, _ in self._sized
        ):
            return f"an argument would be longer than {limits.WORD_BYTES:,} bytes; pass that value in a file"
        return None

    def _shell(self, parts: Parts) -> list[Parts]:
        if not varies(parts):
            line = encoded("".join(map(str, parts)).lstrip().removesuffix("\n"))
            return [[word.decode(errors="surrogateescape")] for word in shell_argv(line)]
        words: list[Parts] = [[]]
        for part in self.line:
            first, *others = [part] if isinstance(part, int) else re.split(r"[ \t]+", part)
            words[-1].append(first)
            words += [[other] for other in others]
        words = [[part for part in word if part != ""] for word in words]
        # As the first word, a value could name one of the shell's own commands.
        if not varies(words[0]) and shell_argv(encoded(_sample(self.line)))[0] != SHELL:
            return self._guarded(words)
        return [[SHELL.decode()], ["-c"], self._script(parts)]

    def _guarded(self, words: list[Parts]) -> list[Parts]:
        """The words, with no value inside one that is a shell's script."""
        samples = [_sample(word) for word in words]
        if not any(sample.endswith("sh") for sample in samples):
            return words
        from covey.formats.shell import awaits_script

        return [
            self._script(word) if len(word) > 1 and awaits_script(samples[:at]) else word
            for at, word in enumerate(words)
        ]

    def _script(self, parts: Parts) -> Parts:
        from covey.formats.shell import rewrite, variable

        script, numbers = rewrite(parts)
        self._numbers |= numbers
        self._exports |= {variable(part).encode(): (part,) for part in parts if isinstance(part, int)}
        return [script]

    def _take_options(self) -> None:
        """Move what differs from task to task out of the template's options."""
        env = []
        for variable, value in self._base.env:
            fixed, pattern = self._settle(value)
            if pattern:
                self._exports[variable] = pattern
            else:
                env.append((variable, fixed))
        cwd, self._cwd = self._settle(self._base.cwd)
        parts = self._placeholders.split(self._base.name or "")
        self.name = parts if varies(parts) else []
        name = None if self.name else _sample(parts) or None
        self._base = replace(self._base, name=name, cwd=cwd, env=tuple(env))

    def _settle(self, value: bytes | None) -> tuple[bytes | None, Pattern]:
        """An option's value if it is the same for every task, or else its pattern."""
        if value is None:
            return None, ()
        parts = self._placeholders.split(value.decode(errors="surrogateescape"))
        return (None, pattern_of(parts)) if varies(parts) else (encoded(_sample(parts)), ())


def _sample(parts: Parts) -> str:
    return "".join(part if isinstance(part, str) else "x" for part in parts)


def _quoted(word: Parts) -> Parts:
    sample = _sample(word)
    if shlex.quote(sample) == sample:
        return word
    return ["'", *(part.replace("'", "'\\''") if isinstance(part, str) else part for part in word), "'"]
