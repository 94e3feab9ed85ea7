"""The rules for params that reach a place where a shell evaluates text, and that no rewriting can protect.

Arithmetic and the names of variables evaluate `$(...)` in what they are given. So does a script that is put together
from variables or from a command's output. A param can get there through variables, so the script's assignments are
followed, without regard to their order. The values of such a param are then checked before anything runs.
"""

import re
from collections import defaultdict
from typing import NamedTuple

from covey.formats.shell_commands import ASSIGNMENT, C_OPTION, MARK, SimpleCommand, Word, awaits_script, params_in


class Rule(NamedTuple):
    """What a param's values must look like, and what to tell the user of one that does not."""

    allowed: re.Pattern[bytes]
    reason: str


_NUMBER = Rule(re.compile(rb"[-+]?[0-9]+"), "stands in shell arithmetic; only whole numbers can stand there")
_ONE_WORD = Rule(
    re.compile(rb"""[^\s$`\\;&|()<>'"{}]*"""),
    "reaches a script through a variable, a pipe or a command's output, where it would be run as code; "
    "write the placeholder in the script itself, or pass it to the script as an argument",
)
_NO_SUBSTITUTION = Rule(
    re.compile(rb"(?:[^$`<>]|[$<>](?![({\[]|\Z))*"),
    "bash could run it, since the line has a value in arithmetic or as a variable's name; move that into a script",
)

# These two stand in for variables.
_ARGUMENTS = "@"  # The positional parameters.
_PRINTED = "<"  # What `echo`, `printf` and here-documents give to other commands.

_VARIABLE = re.compile(r"[A-Za-z_]\w*|\$\{?[0-9@*]")
_COMPARISONS = frozenset(("-eq", "-ne", "-lt", "-le", "-gt", "-ge"))
_READERS = frozenset(("read", "mapfile", "readarray"))
_TAKE_NAMES = frozenset(("declare", "typeset", "unset", "getopts", "wait"))
_TAKE_ASSIGNMENTS = frozenset(("export", "local", "readonly"))
_TAKE_CODE = frozenset(("alias", "compgen", "complete"))
_STANDARD_INPUT = ("-", "/dev/stdin", "/dev/fd/0")


