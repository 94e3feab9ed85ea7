"""The words and commands of a scanned shell script, and what the shell's own commands do with their arguments.

While a script is scanned, each placeholder is a mark: one lone surrogate, a character that no input can hold.
"Word" has the shell's meaning here.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

FIRST_MARK = 0xD800
MARK = re.compile("[\ud800-\udbff]")
SHELLS = frozenset(("sh", "ash", "bash", "dash", "ksh", "ksh93", "mksh", "rbash", "zsh"))
ASSIGNMENT = re.compile(r"(?P<name>[A-Za-z_]\w*)(?:\[(?P<subscript>.*?)\])?\+?=", re.DOTALL)
C_OPTION = re.compile(r"-[A-Za-z]*c[A-Za-z]*")

_RUN_THEIR_ARGUMENTS = frozenset(("builtin", "command", "env", "exec"))
_TAKES_A_VALUE = re.compile(r"[-+][A-Za-z]*[oO]|--rcfile|--init-file")  # As in `-o pipefail`.
_VARIABLE_WITH_SHELL = re.compile(r'"?\$\{?(?:SHELL|BASH|0)\b')


@dataclass
class Word:
    """A word of the script, as far as it has been scanned."""

    written: str = ""  # How it goes into the new script.
    meaning: str = ""  # What a command would get: it has no quotes, and a hole for each expansion.
    expansions: list[str] = field(default_factory=list)  # The new text that belongs in each hole.
    expanded: str = ""  # The old text of all its expansions, with their marks.
    unquoted: str = ""  # Its characters that stand outside quotes and expansions, with a NUL for each other piece.

    def add(self, written: str, meaning: str, is_quoted: bool = True) -> None:
        self.written += written
        self.meaning += meaning
        self.unquoted += "\0" if is_quoted else meaning

    @property
    def source(self) -> str:
        """Text that has every mark and every variable which goes into the word."""
        return f"{self.meaning} {self.expanded}"

    @property
    def is_lone_param(self) -> bool:
        return bool(MARK.fullmatch(self.meaning))

    @property
    def is_shell(self) -> bool:
        return self.meaning.rpartition("/")[2] in SHELLS or bool(_VARIABLE_WITH_SHELL.match(self.written))


@dataclass
class SimpleCommand:
    """All that stands between two separators, such as `;` and `|`."""

    keywords: list[str] = field(default_factory=list)  # The reserved words before it, such as `then` and `done`.
    words: list[Word] = field(default_factory=list)
    redirections: list[tuple[str, Word]] = field(default_factory=list)
    in_test: bool = False  # It is a part of a `[[ ... ]]`.
    start: int = -1  # The offset of its first word or redirection.
    end: int = 0
    separator: str = ""  # What follows it. This is empty at the end of its list.

    @cached_property
    def call(self) -> list[Word]:
        """Its program with the arguments, without the assignments and the words like `command` before them."""
        for index, word in enumerate(self.words):
            is_option = word.meaning.startswith("-")
            if not (is_option or word.meaning in _RUN_THEIR_ARGUMENTS or ASSIGNMENT.match(word.meaning)):
                return self.words[index:]
        return []

    @property
    def program(self) -> str:
        return self.call[0].meaning if self.call else ""

    def own_script(self) -> list[Word]:
        """Return the words that this very shell will join and parse again, which are those of `eval` and `trap`."""
        arguments = self.call[1:]
        if arguments and arguments[0].meaning == "--":
            del arguments[0]
        if self.program == "trap":
            return arguments[:1]
        return arguments if self.program == "eval" else []


def awaits_script(words: Sequence[Word]) -> bool:
    """Return whether these words end in a shell and its options, with `-c` among them."""
    has_c_option = False
    for index in reversed(range(len(words))):
        word = words[index]
        if word.meaning.startswith(("-", "+")):
            has_c_option = has_c_option or bool(C_OPTION.fullmatch(word.meaning))
        elif word.is_shell:
            return has_c_option
        elif index == 0 or not _TAKES_A_VALUE.fullmatch(words[index - 1].meaning):
            return False
    return False


def params_in(text: str) -> set[int]:
    """Return the positions of the params whose marks are in the text."""
    return {ord(mark) - FIRST_MARK for mark in MARK.findall(text)}
