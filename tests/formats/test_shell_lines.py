"""Tests that a line gets the shell that it was written for, and that a failure inside it does not go unsaid."""

import os
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import covey

from covey import Ensemble
from covey.formats.shell_lines import ShellChoice
from covey.formats.shell_watching import watched
from covey.model.commands import BASH, HIDDEN_FAILURES, SHELL
from covey.model.errors import InputError
from covey.model.task_spec import Template

# Dash refuses each of these, or does something else than bash.
FOR_BASH = r"""
ls nothing &> f; wait; cat f
ls nothing >& f; cat f
ls nothing |& wc -l
source ./vars; echo $A
source ./vars
. ./vars one; echo $A
[[ a < b ]] && echo yes
[ a == a ] && echo yes
test a == a
((1 + 1)) && echo yes
cat <(echo a)
cat <<< a
echo {1..3}
echo f{,.bak}
echo $'a\tb'
echo $"a"
echo -e 'a\tb'
a=(p q); echo ${a[1]}
a=b; a+=c; echo $a
a=abc; echo ${a/b/x}
a=abc; echo "${a:1:1}"
a=abc; echo ${a^^}
a=b; b=c; echo ${!a}
echo $((2 ** 3))
i=1; echo $((++i))
echo $((10#08))
echo $[1 + 1]
echo $((RANDOM > -1 && RANDOM + RANDOM + RANDOM > 0))
echo "$UID"
false | true; echo ${PIPESTATUS}
echo "$(< vars)"
echo `echo {1..2}`
eval 'echo {1..2}'
function f { echo a; }; f
declare -i n=1; echo $n
let n=2; echo $n
pushd / > /dev/null; pwd
set -euo pipefail; echo a
printf %q 'a b'
printf -v a b; echo $a
echo a b | { read -a w; echo $w; }
echo a | { read; echo $REPLY; }
trap 'echo a' ERR; false
case a in a) echo a;& b) echo b;; esac
echo [^x]ars
time (true)
for ((i = 0; i < 2; i++)); do echo $i; done
""".strip().split("\n")

FOR_ANY_SHELL = r"""
echo 'a\tb'
echo -n a
a | b 2>&1 >&2 >> c &
A=1 b
a ~ *.[ch] {} {a} #{1..3}
cd a
. ./a
awk '{a[$1] += 2; print $1,$2}' f > 10
python -c "print({1,2}, 'a &> b')" | sort
echo source declare [[ "$HOME" ${a:-b} ${a%.*} ${#a} $((a + 1 - -2))
bash -c 'source a; echo {1..3}'
a=$(b "$(c)") && [ "$a" = b ]
prog --opt=a+=b a[1]=2
set -eu; export A=1; printf '%s\n' a; read -r a
time -v prog
echo 'not closed
""".strip().split("\n")


def argv_of(line, **options):
    return ShellChoice(Template(**options)).argv(line.encode())


def outcome(argv):
    done = subprocess.run(argv, capture_output=True, stdin=subprocess.DEVNULL)
    return done.returncode, done.stdout


@pytest.mark.parametrize("line", FOR_BASH)
def test_a_line_for_bash_gets_bash(read, line):
    read.write("vars", "A=${1:-set}\n")
    assert argv_of(line) == [BASH, b"-c", line.encode()]
    assert outcome(["dash", "-c", line]) != outcome(argv_of(line))


@pytest.mark.parametrize("line", [*FOR_ANY_SHELL, "a\nb", ""])
def test_any_other_line_keeps_its_shell(line):
    assert argv_of(line) == [SHELL, b"-c", line.encode()]


def test_a_plain_line_is_only_split():
    assert argv_of(" ./sim\t--t=1,5  a@b:c% ") == [b"./sim", b"--t=1,5", b"a@b:c%"]
    assert argv_of("./sim 1", strict=True) == [b"./sim", b"1"]


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.text("a1 \t./+,:@%=-_~#*!^{é", max_size=6))
def test_splitting_agrees_with_the_shell(rest):
    if words := ShellChoice(Template()).split(b"prog " + rest.encode()):
        assert outcome([SHELL, "-c", rf"printf '%s\0' prog {rest}"])[1].split(b"\0")[:-1] == words