class ValueRules:
    """Collects where the params of a script go, and then gives the rule for each."""

    def __init__(self) -> None:
        self.in_inner_shell: set[int] = set()  # The params in the script of a shell that this one starts.
        self._numbers: set[int] = set()
        self._sources: defaultdict[str, list[str]] = defaultdict(list)  # By variable, or by the program that gets them.
        self._functions: list[str] = []
        # Bash evaluates these variables by itself.
        self._evaluated = ["RANDOM SRANDOM OPTIND HISTCMD"]
        self._code = ["PS4 BASH_ENV PROMPT_COMMAND"]

    def rules(self, params: set[int]) -> dict[int, Rule]:
        """Return the rule of each param that has one, by its position."""
        for function in self._functions:
            self._sources[_ARGUMENTS] += self._sources[f"{function}()"]
            self._sources[function].append(_PRINTED)
        rules = {}
        if self._params_reaching(self._evaluated) - self._numbers:
            rules = dict.fromkeys(params, _NO_SUBSTITUTION)  # One value can name the variable that holds another.
        rules |= dict.fromkeys(self._params_reaching(self._code), _ONE_WORD)
        return rules | dict.fromkeys(self._numbers, _NUMBER)

    def note_number(self, text: str) -> None:
        """Note that the params in this text stand in arithmetic themselves."""
        self._numbers |= params_in(text)

    def note_evaluated(self, text: str) -> None:
        """Note that what this text expands to is taken as arithmetic, or as the name of a variable."""
        self._evaluated.append(text)

    def note_code(self, text: str) -> None:
        """Note that what this text expands to is parsed as shell code."""
        self._code.append(text)

    def note_assignment(self, name: str, text: str) -> None:
        self._sources[name].append(text)

    def note_printed(self, text: str) -> None:
        self._sources[_PRINTED].append(text)

    def note_function(self, name: str) -> None:
        self._functions.append(name)

    def note_command(self, command: SimpleCommand) -> None:
        for index, word in enumerate(command.words):
            self._note_word(word, command.words[:index], command)
        for operator, target in command.redirections:
            if operator == "<<<":
                self.note_printed(target.source)
            elif operator.endswith(">&"):  # Bash expands its file name twice.
                self.note_evaluated(target.source)
        if command.call:
            self._note_call(command.program, command.call[1:])
            self._note_shell_input(command)

    def _note_word(self, word: Word, before: list[Word], command: SimpleCommand) -> None:
        self.note_assignment("_", word.source)
        if (assignment := ASSIGNMENT.match(word.meaning)) and not awaits_script(before):
            self.note_assignment(assignment["name"], word.source)
            if assignment["subscript"] and all(ASSIGNMENT.match(other.meaning) for other in before):
                self.note_number(assignment["subscript"])
                self.note_evaluated(word.written.partition("=")[0].partition("[")[2] + word.expanded)
        if not before:
            return
        last = before[-1]
        if command.in_test:
            self.note_assignment("BASH_REMATCH", word.source)
            for operand, other in (word, last), (last, word):
                if other.meaning in _COMPARISONS:
                    self.note_number(operand.meaning)
                    self.note_evaluated(operand.source)
        is_test = command.in_test or command.program in ("test", "[")
        if is_test and (last.meaning == "-v" or last.is_lone_param) and word.meaning not in ("]", "]]"):
            self.note_evaluated(word.source)
        if any(awaits_script(before[:index]) for index in range(2, len(before))):
            self.note_assignment(_ARGUMENTS, word.source)
        program = command.call[0] if command.call else word
        is_unknown_program = (program.expansions or program.is_lone_param) and not program.is_shell
        if is_unknown_program and C_OPTION.fullmatch(last.meaning) and " " in word.meaning:  # It may be a shell.
            self.note_code(word.source)

    def _note_call(self, program: str, arguments: list[Word]) -> None:
        """Note what one of the shell's own commands does with its arguments."""
        all_sources = " ".join(word.source for word in arguments)
        self.note_assignment(f"{program}()", all_sources)
        if program == "let":
            self.note_number("".join(word.meaning for word in arguments))
        has_options = any(word.meaning.startswith("-") for word in arguments)
        if program == "let" or program in _READERS | _TAKE_NAMES or (program in _TAKE_ASSIGNMENTS and has_options):
            self._note_names(program, arguments)
        elif program in _TAKE_ASSIGNMENTS:
            self._evaluated += [word.source for word in arguments if not ASSIGNMENT.match(word.meaning)]
        elif program in _TAKE_CODE:
            self.note_code(all_sources)
        elif program == "set":
            self.note_assignment(_ARGUMENTS, all_sources)
        elif program in ("for", "select") and arguments:
            self.note_assignment(arguments[0].meaning, all_sources if arguments[1:] else "$@")
        elif program in ("echo", "printf"):
            self.note_printed(all_sources)
        if program == "printf" and arguments:
            if arguments[0].meaning == "-v" and arguments[1:]:
                self.note_assignment(arguments[1].meaning, all_sources)
                self._evaluated += [*MARK.findall(arguments[1].meaning), arguments[1].expanded]
            elif MARK.match(arguments[0].meaning):  # Its value may begin with `-v`.
                self.note_evaluated(arguments[0].source)

    def _note_names(self, program: str, arguments: list[Word]) -> None:
        """Note the arguments of a command that takes the names of variables."""
        if program in _READERS:
            for name in ("REPLY", "MAPFILE", *(word.meaning for word in arguments)):
                self.note_assignment(name, _PRINTED)
        if program in _READERS or program == "unset":  # These do not read the variables that they are given.
            self._evaluated += [" ".join([*MARK.findall(word.meaning), word.expanded]) for word in arguments]
        else:
            self._evaluated += [word.source for word in arguments]
        if program in _READERS and any(word.meaning == "-C" for word in arguments):
            self._code += [word.source for word in arguments]

    def _note_shell_input(self, command: SimpleCommand) -> None:
        """Note a script that a shell reads from a pipe, a here-document or a process substitution."""
        if not command.call[0].is_shell and command.program not in (".", "source"):
            return
        arguments = command.call[1:]
        if any(C_OPTION.fullmatch(word.meaning) for word in arguments):
            return
        operands = [word for word in arguments if not word.meaning.startswith(("-", "+"))]
        has_script_file = any(word.meaning != "pipefail" and word.meaning not in _STANDARD_INPUT for word in operands)
        if not has_script_file or any(word.meaning == "-s" or word.written.startswith("<(") for word in arguments):
            self.note_code(_PRINTED)

    def _params_reaching(self, texts: list[str]) -> set[int]:
        """Return the params that are in these texts, or that get into them through variables."""
        params: set[int] = set()
        seen = set()
        waiting = list(texts)
        while waiting:
            text = waiting.pop()
            params |= params_in(text)
            for found in [text] if text == _PRINTED else _VARIABLE.findall(text):
                name = _ARGUMENTS if found.startswith("$") else found
                if name not in seen:
                    seen.add(name)
                    waiting += self._sources.get(name, ())
        return params
