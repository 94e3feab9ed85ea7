"""The test of whether a shell line is written for bash, so that dash would refuse it or silently do something else."""

import re
import shutil

from covey.formats.shell_commands import ASSIGNMENT, SimpleCommand
from covey.formats.shell_scanner import Findings, Scanner
from covey.model.errors import InputError

_VARIABLES = r"BASH\w*|EPOCH\w+|EUID|FUNCNAME|HOSTNAME|HOSTTYPE|LINENO|MACHTYPE|OSTYPE|PIPESTATUS|S?RANDOM|SECONDS|UID"
_EXPANSION = re.compile(
    rf"""
      [<>]?\( | \$['\[] | \$\(\s*<[^<(]           # Arrays, ((...)), <(...), $'...', $[...] and $(<file).
    | \$\{{ (?: ![\w@*] | \#?(?:\w+|[@*]) (?: [/^,@\[] | :[^-=?+] ) )
    | \$\{{? (?:{_VARIABLES}) \b
    | \$\(\( (?:[^$]|\$[\w{{])*? (?: \*\* | \w(?:\+\+|--)(?!\s*[\w$(]) | (?<![\w)])(?:\+\+|--)[A-Za-z_]
                                  | [,\[] | [0-9]\# | \b(?:{_VARIABLES})\b )
    """,
    re.VERBOSE,
)
_BRACES = re.compile(r"\{[^{}]*,[^{}]*\}|\{(?:-?[0-9]+\.\.-?[0-9]+|[A-Za-z]\.\.[A-Za-z])(?:\.\.-?[0-9]+)?\}")
_WORD = re.compile(r"\[\^.*\]|\$\0|^~[-+](?:/|$)")  # These are `[^a]` as a pattern, `$"..."` and `~+`.
_CALL = re.compile(
    r"""
      (?: \[\[ | builtin | caller | compgen | declare | dirs | disown | let | mapfile | module | popd | pushd
        | readarray | select | shopt | source | typeset ) (?:\0|$)
    | \. \0 [^\0]* \0                             # Dash gives a sourced file no arguments.
    | (?:test|\[) (?:\0.*)? \0 (?:==|-v) \0
    | echo \0 (?:-n\0)* - (?: [neE]*[eE][neE]* | nn+ ) (?:\0|$)
    | printf \0 (?: -v | [^\0]*? (?: %[-0-9]*[q(] | %' | \\[xeEu] ) )
    | read (?:\0-r)? (?: $ | \0-r?[adeinNstu] )
    | (?:export|local|readonly) \0 -[aAfin] | exec \0 -[acl] | type \0 - | wait \0 - | kill \0 -SIG | ulimit \0 -[HS]?u
    | set (?:\0.*)? \0 (?: pipefail | errtrace | [-+][a-z]*[ETB] )
    | trap \0 .* \0 (?: ERR | DEBUG | RETURN | SIG\w+ ) (?:\0|$)
    """,
    re.VERBOSE | re.DOTALL,
)


def commands_of(line: str) -> Findings | None:
    """Return what a line consists of, or None if it cannot be scanned."""
    findings = Findings()
    try:
        Scanner(line, findings).commands()
    except (InputError, RecursionError):
        return None
    return findings


def is_for_bash(findings: Findings) -> bool:
    """Return whether a scanned line has anything that only bash understands."""
    return any(map(_EXPANSION.match, findings.expansions)) or any(map(_is_bash_command, findings.commands))


def _is_bash_command(command: SimpleCommand) -> bool:
    if command.separator in ("|&", ";&", ";;&") or {"function", "coproc"} & set(command.keywords):
        return True
    if "time" in command.keywords and not _suits_the_program_time(command):
        return True
    for operator, target in command.redirections:
        copies_into_file = operator.endswith(">&") and not re.fullmatch(r"[0-9-]|[\udc00-\udcff]", target.meaning)
        if copies_into_file or re.match(r"&|[0-9]{2}|[0-9]?<<<", operator) or target.meaning.startswith("/dev/tcp/"):
            return True
    for index, word in enumerate(command.words):
        assignment = ASSIGNMENT.match(word.unquoted)
        if assignment and index < len(command.words) - len(command.call):
            if assignment[0] != f"{assignment['name']}=":  # It is `a+=` or `a[1]=`.
                return True
        elif _BRACES.search(word.unquoted) or _WORD.search(word.unquoted):
            return True
    return any(_CALL.match("\0".join(word.meaning for word in words)) for words in (command.words, command.call))


def _suits_the_program_time(command: SimpleCommand) -> bool:
    """Return whether dash, which has no keyword `time`, runs this command with the program of that name."""
    if command.keywords[-1] != "time" or not command.words:
        return False
    first = command.words[0].meaning
    is_option_of_program = first.startswith("-") and first != "-p"
    is_for_shell = first in ("for", "case") or ASSIGNMENT.match(first)
    return is_option_of_program or (not is_for_shell and shutil.which("time") is not None)
