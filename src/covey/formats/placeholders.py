"""The search for placeholders, `{name}`, in text that is full of other braces, such as those of awk and the shell."""

import re
import unicodedata
from collections.abc import Sequence

from covey.formats.text_input import encoded
from covey.model.errors import InputError
from covey.model.task_spec import Pattern

Parts = list[str | int]
"""Pieces of text, none of them empty, mixed with the positions of the params that go between them."""

_BRACES = re.compile(r"\{\{(?P<escaped>[^{}\n]*)\}\}|(?<!\$)\{(?P<name>[^{}\n]*)\}")
_FORMATTED = re.compile(r"(.+):(?:0[0-9]+|[0-9]*(?:\.[0-9]+)?[dfeg])")  # As in Python's `{seed:03}`.
_CLOSE_PHRASE = 0.8  # This is the similarity from which a phrase counts as a misspelt name.


class Placeholders:
    """The names that a command may use. A name gets its position among a task's params when it is first used.

    A column is an index in `names`. `origin` has the words with which a message says where the names come from.
    `unnamed` is the column for which `{}` stands.
    """

    def __init__(self, names: Sequence[str], origin: str = "", unnamed: int | None = None) -> None:
        self.names = names
        self.used: list[int] = []  # The column of each param.
        self._origin = origin
        self._columns: dict[str, list[int]] = {}  # By folded name.
        for column, name in enumerate(names):
            if name:
                self._columns.setdefault(fold(name), []).append(column)
        if unnamed is not None:
            self._columns[""] = [unnamed]

    def use(self, column: int) -> int:
        """Make a column one of the params, unless it is already, and return its position."""
        if column not in self.used:
            self.used.append(column)
        return self.used.index(column)

    def name_at(self, position: int) -> str:
        """Return the name of the param at this position."""
        return self.names[self.used[position]]

    def split(self, text: str) -> Parts:
        """Split text at its placeholders. `{{name}}` gives `{name}`, and braces that hold no name stay as they are."""
        parts: Parts = []
        literal = ""
        consumed = 0
        for match in _BRACES.finditer(text):
            is_escaped = match["escaped"] is not None
            if not self._is_meant_as_name(match["escaped"] if is_escaped else match["name"]):
                continue
            literal += text[consumed : match.start()]
            consumed = match.end()
            if is_escaped:
                literal += "{" + match["escaped"] + "}"
            else:
                parts += [literal, self.use(self._column_of(match["name"]))]
                literal = ""
        parts.append(literal + text[consumed:])
        return [part for part in parts if part != ""]

    def _is_meant_as_name(self, text: str) -> bool:
        """Return whether braces around this text are meant for covey, be the name right or wrong."""
        folded = fold(text)
        if folded in self._columns and (folded or not text):
            return True
        if not folded:
            return False
        if ".." not in text and re.sub(r"(?<=.)[-.]", "_", text).isidentifier():  # `{a..z}` is the shell's.
            return True
        formatted = _FORMATTED.fullmatch(folded)
        if formatted and formatted[1] in self._columns:
            return True
        return self._is_misspelt_phrase(folded)

    def _is_misspelt_phrase(self, folded: str) -> bool:
        """Tell a slip such as `{sampel name}` or `{sample no}` from `{print NR}`, which belongs to awk."""
        phrases = [name for name in self._columns if re.search(r"\w", name) and not name.isidentifier()]
        if not phrases and " " not in folded:
            return False
        shares_a_word = any(set(phrase.split()) & set(folded.split()) for phrase in phrases)
        if shares_a_word and re.fullmatch(r"\w+( \w+)+", folded):
            return True
        if folded.replace(" ", "_") in self._columns:
            return True
        from difflib import get_close_matches

        return bool(get_close_matches(folded, phrases, n=1, cutoff=_CLOSE_PHRASE))

    def _column_of(self, name: str) -> int:
        """Return the one column that a name means. An exact match outranks those that agree only when folded."""
        columns = self._columns.get(fold(name), [])
        exact = [column for column in columns if self.names[column] == name.strip()]
        found = exact or columns
        if not found:
            raise self._unknown_error(name)
        if len(found) > 1:
            both = " and ".join(f'"{self.names[column]}"' for column in found)
            raise InputError(f"{{{name}}} could mean {both}{self._origin}; rename one of them")
        return found[0]

    def _unknown_error(self, name: str) -> InputError:
        from difflib import get_close_matches

        close = get_close_matches(name.lower(), self._columns, n=1)
        guess = f'did you mean "{close[0]}"? ' if close else ""
        known = ", ".join(f"{{{each}}}" for each in self.names if each) or "none"
        return InputError(
            f"unknown placeholder {{{name}}}; {guess}"
            f"known{self._origin}: {known}; write {{{{{name}}}}} for the braces themselves"
        )


def pattern_of(parts: Parts) -> Pattern:
    """Return the parts with their text encoded, as a template holds them."""
    return tuple(encoded(part) if isinstance(part, str) else part for part in parts)


def has_placeholder(parts: Parts) -> bool:
    return any(isinstance(part, int) for part in parts)


def mentioned_names(command: str | list[str]) -> set[str]:
    """Return all that could be a placeholder's name in a command, folded."""
    text = command if isinstance(command, str) else "\n".join(command)
    return {fold(match["name"]) for match in _BRACES.finditer(text) if match["name"]}


def fold(name: str) -> str:
    """Return a name without the differences that people do not see or mean: of case, blanks and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())
