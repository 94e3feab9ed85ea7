"""The rewriting of a shell script so that its placeholders read variables.

A param is never part of the script, so a misjudged quote can split it but cannot run it. Two constructs would run it
all the same. Arithmetic evaluates what it expands: placeholders there are reported, and must be whole numbers.
`sh -c` and `eval` parse their argument again: it is rewritten as a script of its own.

While a script is scanned, each placeholder is a mark: one lone surrogate, a character that no input can hold.
"Word" has the shell's meaning here.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from covey.formats.placeholders import Parts
from covey.model import limits
from covey.model.errors import InputError

_FIRST_MARK = 0xD800
_MARK_COUNT = 1024
_MARK = re.compile("[\ud800-\udbff]")
_FIRST_HOLE = 0xDC00  # The surrogates from here on stand for expansions, with one for each depth of nesting.
_SHELLS = frozenset(("sh", "ash", "bash", "dash", "ksh", "mksh", "zsh"))
_BEFORE_COMMAND = frozenset(("!", "{", "do", "elif", "else", "if", "then", "time", "until", "while"))
_COMPARISONS = frozenset(("-eq", "-ne", "-lt", "-le", "-gt", "-ge"))
_CLOSING_WORDS = {"case": "esac", "[[": "]]"}
_BLANK_COMMENT_OR_REDIRECTION = r"[ \t]+|\\\n|#[^\n]*|<<<|<(?!<)&?|>[&|]?"


def variable_for(position: int) -> str:
    """Return the name of the variable that holds the param at this position."""
    return f"COVEY_VALUE_{position}"


def rewrite_script(parts: Parts) -> tuple[str, set[int]]:
    """Return the rewritten script, and the positions of the params that it does arithmetic on."""
    if any(isinstance(part, int) and part >= _MARK_COUNT for part in parts):
        raise InputError(f"a shell line takes at most {_MARK_COUNT:,} different values; give the command as words")
    text = "".join(part if isinstance(part, str) else chr(_FIRST_MARK + part) for part in parts)
    numeric_params: set[int] = set()
    try:
        return _Scanner(text, numeric_params).commands(), numeric_params
    except RecursionError:
        raise InputError("the shell line is nested too deeply; put it in a script") from None


def awaits_script(words: Sequence[str]) -> bool:
    """Return whether these words end in a shell and its options, with `-c` among them."""
    has_c_option = False
    for index in reversed(range(len(words))):
        word = words[index]
        if word.startswith(("-", "+")):
            if re.fullmatch(r"-[A-Za-z]*c[A-Za-z]*", word):
                has_c_option = True
            continue
        if word.rpartition("/")[2] in _SHELLS:
            return has_c_option
        is_option_value = index > 0 and re.fullmatch(r"[-+][A-Za-z]*[oO]", words[index - 1])  # As in `-o pipefail`.
        if not is_option_value:
            return False
    return False


def _with_references(text: str, before: str = "", after: str = "") -> str:
    """Return the text with each mark replaced by a reference to its variable, between `before` and `after`."""
    # The `?` stops a shell that was started without the variable, as in a container, from using "".
    return _MARK.sub(lambda mark: f"{before}${{{variable_for(ord(mark[0]) - _FIRST_MARK)}?}}{after}", text)


@dataclass
class _Word:
    """A word of the script, as far as it has been scanned."""

    written: str = ""  # How it goes into the new script.
    meaning: str = ""  # What a command would get: it has no quotes, and a hole for each expansion.
    expansions: list[str] = field(default_factory=list)  # The text that belongs in each hole.

    def add(self, written: str, meaning: str) -> None:
        self.written += written
        self.meaning += meaning


class _HereDocument(NamedTuple):
    """A here-document whose body will start after the current line."""

    output_index: int  # Where its delimiter is in the output, since that may have to change.
    delimiter: _Word
    strips_tabs: bool


@dataclass
class _CommandList:
    """What is known, so far, of the list of commands that is being scanned."""

    output: list[str] = field(default_factory=list)
    words: list[str] = field(default_factory=list)  # The meanings of the current command's words.
    # These are "(", "[[" and "case". The patterns of a "case" end in a ")" that closes nothing.
    open_constructs: list[str] = field(default_factory=list)
    here_documents: list[_HereDocument] = field(default_factory=list)


class _Scanner:
    """Scans one script.

    Each method that is named for a construct consumes one, whose opening is consumed already, and returns its new text.
    """

    def __init__(self, text: str, numeric_params: set[int], depth: int = 0) -> None:
        if depth > limits.NESTING:
            raise RecursionError
        self.text = text
        self.offset = 0
        self.numeric_params = numeric_params
        self.depth = depth
        self.hole = chr(_FIRST_HOLE + depth)

    def take(self, pattern: str) -> str:
        """Consume and return the text that matches here, or return "" if none does."""
        match = re.compile(pattern, re.DOTALL).match(self.text, self.offset)
        if not match:
            return ""
        self.offset = match.end()
        return match[0]

    def take_closing(self, opening: str, closing_pattern: str) -> bool:
        """Consume what closes `opening` if it comes next, and return whether it did. The text must not end here."""
        self.refuse_end(opening)
        return bool(self.take(closing_pattern))

    def at_end(self) -> bool:
        return self.offset == len(self.text)

    def refuse_end(self, opening: str) -> None:
        """Raise an error if the text ends here, where `opening` is not closed."""
        if self.at_end():
            raise InputError(f"a {opening} in the shell line is not closed; close it")

    def nested(self, text: str) -> "_Scanner":
        return _Scanner(text, self.numeric_params, self.depth + 1)

    def require_numbers(self, text: str) -> None:
        """Note that the params in this text stand in arithmetic."""
        self.numeric_params.update(ord(mark) - _FIRST_MARK for mark in _MARK.findall(text))

    def commands(self, substituted: bool = False) -> str:
        """Scan to the end of the text or, if the commands are `substituted`, to the bracket that closes the `$(`."""
        state = _CommandList()
        while not self.at_end():
            if token := self.take(_BLANK_COMMENT_OR_REDIRECTION):
                state.output.append(_with_references(token))
            elif token := self.take(r"<<-?[ \t]*"):
                self.add_here_delimiter(state, token)
            elif self.take(r"\(\("):
                state.output.append("((" + self.arithmetic("(", ")", depth=2))
            elif substituted and not state.open_constructs and self.take(r"\)"):
                return "".join(state.output) + ")"
            elif token := self.take(r"[\n;&|()]"):
                self.add_separator(state, token)
            else:
                self.add_word(state)
        if substituted:
            self.refuse_end("$(")
        return "".join(state.output)

    def add_here_delimiter(self, state: _CommandList, operator: str) -> None:
        delimiter = self.word()
        if _MARK.search(delimiter.meaning):
            raise InputError("a placeholder cannot end a here-document; use a fixed word such as EOF")
        state.output += [operator, delimiter.written]
        state.here_documents.append(_HereDocument(len(state.output) - 1, delimiter, strips_tabs="-" in operator))

    def add_separator(self, state: _CommandList, separator: str) -> None:
        """End the current command. After a line's end come the bodies of its here-documents."""
        state.output.append(separator)
        state.words = []
        if separator == "\n":
            for document in state.here_documents:
                delimiter, body = self.here_document(document.delimiter, document.strips_tabs)
                state.output[document.output_index] = delimiter
                state.output.append(body)
            state.here_documents = []
        elif separator == "(":
            state.open_constructs.append(separator)
        elif separator == ")" and state.open_constructs[-1:] == ["("]:
            state.open_constructs.pop()

    def add_word(self, state: _CommandList) -> None:
        word = self.word()
        opened = state.open_constructs
        state.output.append(self.rewrite_argument(word, state.words, in_test="[[" in opened))
        if not state.words and word.written in _CLOSING_WORDS:
            opened.append(word.written)
        elif opened and word.written == _CLOSING_WORDS.get(opened[-1]):
            opened.pop()
        if state.words or word.written not in _BEFORE_COMMAND:
            state.words.append(word.meaning)

    def rewrite_argument(self, word: _Word, before: list[str], in_test: bool) -> str:
        """Return a word's new text, given what its command will do with it. `before` has the command's other words."""
        if in_test and before and word.meaning in _COMPARISONS:
            self.require_numbers(before[-1])
        if not _MARK.search(word.meaning):
            return word.written
        if not before:
            if array_assignment := re.match(r"\w+\[(.*?)\]\+?=", word.meaning):
                self.require_numbers(array_assignment[1])
            return word.written
        if before[0] == "let" or (in_test and before[-1] in _COMPARISONS):
            self.require_numbers(word.meaning)
            return word.written
        is_lone_param = len(word.meaning) == 1  # As a script, that is meant to be run.
        if not is_lone_param and (before[0] == "eval" or before == ["trap"] or awaits_script(before)):
            script = self.nested(word.meaning).commands().replace("'", "'\\''")
            expansions = iter(word.expansions)
            return "'" + re.sub(self.hole, lambda _: f"'{next(expansions)}'", script) + "'"
        return word.written

    def word(self) -> _Word:
        word = _Word()
        while self.add_piece(word, r"[^ \t\n;&|()<>\\'\"`$]+|\$"):
            pass
        return word

    def add_piece(self, word: _Word, plain_pattern: str) -> bool:
        """Add to a word its next piece, which starts outside quotes, and return whether there was one."""
        if self.take("'"):
            text = self.take("[^']*")
            self.take_closing("'", "'")
            word.add("'" + _with_references(text, "'\"", "\"'") + "'", text)
        elif self.take('"'):
            word.written += '"'
            while not self.take_closing('"', '"'):
                self.add_quoted_piece(word, in_string=True)
            word.written += '"'
        elif text := self.take(r"\$'(?:[^'\\]|\\.)*+'"):
            self.add_ansi_c_string(word, text[2:-1])
        elif text := self.take(r"\\.?"):
            escaped = text[1:]
            written = _with_references(escaped, '"', '"') if _MARK.search(escaped) else text
            word.add(written, escaped.strip("\n"))
        elif text := self.expansion(quoted=False):
            word.add(text, self.hole)
            word.expansions.append(text)
        elif text := self.take(plain_pattern):
            word.add(_with_references(text, '"', '"'), text)
        else:
            return False
        return True

    def add_ansi_c_string(self, word: _Word, body: str) -> None:
        """Add the body of a `$'...'` to a word. Nothing expands in one, so it is closed around each placeholder."""
        for part in re.split(f"({_MARK.pattern})", body):
            if _MARK.fullmatch(part):
                word.add(_with_references(part, '"', '"'), part)
            else:
                word.add(f"$'{part}'", self.hole)
                word.expansions.append(f"$'{part}'")

    def add_quoted_piece(self, word: _Word, in_string: bool) -> None:
        """Add to a word its next piece between double quotes or, without `in_string`, in a here-document."""
        if text := self.take(r'\\[$`"\\\n]'):
            word.add(text, text[1:].strip("\n"))
        elif self.take(r"\\"):
            word.add("\\\\", "\\")  # Alone, it would escape the `$` of a reference.
        elif text := self.expansion(quoted=True, in_string=in_string):
            word.add(text, self.hole)
            word.expansions.append(f'"{text}"')
        else:
            text = self.take(r'[^$`"\\]+|.')
            word.add(_with_references(text), text)

    def expansion(self, quoted: bool, in_string: bool = False) -> str:
        """Scan the expansion that starts here, with its opening, or return "" if none does."""
        if self.take(r"\$\(\("):
            return "$((" + self.arithmetic("(", ")", depth=2)
        if self.take(r"\$\["):
            return "$[" + self.arithmetic("[", "]")
        if self.take(r"\$\("):
            return "$(" + self.commands(substituted=True)
        if self.take(r"\$\{"):
            return "${" + self.parameter(quoted)
        if self.take("`"):
            return "`" + self.backticks(in_string)
        return self.take(r"\$(?:[A-Za-z_][A-Za-z0-9_]*|[0-9@*#?$!-])")

    def arithmetic(self, opening: str, closing: str, depth: int = 1) -> str:
        """Scan an expression up to the bracket that closes the `depth` brackets which are open."""
        output = ""
        while depth:
            self.refuse_end(opening)
            text = self.expansion(quoted=True)
            if not text:
                text = self.take(".")
                self.require_numbers(text)
                if text == opening:
                    depth += 1
                elif text == closing:
                    depth -= 1
            output += _with_references(text)
        return output

    def parameter(self, quoted: bool) -> str:
        """Scan the rest of a `${...}`. Its subscript, offset and length are arithmetic."""
        word = _Word(self.take(r"[#!]?(?:\w+|[@*#?$!-])?"))
        if self.take(r"\["):
            word.written += "[" + self.arithmetic("[", "]")
        if self.take(r":(?![-=?+])"):
            return word.written + ":" + self.arithmetic("{", "}")
        # Between double quotes, a single quote is special in a pattern and nowhere else.
        is_pattern = self.text.startswith(("#", "%", "/", "^", ","), self.offset)
        while not self.take_closing("${", r"\}"):
            if quoted and not is_pattern and self.take("'"):
                word.written += "'"
            else:
                self.add_piece(word, r"[^}\\'\"`$]+|\$")
        return word.written + "}"

    def backticks(self, in_string: bool) -> str:
        """Scan a command between backticks, which is a script of its own with one more level of escapes."""
        body = self.take(r"(?:[^`\\]|\\.?)*+")
        self.take_closing("`", "`")
        if _MARK.search(body):
            special = r'([$`\\"])' if in_string else r"([$`\\])"
            unescaped = re.sub(r"\\" + special, r"\1", body)
            body = re.sub(special, r"\\\1", self.nested(unescaped).commands())
        return body + "`"

    def here_document(self, delimiter: _Word, strips_tabs: bool) -> tuple[str, str]:
        """Return a here-document's new delimiter, and its new body with the closing line."""
        expansions = (text.strip('"') for text in delimiter.expansions)
        closing = re.escape(re.sub(self.hole, lambda _: next(expansions), delimiter.meaning))
        if strips_tabs:
            closing = "\t*" + closing
        body = self.take(rf"(?:(?!{closing}(?:\n|\Z))[^\n]*\n?)*")  # Before Python 3.11.5, `*+` loses its place here.
        closing_line = self.take(r"[^\n]*\n?")
        if not _MARK.search(body):
            return delimiter.written, body + closing_line
        if not re.search(r"""['"\\]""", delimiter.written):
            scanner = self.nested(body)
            word = _Word()
            while not scanner.at_end():
                scanner.add_quoted_piece(word, in_string=False)
            return delimiter.written, word.written + closing_line
        # Nothing expands under a quoted delimiter, so take a bare one and escape the body instead.
        bare = "COVEY_END"
        while bare in body:
            bare += "_"
        escaped = re.sub(r"([$`\\])", r"\\\1", body)
        return bare, _with_references(escaped).removesuffix("\n") + f"\n{bare}\n"
