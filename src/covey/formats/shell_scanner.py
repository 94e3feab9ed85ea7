"""The scanner of shell scripts, which finds their commands and makes their placeholders read variables.

A param is never part of the script, so a misjudged quote can split it but cannot run it. `eval`, `trap` and `sh -c`
parse their arguments again, so those are rewritten as scripts of their own. Every other place where a shell evaluates
text is reported to the `ValueRules`.
"""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from covey.formats.shell_commands import FIRST_MARK, MARK, SimpleCommand, Word, awaits_script, params_in
from covey.formats.shell_value_rules import ValueRules
from covey.model import limits
from covey.model.errors import InputError

_FIRST_HOLE = 0xDC00  # The surrogates from here on stand for expansions, with one for each depth of nesting.
_KEYWORD = re.compile(r"[!{}]|coproc|do|done|elif|else|esac|fi|function|if|then|time|until|while")
_CLOSING_WORDS = {"case": "esac", "[[": "]]"}
_BLANK_OR_COMMENT = r"[ \t]+|\\\n|#[^\n]*"
_REDIRECTION = r"(?:[0-9]*(?:<<<|<<-?|<[&>]|>[&|>]|[<>](?!\())|&>>?)[ \t]*"
_SEPARATOR = r";;&?|;&|&&|\|[|&]|[\n;&|()]"


def variable_for(position: int) -> str:
    """Return the name of the variable that holds the param at this position."""
    return f"COVEY_VALUE_{position}"


def _with_references(text: str, before: str = "", after: str = "") -> str:
    """Return the text with each mark replaced by a reference to its variable, between `before` and `after`."""
    # The `?` stops a shell that was started without the variable, as in a container, from using "".
    return MARK.sub(lambda mark: f"{before}${{{variable_for(ord(mark[0]) - FIRST_MARK)}?}}{after}", text)


@dataclass
class Findings:
    """What has been found in the text that one shell runs. A shell that it starts shares only the `values`."""

    values: ValueRules = field(default_factory=ValueRules)
    commands: list[SimpleCommand] = field(default_factory=list)
    expansions: list[str] = field(default_factory=list)  # The text of each, and of each `((...))` and array.


class _HereDocument(NamedTuple):
    """A here-document whose body will start after the current line."""

    delimiter: Word  # Its text may have to change.
    strips_tabs: bool


@dataclass
class _CommandList:
    """What is known, so far, of the list of commands that is being scanned."""

    output: list[str | Word] = field(default_factory=list)  # A word's text is final only when its command has ended.
    ended: list[SimpleCommand] = field(default_factory=list)
    command: SimpleCommand = field(default_factory=SimpleCommand)
    # These are "(", "[[" and "case". The patterns of a "case" end in a ")" that closes nothing.
    open_constructs: list[str] = field(default_factory=list)
    here_documents: list[_HereDocument] = field(default_factory=list)


