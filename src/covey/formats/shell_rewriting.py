"""The rewriting of a command's shell scripts, so that their placeholders read variables and no param is run as code."""

from covey.formats.placeholders import Parts
from covey.formats.shell_commands import FIRST_MARK, SimpleCommand, Word, awaits_script, params_in
from covey.formats.shell_scanner import Findings, Scanner, variable_for
from covey.formats.shell_value_rules import Rule, ValueRules
from covey.model.errors import InputError
from covey.model.task_spec import Pattern

_MARK_COUNT = 1024


def rewrite_scripts(argv: list[Parts], is_line: bool) -> tuple[list[Parts], dict[bytes, Pattern], dict[int, Rule]]:
    """Return the argv with no param inside a shell's script, the variables that it needs, and its params' rules.

    A param that is a whole script is meant to be run, unless the script `is_line`: the task's own shell line.
    """
    words = [Word(meaning=_marked(argument)) for argument in argv]
    values = ValueRules()
    values.note_command(SimpleCommand(words=words))
    rewritten = list(argv)
    exports: dict[bytes, Pattern] = {}
    for index, word in enumerate(words):
        if (word.is_lone_param and not is_line) or not awaits_script(words[:index]):
            continue
        try:
            script = Scanner("", Findings(values)).nested_script(word.meaning)
        except RecursionError:
            raise InputError("the shell line is nested too deeply; put it in a script") from None
        if script is not None:
            rewritten[index] = [script]
            exports |= {variable_for(part).encode(): (part,) for part in argv[index] if isinstance(part, int)}
    return rewritten, exports, values.rules(params_in("".join(word.meaning for word in words)))


def _marked(parts: Parts) -> str:
    if any(isinstance(part, int) and part >= _MARK_COUNT for part in parts):
        raise InputError(f"a shell line takes at most {_MARK_COUNT:,} different values; give the command as words")
    return "".join(part if isinstance(part, str) else chr(FIRST_MARK + part) for part in parts)
