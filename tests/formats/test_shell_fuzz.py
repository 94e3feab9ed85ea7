"""Seeded fuzzing of the shell scanner against real dash and bash. Every generated line is harmless.

`python tests/formats/test_shell_fuzz.py FIRST END` tries more seeds than the tests do.
"""

import os
import random
import re
import shlex
import subprocess
import sys
import tempfile

import pytest

from covey.formats.command_template import CommandTemplate
from covey.formats.placeholders import Placeholders
from covey.formats.shell_watching import watched
from covey.model.commands import argv_of, fill
from covey.model.errors import InputError
from covey.model.task_spec import Template

PLAIN = "VaLuE"
HOSTILE = [
    "$(touch ran)",
    "`touch ran`",
    "a;touch ran",
    "a touch ran",
    "';touch ran;'",
    '";touch ran;"',
    "a\nE\ntouch ran",
    "x[$(touch ran)]",
    "(<(touch ran))",
    "-vx[$(touch ran)]",
]

# In these, W is a word, C a command, Q a command in single quotes, and D one in double quotes.
PLAIN_WORDS = ["{v}", '"{v}"', "'{v}'", "a{v}b", "\\{v}", "a", "'a b'", "$x", '"$1"']
WORDS = [*PLAIN_WORDS, '"$(C)"', "$(C)", "${u:-W}", '"${u:-{v}}"']
COMMANDS = [
    *["echo W", "echo W W", "printf %s W", "echo W 2>&1", "x=W", "set -- W", "cat no"] * 2,
    *["C; C", "C\nC", "C && C", "C || C", "{ C; } | cat", "( C )", "{ C; }", "! echo W", "echo a #W'\nC"],
    *["if C; then C; else C; fi", "for x in W; do C; done", "for x do C; done", "f() { C; }; f W"],
    *["case W in b|eval) C;; *) C;; esac", "case a in (a) C;; esac", "echo `echo {v}`", "export x=W"],
    *["(cat <<E\nW\nE\n)", "(cat <<'E'\n{v} $x\nE\n)", "echo W | { read -r x; C; }"],
    *["eval echo W", "eval Q", "eval D", "eval eval echo W", "eval 2>&1 echo W", "2>&1 eval echo W", "A=1 eval echo W"],
    *["command eval D", "\\eval echo W", "eval y=W", "(trap Q EXIT)", "(trap -- D EXIT)", 'eval "echo $x"'],
    *["sh -c Q", "bash -c D sh W", "sh 2>&1 -c D", "bash --norc -c -- D", "env sh -c Q", "$SHELL -c D"],
    *["echo echo W | sh", "(bash <<E\necho W\nE\n)", 'eval "echo $(echo W)"', "sh -c 'eval echo $1' sh W"],
]
BASH_COMMANDS = [
    *["builtin eval D", "function g { C; }; g", "cat <(C)", "cat <<< W", "a=(W W); echo ${a[0]}", "[[ W == a ]]"],
    *["echo $((x))", "[[ $x -gt 1 ]]", "let y=x", "echo ${!x}", "echo ${x@P}", "echo ${a[x]}", "a[$x]=1", "a=([W]=1)"],
    *["declare -i y=W", "declare -a y=W", "declare -i y; y=W", "read -r W < /dev/null", "printf -v W a", "printf W a"],
    *["test -v W", "[[ -v W ]]", "x=(1); unset W", "echo a >&W", "RANDOM=W", "(PS4=W; set -x; :)", "export W=1"],
    *["source <(echo echo W)", "bash <<< 'echo {v}'", "compgen -W W", "echo a; echo $(($_))"],
]


def generate(rng, commands, depth=3):
    """Return a random command, in which the placeholder is never a program."""

    def expand(form, depth):
        pieces = []
        for before, letter, after in zip(" " + form, form, form[1:] + " ", strict=False):
            if (
                letter not in "WCQD"
                or before.isalpha()
                or (before == "-" and form.startswith("compgen"))
                or after.isalpha()
            ):
                pieces.append(letter)
            elif letter == "W":
                pieces.append(expand(rng.choice(WORDS if depth > 0 else PLAIN_WORDS), depth - 1))
            else:
                command = expand(rng.choice(commands if depth > 0 else commands[:6]), depth - 1)
                escaped = "".join(f"\\{each}" if each in '$`"\\' else each for each in command)
                pieces.append({"C": f" {command}", "Q": shlex.quote(command), "D": f'"{escaped}"'}[letter])
        return "".join(pieces)

    return expand("C; C", depth)


def run(argv, variables=()):
    env = {"PATH": os.environ["PATH"], "SHELL": "/bin/sh", "COVEY_DIR": ".", "COVEY_TASK_ID": "1", **dict(variables)}
    done = subprocess.run(argv, env=env, capture_output=True, stdin=subprocess.DEVNULL, timeout=60)
    return done.returncode, done.stdout, done.stderr


def check_seed(seed):
    """Check one line: it does with a plain value what it would with that pasted in, and it runs no hostile value."""
    rng = random.Random(seed)
    shell = rng.choice(["sh", "bash"])
    # A function that called itself would never end.
    while (line := generate(rng, COMMANDS + BASH_COMMANDS * (shell == "bash"), rng.randint(1, 3))).count("() {") > 1:
        pass
    try:
        template = CommandTemplate(line, Template(shell=shell), Placeholders(["v"]))
    except InputError:
        assert run([shell, "-c", line])[2], f"a sound line was refused: {line!r}"
        return
    command = template.template([]).work

    def run_with(value):
        params = [value.encode()]
        exports = [(name, fill(pattern, params)) for name, pattern in command.exports]
        return run(argv_of(command, params), exports)

    expected = run([shell, "-c", line.replace("{v}", PLAIN)])
    if not re.search(rb"sh: |line |rror", expected[1] + expected[2]):  # Messages differ as the lines do.
        assert run(watched([shell.encode(), b"-c", line.replace("{v}", PLAIN).encode()]))[:2] == expected[:2], line
        assert template.why_refused([PLAIN.encode()]) or run_with(PLAIN)[:2] == expected[:2], line
    for value in rng.sample(HOSTILE, 4):
        if "{v}" in line and not template.why_refused([value.encode()]):
            run_with(value)
            assert not os.path.exists("ran"), (line, value)


@pytest.mark.parametrize("first", range(0, 120, 40))
def test_random_lines(read, first):
    for seed in range(first, first + 40):
        check_seed(seed)


if __name__ == "__main__":
    for number in range(*map(int, sys.argv[1:])):
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            try:
                check_seed(number)
            except AssertionError as error:
                print(number, error)