def test_exported_functions_can_be_called(read, monkeypatch):
    monkeypatch.setenv("BASH_FUNC_greet%%", '() { echo "hello $1"; }')
    read.write("script.sh", "#!/bin/bash\ngreet script\n")
    os.chmod("script.sh", 0o755)
    lines = "greet a\ntrue && greet b | cat\nbash -c 'greet c' | cat\n./script.sh | cat\necho 'greet\\td'\n"
    assert read.run(read.file(lines)) == ["hello a\n", "hello b\n", "hello c\n", "hello script\n", "greet\td\n"]
    for command in "greet {i}", ["greet", "{i}"]:
        assert read.run(read.line(command, array="1")) == ["hello 1\n"]


def test_the_functions_of_a_module_system_change_no_other_line(monkeypatch):
    monkeypatch.setenv("BASH_FUNC_ml%%", "() { :; }")
    assert argv_of("./sim > out")[0] == SHELL
    assert argv_of("ml gcc; ./sim > out")[0] == BASH


def test_a_named_shell_runs_every_line(read):
    assert argv_of("./sim", shell="bash -l") == [b"bash", b"-l", b"-c", b"./sim"]
    assert read.run(read.line("echo {1..2} {i}", array="3", base=Template(shell="dash"))) == ["{1..2} 3\n"]
    with pytest.raises(InputError, match='placeholders need a shell like sh, bash or zsh, and "tcsh" is none'):
        read.line("echo {i}", array="1", base=Template(shell="tcsh"))


def test_the_flag_names_the_shell_beside_a_file_or_a_line(read):
    read.write("lines.txt", "echo $0\n")
    for arguments in ["lines.txt"], ["--shell", "echo $0"]:
        covey("run", "--shell", "bash", *arguments)
        assert covey("logs").stdout == "bash\n"


@pytest.mark.parametrize(
    ("line", "noted"),
    [
        ("cat no | sort > a", "1 cat"),
        ("cat no > b\necho finished\n", "1 cat"),
        ("cat no | sort && echo fine", "1 cat"),
        ("(cat no; cat no) 2>&1 | sort", "1 cat\n1 cat"),
        ("for a in 1; do cat no; done; echo", "1 cat"),
        ("a=$(cat no | sort); b=$(cat no); echo", "1 cat\n1 a command"),
        ("case a in b|a) ls no; echo;; (c) cat;; esac", "2 ls"),
        ("cat - no <<E | sort\na; b\nE", "1 cat"),
        ("grep a no | sort", "2 grep"),
        ("echo a | grep b | sort; yes | head -1; [ a = b ]; echo", None),
        ("cat no | sort || true; { cat no; } || true; (cat no) || true; ! cat no; cat no && echo; echo", None),
        ("if cat no; then :; elif cat no | cat; then :; fi; while cat no; do :; done; cat no & wait", None),
        ("cat no; echo $?", None),
    ],
)
@pytest.mark.parametrize("shell", [SHELL, BASH])
def test_a_failure_that_a_line_hides_is_noted(read, monkeypatch, shell, line, noted):
    monkeypatch.setenv("COVEY_DIR", "run")
    monkeypatch.setenv("COVEY_TASK_ID", "7")
    argv = [shell, b"-c", line.encode()]
    assert outcome(watched(argv)) == outcome(argv)
    note = Path("run", HIDDEN_FAILURES, "7")
    assert (note.read_text().strip() if note.exists() else None) == noted


STEPS = """
tasks:
  pipe: {run: "cat missing | sort > a", outputs: [a]}
  sound: {run: "echo a | sort > b", outputs: [b]}
"""


@pytest.mark.parametrize("flags", [[], ["--cluster", "label"]])
def test_a_run_warns_of_a_hidden_failure(read, flags):
    said = covey("run", *flags, read.write("w.yaml", STEPS.replace("outputs", "label: one, outputs"))).stderr
    assert "1 task succeeded although a command failed" in said and "cat exited with status 1" in said


def test_strict_runs_such_a_step_again_and_fails_it(read):
    covey("run", read.write("w.yaml", STEPS))
    done = covey("run", read.write("w.yaml", "strict: true" + STEPS), status=1)
    assert "task 1 (pipe): exited with status 1" in done.stderr and "warning" not in done.stderr


def test_a_program_is_warned_too(read, capfd):
    with Ensemble(max_workers=1) as ensemble:
        ensemble.options(outputs=["a"]).command("cat missing | sort > a").result()
    assert "(cat missing | sort > a): cat exited with status 1" in capfd.readouterr().err
