"""The rewriting of a command's shell scripts, so that their placeholders read variables and no param is run as code."""

from collections.abc import Iterable

from covey.formats.placeholders import Parts
from covey.formats.shell_commands import FIRST_MARK, SimpleCommand, Word, awaits_script, params_in
from covey.formats.shell_scanner import Findings, Scanner, variable_for
from covey.formats.shell_value_rules import Rule, ValueRules
from covey.model.errors import InputError
from covey.model.task_spec import Pattern

_MARK_COUNT = 1024


def rewrite_scripts(
    argv: list[Parts], is_line: bool, lists: dict[int, str]
) -> tuple[list[Parts], dict[bytes, Pattern], dict[int, Rule]]:
    """Return the argv with no param inside a shell's script, the variables that it needs, and its params' rules.

    A param that is a whole script is meant to be run, unless the script `is_line`: the task's own shell line. Only
    that can have `lists`, which are named here by position. It makes arrays of them from its arguments.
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
        if script is None:
            continue
        params = params_in(word.meaning)
        for position in lists.keys() & (values.in_inner_shell if is_line else params):
            raise InputError(
                f"{{{lists[position]}}} stands for several words, and cannot be in the script of another shell; "
                f"pass it on, as in sh -c 'prog \"$@\"' sh {{{lists[position]}}}"
            )
        rewritten[index] = [_with_arrays(script, lists) if is_line and lists else script]
        positions = (part for part in argv[index] if isinstance(part, int) and part not in lists)
        exports |= {variable_for(position).encode(): (position,) for position in positions}
    return rewritten, exports, values.rules(params_in("".join(word.meaning for word in words)))


def _with_arrays(script: str, lists: Iterable[int]) -> str:
    """Return a script that takes from its arguments the length and the words of each list, and reads them as arrays."""
    prelude = ""
    for variable in map(variable_for, lists):
        prelude += f'{variable}=("${{@:2:$1}}"); shift $(($1 + 1)); '
        script = script.replace(f"{{{variable}?}}", f"{{{variable}[@]}}")
    return prelude + script


def _marked(parts: Parts) -> str:
    if any(isinstance(part, int) and part >= _MARK_COUNT for part in parts):
        raise InputError(f"a shell line takes at most {_MARK_COUNT:,} different values; give the command as words")
    return "".join(part if isinstance(part, str) else chr(FIRST_MARK + part) for part in parts)