class Scanner:
    """Scans one script, in which each placeholder is a mark.

    Each method that is named for a construct consumes one, whose opening is consumed already, and returns its new text.
    """

    def __init__(self, text: str, findings: Findings, depth: int = 0) -> None:
        if depth > limits.NESTING:
            raise RecursionError
        self.text = text
        self.offset = 0
        self.findings = findings
        self.values = findings.values
        self.depth = depth
        self.hole = chr(_FIRST_HOLE + depth)
        self.lists: list[list[SimpleCommand]] = []  # The commands of each `$(...)`, and last those of the script.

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

    def nested(self, text: str, findings: Findings | None = None) -> "Scanner":
        return Scanner(text, findings or self.findings, self.depth + 1)

    def nested_script(self, text: str, findings: Findings | None = None) -> str | None:
        """Scan a script that is parsed again, and return its new text, or None if it has no placeholder."""
        try:
            script = self.nested(text, findings).commands()
        except InputError:
            if MARK.search(text):
                raise
            return None  # Its expansions may close what seems to be open.
        return script if MARK.search(text) else None

    def commands(self, substituted: bool = False) -> str:
        """Scan to the end of the text or, if the commands are `substituted`, to the bracket that closes the `$(`."""
        state = _CommandList()
        while not self.at_end():
            start = self.offset
            if token := self.take(_BLANK_OR_COMMENT):
                state.output.append(_with_references(token))
            elif token := self.take(_REDIRECTION):
                self.add_redirection(state, token)
                self.extend(state.command, start)
            elif self.take(r"\(\("):
                expression = "((" + self.arithmetic("(", ")", depth=2)
                self.findings.expansions.append(expression)
                self.add_word(state, Word(expression, "(("), start)
            elif substituted and not state.open_constructs and self.take(r"\)"):
                return self.end_list(state) + ")"
            elif token := self.take(_SEPARATOR):
                self.add_separator(state, token)
            else:
                self.add_word(state, self.word(), start)
        if substituted:
            self.refuse_end("$(")
        return self.end_list(state)

    def extend(self, command: SimpleCommand, start: int) -> None:
        """Make a command reach over the text from `start` up to here."""
        if command.start < 0:
            command.start = start
        command.end = self.offset

    def add_redirection(self, state: _CommandList, token: str) -> None:
        operator = token.rstrip()
        target = self.word()
        state.output += [token, target]
        state.command.redirections.append((operator, target))
        if operator.lstrip("0123456789") in ("<<", "<<-"):
            if MARK.search(target.meaning):
                raise InputError("a placeholder cannot end a here-document; use a fixed word such as EOF")
            state.here_documents.append(_HereDocument(target, strips_tabs="-" in operator))

    def add_separator(self, state: _CommandList, separator: str) -> None:
        """End the current command. After a line's end come the bodies of its here-documents."""
        state.output.append(separator)
        if separator == "(" and state.command.words:
            self.values.note_function(state.command.words[-1].meaning)
        self.end_command(state, separator)
        if separator == "\n":
            for delimiter, strips_tabs in state.here_documents:
                delimiter.written, body = self.here_document(delimiter, strips_tabs)
                state.output.append(body)
            state.here_documents = []
        elif separator == "(":
            state.open_constructs.append(separator)
        elif separator == ")" and state.open_constructs[-1:] == ["("]:
            state.open_constructs.pop()

    def add_word(self, state: _CommandList, word: Word, start: int) -> None:
        if word.written == "do" and len(state.command.words) == 2 and state.command.words[0].written == "for":
            self.end_command(state, " ")  # `for name do` needs no separator.
        command, opened = state.command, state.open_constructs
        state.output.append(word)
        if not command.words and word.written in _CLOSING_WORDS:
            opened.append(word.written)
        if "[[" in opened:
            command.in_test = True
        may_close = command.in_test or not command.words or command.words[-1].written == "in"
        if opened and may_close and word.written == _CLOSING_WORDS.get(opened[-1]):
            opened.pop()
        if command.keywords[-1:] == ["function"]:
            self.values.note_function(word.meaning)
            command.keywords.append(word.written)
        elif not command.words and not command.in_test and _KEYWORD.fullmatch(word.written):
            command.keywords.append(word.written)
        else:
            command.words.append(word)
            self.extend(command, start)

    def end_command(self, state: _CommandList, separator: str) -> None:
        command, state.command = state.command, SimpleCommand()
        command.separator = separator
        state.ended.append(command)
        self.findings.commands.append(command)
        self.values.note_command(command)
        if words := command.own_script():
            self.rewrite_as_script(words, self.findings)
            return
        for index, word in enumerate(command.words):
            if not word.meaning.startswith(("-", "+")) and awaits_script(command.words[:index]):
                self.values.in_inner_shell |= params_in(word.meaning)
                self.rewrite_as_script([word], Findings(self.values))

    def end_list(self, state: _CommandList) -> str:
        self.end_command(state, "")
        self.lists.append(state.ended)
        return "".join(item if isinstance(item, str) else item.written for item in state.output)

    def rewrite_as_script(self, words: list[Word], findings: Findings) -> None:
        """Rewrite words that a shell will join and parse again. The first of them becomes the whole script."""
        if len(words) == 1 and words[0].is_lone_param:  # As a whole script, it is meant to be run.
            return
        for word in words:
            self.values.note_code(word.expanded)
        script = self.nested_script(" ".join(word.meaning for word in words), findings)
        if script is None:
            return
        expansions = iter([text for word in words for text in word.expansions])
        for word in words:
            word.written = ""
        quoted = script.replace("'", "'\\''")
        words[0].written = "'" + re.sub(self.hole, lambda _: f"'{next(expansions)}'", quoted) + "'"

    def word(self) -> Word:
        word = Word()
        while self.add_bracketed(word) or self.add_piece(word, r"[^ \t\n;&|()<>\\'\"`$]+|\$"):
            pass
        return word

    def add_bracketed(self, word: Word) -> bool:
        """Add to a word the process substitution or the array that starts here, and return whether there was one."""
        start = self.offset
        if opening := self.take(r"[<>]\("):
            text = opening + self.commands(substituted=True)
        elif re.fullmatch(r"\w+\+?=", word.written) and self.take(r"\("):
            text = "(" + self.array()
        else:
            return False
        self.findings.expansions.append(text)
        self.add_expansion(word, text, text, start)
        return True

    def array(self) -> str:
        output = ""
        while not self.take_closing("(", r"\)"):
            start = self.offset
            text = self.take(rf"{_BLANK_OR_COMMENT}|\n") or self.word().written or self.take(".")
            if text.startswith("["):
                self.values.note_evaluated(self.text[start : self.offset])
            output += _with_references(text)
        return output + ")"

    def add_expansion(self, word: Word, written: str, in_hole: str, start: int) -> None:
        """Add to a word the expansion that reaches from `start` up to here."""
        word.add(written, self.hole)
        word.expansions.append(in_hole)
        word.expanded += f" {self.text[start : self.offset]}"

    def add_piece(self, word: Word, plain_pattern: str) -> bool:
        """Add to a word its next piece, which starts outside quotes, and return whether there was one."""
        start = self.offset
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
            self.findings.expansions.append(text)
            self.add_ansi_c_string(word, text[2:-1])
        elif text := self.take(r"\\.?"):
            escaped = text[1:]
            written = _with_references(escaped, '"', '"') if MARK.search(escaped) else text
            word.add(written, escaped.strip("\n"))
        elif text := self.expansion(quoted=False):
            self.add_expansion(word, text, text, start)
        elif text := self.take(plain_pattern):
            word.add(_with_references(text, '"', '"'), text, is_quoted=False)
        else:
            return False
        return True

    def add_ansi_c_string(self, word: Word, body: str) -> None:
        """Add the body of a `$'...'` to a word. Nothing expands in one, so it is closed around each placeholder."""
        for part in re.split(f"({MARK.pattern})", body):
            if MARK.fullmatch(part):
                word.add(_with_references(part, '"', '"'), part)
            else:
                word.add(f"$'{part}'", self.hole)
                word.expansions.append(f"$'{part}'")

    def add_quoted_piece(self, word: Word, in_string: bool) -> None:
        """Add to a word its next piece between double quotes or, without `in_string`, in a here-document."""
        start = self.offset
        if text := self.take(r'\\[$`"\\\n]'):
            word.add(text, text[1:].strip("\n"))
        elif self.take(r"\\"):
            word.add("\\\\", "\\")  # Alone, it would escape the `$` of a reference.
        elif text := self.expansion(quoted=True, in_string=in_string):
            self.add_expansion(word, text, f'"{text}"', start)
        else:
            text = self.take(r'[^$`"\\]+|.')
            word.add(_with_references(text), text)

    def expansion(self, quoted: bool, in_string: bool = False) -> str:
        """Scan the expansion that starts here, with its opening, or return "" if none does."""
        if self.take(r"\$\(\("):
            text = "$((" + self.arithmetic("(", ")", depth=2)
        elif self.take(r"\$\["):
            text = "$[" + self.arithmetic("[", "]")
        elif self.take(r"\$\("):
            text = "$(" + self.commands(substituted=True)
        elif self.take(r"\$\{"):
            text = "${" + self.parameter(quoted)
        elif self.take("`"):
            text = "`" + self.backticks(in_string)
        else:
            text = self.take(r"\$(?:[A-Za-z_][A-Za-z0-9_]*|[0-9@*#?$!-])")
        if text:
            self.findings.expansions.append(text)
        return text

    def arithmetic(self, opening: str, closing: str, depth: int = 1) -> str:
        """Scan an expression up to the bracket that closes the `depth` brackets which are open."""
        start = self.offset
        output = ""
        while depth:
            self.refuse_end(opening)
            text = self.expansion(quoted=True)
            if not text:
                text = self.take(".")
                self.values.note_number(text)
                if text == opening:
                    depth += 1
                elif text == closing:
                    depth -= 1
            output += _with_references(text)
        self.values.note_evaluated(self.text[start : self.offset])
        return output

    def parameter(self, quoted: bool) -> str:
        """Scan the rest of a `${...}`. Its subscript, offset and length are arithmetic."""
        start = self.offset
        name = self.take(r"[#!]?(?:\w+|[@*#?$!-])?")
        word = Word(name)
        if name.startswith("!"):
            self.values.note_evaluated(f"${name[1:]}")
        if self.take(r"\["):
            word.written += "[" + self.arithmetic("[", "]")
        if self.take(r":(?![-=?+])"):
            return word.written + ":" + self.arithmetic("{", "}")
        if self.text.startswith("@P", self.offset):  # It is expanded as a prompt.
            self.values.note_code(f"${name}")
        assigns = self.text.startswith(("=", ":="), self.offset)
        # Between double quotes, a single quote is special in a pattern and nowhere else.
        is_pattern = self.text.startswith(("#", "%", "/", "^", ","), self.offset)
        while not self.take_closing("${", r"\}"):
            if quoted and not is_pattern and self.take("'"):
                word.written += "'"
            else:
                self.add_piece(word, r"[^}\\'\"`$]+|\$")
        if assigns:
            self.values.note_assignment(name, self.text[start : self.offset])
        return word.written + "}"

    def backticks(self, in_string: bool) -> str:
        """Scan a command between backticks, which is a script of its own with one more level of escapes."""
        body = self.take(r"(?:[^`\\]|\\.?)*+")
        self.take_closing("`", "`")
        special = r'([$`\\"])' if in_string else r"([$`\\])"
        if script := self.nested_script(re.sub(r"\\" + special, r"\1", body)):
            body = re.sub(special, r"\\\1", script)
        return body + "`"

    def here_document(self, delimiter: Word, strips_tabs: bool) -> tuple[str, str]:
        """Return a here-document's new delimiter, and its new body with the closing line."""
        expansions = (text.strip('"') for text in delimiter.expansions)
        closing = re.escape(re.sub(self.hole, lambda _: next(expansions), delimiter.meaning))
        if strips_tabs:
            closing = "\t*" + closing
        body = self.take(rf"(?:(?!{closing}(?:\n|\Z))[^\n]*\n?)*")  # Before Python 3.11.5, `*+` loses its place here.
        closing_line = self.take(r"[^\n]*\n?")
        self.values.note_printed(body)
        is_expanded = not re.search(r"""['"\\]""", delimiter.written)
        word = Word()
        if is_expanded:
            scanner = self.nested(body)
            while not scanner.at_end():
                scanner.add_quoted_piece(word, in_string=False)
        if not MARK.search(body):
            return delimiter.written, body + closing_line
        if is_expanded:
            return delimiter.written, word.written + closing_line
        # Nothing expands under a quoted delimiter, so take a bare one and escape the body instead.
        bare = "COVEY_END"
        while bare in body:
            bare += "_"
        escaped = re.sub(r"([$`\\])", r"\\\1", body)
        return bare, _with_references(escaped).removesuffix("\n") + f"\n{bare}\n"
