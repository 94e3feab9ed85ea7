"""The watching of a shell line for commands that fail while the line goes on, as the first of a pipeline may.

A step with outputs would then succeed with outputs that are cut short, and be reused. Dash has no trap for errors, so
each such command is put in a group with a check, which passes its status on. The check prints nothing, since the
line may have redirected any stream. It leaves a note in the run directory, which store/hidden_failures.py reads.
"""

import re
import shlex
from collections.abc import Iterator
from functools import lru_cache

from covey.formats.shell_commands import SimpleCommand
from covey.formats.shell_scanner import Findings, Scanner
from covey.model import limits
from covey.model.commands import BASH, HIDDEN_FAILURES, SHELL
from covey.model.errors import InputError
from covey.model.task_spec import Pattern

_NOTE = f'"$COVEY_DIR/{HIDDEN_FAILURES}/$COVEY_TASK_ID"'
_SIGPIPE_STATUS = 141  # Its reader has had enough, as `head` has.
# This has no line break, so that the shell's messages keep their line numbers.
_PRELUDE = (
    f'covey_check() {{ set -- $? "$1" "$2"; case $1 in 0|{_SIGPIPE_STATUS}|"$3") ;; *) '
    f'{{ command -p mkdir -p "$COVEY_DIR/{HIDDEN_FAILURES}" && echo "$1 $2" >> {_NOTE}; }} 2>/dev/null;; esac; '
    "return $1; }; "
)
_FORGET_LAST_ATTEMPT = f"[ ! -e {_NOTE} ] || command -p rm {_NOTE}; "
_HANDLES_STATUS_ITSELF = re.compile(r"\$\{?(?:\?|_\b|PIPESTATUS)|\bERR\b|\bset -\w*x|xtrace")
_UNWATCHED = re.compile(r"\(\(|[:\[]|break|continue|echo|exit|false|for|read|return|select|set|shift|test|true")
_ANSWERS_WITH_1 = re.compile(r"cmp|diff|expr|let|[efpz]?grep|rg|which")  # That status is no failure.
_PIPES = ("|", "|&")
_OPENING = frozenset(("{", "if", "while", "until"))
_CLOSING = frozenset(("}", "fi", "done", "esac"))


def watched(argv: list[bytes], in_cluster: bool = False) -> list[bytes]:
    """Return an argv that also notes hidden failures, if it is that of a shell line without `strict`.

    The members of a cluster share one note, so none of them removes it.
    """
    if len(argv) < 3 or argv[0] not in (SHELL, BASH, b"sh", b"bash") or argv[1] != b"-c":
        return argv
    return [*argv[:2], _watched_script(argv[2], _PRELUDE if in_cluster else _PRELUDE + _FORGET_LAST_ATTEMPT), *argv[3:]]


def watched_patterns(argv: tuple[Pattern, ...]) -> tuple[Pattern, ...]:
    """Return the same for a template's argv. The script of a shell line never holds a param."""
    words = [pattern[0] for pattern in argv[:3] if len(pattern) == 1 and isinstance(pattern[0], bytes)]
    return (*((word,) for word in watched(words)), *argv[3:]) if len(words) == 3 else argv


@lru_cache(maxsize=256)
def _watched_script(script: bytes, prelude: str) -> bytes:
    text = script.decode("latin-1")  # Any bytes come back as they were.
    if not re.search(r"[|;\n]", text.rstrip()) or _HANDLES_STATUS_ITSELF.search(text):
        return script
    scanner = Scanner(text, Findings())
    try:
        scanner.commands()
    except (InputError, RecursionError):
        return script
    insertions = []
    for commands in scanner.lists:
        for command in _unheeded(commands):
            program = command.program.rpartition("/")[2]
            name = program if re.fullmatch(r"[\w.+-]+", program, re.ASCII) else "a command"
            check = f"covey_check {shlex.quote(name)} {1 if _ANSWERS_WITH_1.fullmatch(program) else 0}"
            insertions += [(command.start, "{ "), (command.end, f"; {check}; }}")]
    if not insertions:
        return script
    for offset, insertion in sorted(insertions, reverse=True):
        text = text[:offset] + insertion + text[offset:]
    return script if len(prelude + text) > limits.ARGUMENT_BYTES else (prelude + text).encode("latin-1")


def _unheeded(commands: list[SimpleCommand]) -> list[SimpleCommand]:
    """Return the commands of a list whose failure would stop it under `strict`, and does not stop it now."""
    while commands and not commands[-1].words and not commands[-1].keywords and commands[-1].separator in ";\n":
        commands = commands[:-1]
    found: list[SimpleCommand] = []
    # For the list and each compound command that is open: the length of `found` when its current pipeline began.
    pipeline_starts = [0]
    condition_starts = []
    is_negated = False
    for command in _outside_patterns(commands):
        keywords = command.keywords + [word.written for word in command.words[:1] if word.written in ("for", "select")]
        for keyword in keywords:
            if keyword in _OPENING or keyword in ("for", "select", "case"):
                pipeline_starts.append(len(found))
            elif keyword in _CLOSING and len(pipeline_starts) > 1:
                pipeline_starts.pop()
            if keyword in ("if", "elif", "while", "until", "for", "select"):
                condition_starts.append(len(found))
            elif keyword in ("then", "do") and condition_starts:
                del found[condition_starts.pop() :]
                pipeline_starts[-1] = len(found)
        is_negated = is_negated or "!" in keywords
        separator = command.separator
        is_last = command is commands[-1] or separator == "&&"  # Its status is that of the list, or it ends its chain.
        if _can_be_watched(command) and not is_last:
            found.append(command)
        if separator == "(":
            pipeline_starts.append(len(found))
        elif separator == ")" and len(pipeline_starts) > 1:
            pipeline_starts.pop()
        elif separator not in _PIPES and (command.words or command.keywords or separator != "\n"):
            if separator in ("||", "&") or is_negated:
                del found[pipeline_starts[-1] :]
            is_negated = False
            if separator != "&&":
                pipeline_starts[-1] = len(found)
    return found


def _outside_patterns(commands: list[SimpleCommand]) -> Iterator[SimpleCommand]:
    """Yield the commands without the patterns of each `case`, which is reduced to its keyword."""
    in_pattern = False
    for command in commands:
        if command.words and command.words[0].written == "case":
            in_pattern = "esac" not in [word.written for word in command.words]
            yield SimpleCommand(command.keywords + ["case"] * in_pattern, separator=";")
        elif "esac" in command.keywords:
            in_pattern = False
        if in_pattern:
            in_pattern = command.separator != ")"
        else:
            yield command
            in_pattern = command.separator in (";;", ";&", ";;&")


def _can_be_watched(command: SimpleCommand) -> bool:
    if not command.words or command.in_test or command.separator == "(" or {"time", "coproc"} & set(command.keywords):
        return False
    if not command.call:  # It only assigns, and fails if a command in it does.
        return any(word.expansions for word in command.words) and command.words[0].meaning != "exec"
    return not _UNWATCHED.fullmatch(command.program) and command.words[0].meaning not in ("exec", "command")
