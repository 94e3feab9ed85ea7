"""Rewriting a shell script so that its placeholders read variables.

A value is never part of the script, so a misjudged quote can split a value but cannot run it. Two places
would run it all the same. Arithmetic evaluates what it expands: placeholders there are reported, and must be
whole numbers. `sh -c` and `eval` parse their argument again: it is rewritten as a script of its own.

While a script is scanned each placeholder is one lone surrogate, a character that no input can hold.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from covey.formats.placeholders import Parts
from covey.model import limits
from covey.model.errors import InputError

_FIRST_MARK = 0xD800
_MARKS = 1024
_MARK = re.compile("[\ud800-\udbff]")
_SHELLS = frozenset(("sh", "ash", "bash", "dash", "ksh", "mksh", "zsh"))
_BEFORE_COMMAND = frozenset(("!", "{", "do", "elif", "else", "if", "then", "time", "until", "while"))
_COMPARISONS = frozenset(("-eq", "-ne", "-lt", "-le", "-gt", "-ge"))


def variable(position: int) -> str:
    return f"COVEY_VALUE_{position}"


def rewrite(parts: Parts) -> tuple[str, set[int]]:
    """The script, and the positions of the values that it does arithmetic on."""
    if any(isinstance(part, int) and part >= _MARKS for part in parts):
        raise InputError(f"a shell line takes at most {_MARKS:,} different values; give the command as words")
    text = "".join(part if isinstance(part, str) else chr(_FIRST_MARK + part) for part in parts)
    numbers: set[int] = set()
    try:
        return _Scanner(text, numbers).commands(), numbers
    except RecursionError:
        raise InputError("the shell line is nested too deeply; put it in a script") from None


def awaits_script(words: Sequence[str]) -> bool:
    """Whether these words end in a shell and its options, `-c` among them."""
    found = False
    for at in range(len(words) - 1, -1, -1):
        word = words[at]
        if word.startswith(("-", "+")):
            found = found or bool(re.fullmatch(r"-[A-Za-z]*c[A-Za-z]*", word))
        elif word.rpartition("/")[2] in _SHELLS:
            return found
        elif not (at and re.fullmatch(r"[-+][A-Za-z]*[oO]", words[at - 1])):  # as in `-o pipefail`
            break
    return False


def _references(text: str, before: str = "", after: str = "") -> str:
    # The `?` stops a shell that was started without the variable, as in a container, from using "".
    return _MARK.sub(lambda mark: f"{before}${{{variable(ord(mark[0]) - _FIRST_MARK)}?}}{after}", text)


@dataclass
class _Word:
    written: str = ""  # as it goes into the new script
    meaning: str = ""  # without its quotes, and with a hole for each expansion
    expansions: list[str] = field(default_factory=list)

    def add(self, written: str, meaning: str) -> None:
        self.written += written
        self.meaning += meaning


class _Scanner:
    """Each method consumes one construct, whose opening is consumed already, and returns its new text."""

    def __init__(self, text: str, numbers: set[int], depth: int = 0) -> None:
        if depth > limits.NESTING:
            raise RecursionError
        self.text = text
        self.at = 0
        self.numbers = numbers
        self.depth = depth
        self.hole = chr(0xDC00 + depth)

    def take(self, pattern: str) -> str:
        match = re.compile(pattern, re.DOTALL).match(self.text, self.at)
        if not match:
            return ""
        self.at = match.end()
        return match[0]

    def inner(self, text: str) -> "_Scanner":
        return _Scanner(text, self.numbers, self.depth + 1)

    def unfinished(self, opening: str) -> bool:
        if self.at == len(self.text):
            raise InputError(f"a {opening} in the shell line is not closed; close it")
        return True

    def count_on(self, text: str) -> None:
        self.numbers.update(ord(mark) - _FIRST_MARK for mark in _MARK.findall(text))

    def commands(self, substituted: bool = False) -> str:
        out: list[str] = []
        words: list[str] = []  # of the current command
        opened: list[str] = []  # "(", "[[" and "case", whose patterns end in a ")" that closes nothing
        documents: list[tuple[int, _Word, bool]] = []
        while self.unfinished("$(") if substituted else self.at < len(self.text):
            if token := self.take(r"[ \t]+|\\\n|#[^\n]*|<<<|<(?!<)&?|>[&|]?"):
                out.append(_references(token))
            elif token := self.take(r"<<-?[ \t]*"):
                delimiter = self.word()
                if _MARK.search(delimiter.meaning):
                    raise InputError("a placeholder cannot end a here-document; use a fixed word such as EOF")
                out += [token, delimiter.written]
                documents.append((len(out) - 1, delimiter, "-" in token))
            elif self.take(r"\(\("):
                out.append("((" + self.arithmetic("(", ")", 2))
            elif token := self.take(r"[\n;&|()]"):
                out.append(token)
                words = []
                if token == "\n":
                    for slot, delimiter, indented in documents:
                        out[slot], body = self.document(delimiter, indented)
                        out.append(body)
                    documents = []
                elif token == "(":
                    opened.append(token)
                elif token == ")" and opened[-1:] == ["("]:
                    opened.pop()
                elif token == ")" and substituted and not opened:
                    break
            else:
                word = self.word()
                out.append(self.argument(word, words, "[[" in opened))
                if not words and word.written in ("case", "[["):
                    opened.append(word.written)
                elif opened and (opened[-1], word.written) in (("case", "esac"), ("[[", "]]")):
                    opened.pop()
                if words or word.written not in _BEFORE_COMMAND:
                    words.append(word.meaning)
        return "".join(out)

    def argument(self, word: _Word, before: list[str], testing: bool) -> str:
        """A word, given what the command does with it."""
        if testing and before and word.meaning in _COMPARISONS:
            self.count_on(before[-1])
        if not _MARK.search(word.meaning):
            return word.written
        if before[:1] == ["let"] or (testing and before and before[-1] in _COMPARISONS):
            self.count_on(word.meaning)
        elif not before and (element := re.match(r"\w+\[(.*?)\]\+?=", word.meaning)):
            self.count_on(element[1])
        elif len(word.meaning) > 1 and (before[:1] == ["eval"] or before == ["trap"] or awaits_script(before)):
            script = self.inner(word.meaning).commands().replace("'", "'\\''")
            expansions = iter(word.expansions)
            return "'" + re.sub(self.hole, lambda _: f"'{next(expansions)}'", script) + "'"
        return word.written

    def word(self) -> _Word:
        word = _Word()
        while self.piece(word, r"[^ \t\n;&|()<>\\'\"`$]+|\$"):
            pass
        return word

    def piece(self, word: _Word, plain: str) -> bool:
        """Add the next piece of text outside quotes to `word`, if there is one."""
        if self.take("'"):
            text = self.take("[^']*")
            self.unfinished("'")
            word.add("'" + _references(text, "'\"", "\"'") + self.take("'"), text)
        elif self.take('"'):
            word.written += '"'
            while self.unfinished('"') and not self.take('"'):
                self.quoted_piece(word, in_string=True)
            word.written += '"'
        elif text := self.take(r"\$'(?:[^'\\]|\\.)*+'"):
            for number, part in enumerate(re.split(f"({_MARK.pattern})", text[2:-1])):
                if number % 2:
                    word.add(_references(part, '"', '"'), part)
                else:
                    word.add(f"$'{part}'", self.hole)
                    word.expansions.append(f"$'{part}'")
        elif text := self.take(r"\\.?"):
            word.add(_references(text[1], '"', '"') if _MARK.search(text) else text, text[1:].strip("\n"))
        elif text := self.expansion(quoted=False):
            word.add(text, self.hole)
            word.expansions.append(text)
        elif text := self.take(plain):
            word.add(_references(text, '"', '"'), text)
        else:
            return False
        return True

    def quoted_piece(self, word: _Word, in_string: bool) -> None:
        """The same between double quotes, or in a here-document."""
        if text := self.take(r'\\[$`"\\\n]'):
            word.add(text, text[1:].strip("\n"))
        elif self.take(r"\\"):
            word.add("\\\\", "\\")  # alone, it would escape the `$` of a reference
        elif text := self.expansion(quoted=True, in_string=in_string):
            word.add(text, self.hole)
            word.expansions.append(f'"{text}"')
        else:
            text = self.take(r'[^$`"\\]+|.')
            word.add(_references(text), text)

    def expansion(self, quoted: bool, in_string: bool = False) -> str:
        if self.take(r"\$\(\("):
            return "$((" + self.arithmetic("(", ")", 2)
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
        out = ""
        while depth and self.unfinished(opening):
            if not (text := self.expansion(quoted=True)):
                text = self.take(".")
                depth += (text == opening) - (text == closing)
                self.count_on(text)
            out += _references(text)
        return out

    def parameter(self, quoted: bool) -> str:
        word = _Word(self.take(r"[#!]?(?:\w+|[@*#?$!-])?"))
        if self.take(r"\["):
            word.written += "[" + self.arithmetic("[", "]")
        if self.take(r":(?![-=?+])"):
            return word.written + ":" + self.arithmetic("{", "}")
        # Between double quotes, a single quote is special in a pattern and nowhere else.
        plain_quotes = quoted and not self.text.startswith(tuple("#%/^,"), self.at)
        while self.unfinished("${") and not self.take(r"\}"):
            if plain_quotes and self.take("'"):
                word.written += "'"
            else:
                self.piece(word, r"[^}\\'\"`$]+|\$")
        return word.written + "}"

    def backticks(self, in_string: bool) -> str:
        body = self.take(r"(?:[^`\\]|\\.?)*+")
        self.unfinished("`")
        if _MARK.search(body):
            special = r'([$`\\"])' if in_string else r"([$`\\])"
            script = self.inner(re.sub(r"\\" + special, r"\1", body)).commands()
            body = re.sub(special, r"\\\1", script)
        return body + self.take("`")

    def document(self, delimiter: _Word, indented: bool) -> tuple[str, str]:
        """A here-document's delimiter, and its body with the closing line."""
        expansions = (text.strip('"') for text in delimiter.expansions)
        last = ("\t*" if indented else "") + re.escape(re.sub(self.hole, lambda _: next(expansions), delimiter.meaning))
        body = self.take(rf"(?:(?!{last}(?:\n|\Z))[^\n]*\n?)*")  # Before 3.11.5, `*+` loses its place here.
        end = self.take(r"[^\n]*\n?")
        if not _MARK.search(body):
            return delimiter.written, body + end
        if not re.search(r"""['"\\]""", delimiter.written):
            scanner, word = self.inner(body), _Word()
            while scanner.at < len(body):
                scanner.quoted_piece(word, in_string=False)
            return delimiter.written, word.written + end
        # Nothing expands under a quoted delimiter, so take a bare one and escape the body instead.
        bare = "COVEY_END"
        while bare in body:
            bare += "_"
        return bare, _references(re.sub(r"([$`\\])", r"\\\1", body)).removesuffix("\n") + f"\n{bare}\n"
