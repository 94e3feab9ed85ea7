"""Finding `{name}` in text that is full of other braces."""

import re
import unicodedata
from collections.abc import Sequence

from covey.formats.sources import encoded
from covey.model.errors import InputError, unknown
from covey.model.task_spec import Pattern

Parts = list[str | int]
"""Text that is not empty, mixed with positions in a task's list of values."""

_BRACES = re.compile(r"\{\{([^{}\n]+)\}\}|(?<!\$)\{([^{}\n]+)\}")
_FORMATTED = re.compile(r"(.+):(?:0[0-9]+|[0-9]*(?:\.[0-9]+)?[dfeg])")


class Placeholders:
    """The names on offer. A name gets its position among a task's values when it is first used."""

    def __init__(self, names: Sequence[str], origin: str = "") -> None:
        self.names = names
        self.used: list[int] = []  # for each position, its index in `names`
        self._origin = origin
        self._folded: dict[str, list[int]] = {}
        for column, name in enumerate(names):
            if name:
                self._folded.setdefault(fold(name), []).append(column)

    def position(self, column: int) -> int:
        if column not in self.used:
            self.used.append(column)
        return self.used.index(column)

    def name_at(self, position: int) -> str:
        return self.names[self.used[position]]

    def split(self, text: str) -> Parts:
        parts: Parts = []
        literal, done = "", 0
        for match in _BRACES.finditer(text):
            if self._is_name(match[1] or match[2]):
                literal += text[done : match.start()]
                done = match.end()
                if match[1]:
                    literal += match[0][1:-1]
                else:
                    parts += [literal, self.position(self._column(match[2]))]
                    literal = ""
        return [part for part in (*parts, literal + text[done:]) if part != ""]

    def _is_name(self, word: str) -> bool:
        """Whether braces around this word are meant for covey, be the word right or wrong."""
        folded = fold(word)
        if folded in self._folded or (".." not in word and re.sub(r"(?<=.)[-.]", "_", word).isidentifier()):
            return True
        if (formatted := _FORMATTED.fullmatch(folded)) and formatted[1] in self._folded:
            return True
        # `{print NR}` belongs to awk, but `{sampel name}` is a slip, and so is `{sample no}`.
        phrases = [name for name in self._folded if not name.isidentifier()]
        if not phrases and " " not in folded:
            return False
        if re.fullmatch(r"\w+( \w+)+", folded) and any(set(name.split()) & set(folded.split()) for name in phrases):
            return True
        from difflib import get_close_matches

        return folded.replace(" ", "_") in self._folded or bool(get_close_matches(folded, phrases, 1, 0.8))

    def _column(self, word: str) -> int:
        columns = self._folded.get(fold(word), [])
        exact = [column for column in columns if self.names[column] == word.strip()]
        if len(found := exact or columns) == 1:
            return found[0]
        if found:
            both = " and ".join(f'"{self.names[column]}"' for column in found)
            raise InputError(f"{{{word}}} could mean {both}{self._origin}; rename one of them")
        known = ", ".join(f"{{{name}}}" for name in self.names if name) or "none"
        guess = unknown("placeholder", word, self._folded).rpartition("; ")[2]
        raise InputError(
            f"unknown placeholder {{{word}}}; {guess + ' ' if guess.endswith('?') else ''}"
            f"known{self._origin}: {known}; write {{{{{word}}}}} for the braces themselves"
        )


def pattern_of(parts: Parts) -> Pattern:
    return tuple(encoded(part) if isinstance(part, str) else part for part in parts)


def varies(parts: Parts) -> bool:
    return any(isinstance(part, int) for part in parts)


def mentioned(command: str | list[str]) -> set[str]:
    """All that could be a placeholder's name in a command, folded."""
    text = command if isinstance(command, str) else "\n".join(command)
    return {fold(match[2]) for match in _BRACES.finditer(text) if match[2]}


def fold(name: str) -> str:
    """A name without the differences that people do not see or mean."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())
