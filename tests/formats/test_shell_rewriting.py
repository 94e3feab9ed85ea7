"""Tests that a param reaches a shell line whole, and is never run as code."""

import os
import shutil
import subprocess

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from covey.model.errors import InputError

SHELLS = [shell for shell in ("dash", "bash") if shutil.which(shell)]
VALUES = [
    "$(touch ran)",
    "`touch ran`",
    "a  b",
    "it's",
    '"',
    "*",
    "-n",
    "",
    "a\\nb\\",
    "$HOME",
    "; exit 1",
    "\nEOF\nx",
    "日本語 é",
]

# Each line prints its value between angle brackets.
CONTEXTS = [
    "printf '<%s>' {x}",
    "printf '<%s>' \"{x}\"",
    "printf '<%s>' '{x}'",
    "printf '<%s>' \\{x}",
    "printf %s '<'{x}\">\"",
    'v={x}; printf "<%s>" "$v"',
    'printf %s "$(printf "<%s>" {x})"',
    'printf %s "$(printf %s "<{x}>")"',
    "printf %s \"$(printf %s '<{x}>')\"",
    "printf %s \"$( (true); case a in b) ;; a) printf '<%s>' {x};; esac)\"",
    'printf %s "$(case a in (a) true;; esac)<{x}>"',
    "v=`printf '<%s>' {x}`; printf %s \"$v\"",
    "printf %s \"`printf %s '<{x}>'`\"",
    'printf %s "`printf %s \\"<{x}>\\"`"',
    'v=`w=\\`printf \'<%s>\' {x}\\`; printf %s "$w"`; printf %s "$v"',
    "printf '<%s>' ${unset:-{x}}",
    "printf '<%s>' \"${unset:-{x}}\"",
    "printf '<%s>' ${unset:-'{x}'}",
    "v={x}{x}; printf '<%s>' \"${v#{x}}\"",
    "v={x}{x}; printf '<%s>' \"${v%'{x}'}\"",
    "true # it's {x}\nprintf '<%s>' {x} # \"{x}",
    ": a#b $# $((1 << (2))); printf '<%s>' \\\n  {x}",
    "cat <<EOF\n<{x}>\nEOF",
    "cat <<-EOF\n\t<{x}>\n\tEOF\n: {x}",
    "cat <<'EOF'\n<{x}>\nEOF",
    "cat <<EOF\n$(printf '<%s>' {x})\nEOF",
    "cat <<EOF\n<${unset:-{x}}>\nEOF",
    ": <<A; cat <<\\B\nit's\nA\n<{x}>\nB",
    ": <<EOF\nit's \"\nEOF\nprintf '<%s>' {x}",
    "printf %s \"$(cat <<'EOF'\n<{x}>\nEOF\n)\"",
    "sh -c 'printf \"<%s>\" {x}'",
    "f='<%s>'; bash -o pipefail -ec \"printf '$f' '{x}'\"",
    'env sh -c "bash -c \'printf \\"<%s>\\" {x}\'"',
    'sh -c \'printf "<%s>" "$1"\' _ {x}',
    "eval \"printf '<%s>' {x}\"",
    "trap 'printf \"<%s>\" {x}' EXIT",
    "eval printf \"'<%s>'\" {x}",
    "A=1 command eval 2>&1 printf \"'<%s>'\" '{x}'",
    "trap -- \"printf '<%s>' {x}\" EXIT",
    "SHELL=sh; $SHELL -c \"printf '<%s>' {x}\"",
]


def table(*values):
    return "x,n\n" + "".join('"{}",1\n'.format(value.replace('"', '""')) for value in values)


def printed(read, tasks, shell):
    return [output.removesuffix("\n") for output in read.run(tasks, shell)]


@pytest.mark.parametrize("shell", SHELLS)
@pytest.mark.parametrize("line", CONTEXTS)
def test_values_arrive_as_text(read, line, shell):
    assert printed(read, read.line(line, table=table(*VALUES)), shell) == [f"<{value}>" for value in VALUES]
    assert not os.path.exists("ran")


@settings(max_examples=5, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    st.text(
        st.sampled_from("$`'\"\\(){}[]*?~#;&|<> \t\n!") | st.characters(codec="utf-8", exclude_characters="\0\r"),
        min_size=4,
    )
)
def test_any_value_arrives_as_text_in_every_context(read, value):
    for line in CONTEXTS:
        tasks = read.line(line, table=table(value))
        for shell in SHELLS:
            assert printed(read, tasks, shell) == [f"<{value}>"], line


@settings(max_examples=300, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    st.lists(
        st.sampled_from(["{i}", "$(", "${", "$((", "<<", "sh -c ", "eval ", "case ", "[[ ", "E", *"$`'\"\\(){}[]:# \n"])
    )
)
def test_any_line_is_read_or_refused(read, pieces):
    try:
        read.words(read.line("".join(pieces), array="1"))
    except InputError as error:
        assert "; " in str(error)


@pytest.mark.parametrize("shell", SHELLS)
@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("cat <<'E'\n$HOME `a` \\ \\\nCOVEY_END\n{x}\nE\necho end", "$HOME `a` \\ \\\nCOVEY_END\nv\nend"),
        ('printf %s "a\\{x}"', "a\\v"),
        ("printf %s \"${unset:-'{x}'}\"", "'v'"),
        ('x=shell; echo ${x} "$x{x}" {{x}}', "shell shellv {x}"),
        ("echo a {x} | awk '{print $2}'", "v"),
        ("echo $(( ({n} + 2) * $(printf %s {x} | wc -c) ))", "3"),
    ],
)
def test_the_rest_of_the_line_keeps_its_meaning(read, shell, line, expected):
    assert printed(read, read.line(line, table=table("v")), shell) == [expected]


def test_constructs_of_bash(read):
    line = "s=abc; a=(p q); printf '<%s>' $'\\'{x}\\t' ${s:{n}} ${a[{n}]} "
    line += '"$(cat <<< {x})" "$(cat <(echo {x}))"'
    assert read.run(read.line(line, table=table("a  *")), "bash") == ["<'a  *\t><bc><q><a  *><a  *>"]


@pytest.mark.parametrize(
    "line",
    [
        "echo $(( {x} + 1 ))",
        'echo "$((1 + ({x})))"',
        "cat <<E\n$(({x}))\nE",
        "(( {x} > 1 ))",
        "echo $[{x}]",
        "echo ${s:{x}:1}",
        "echo ${a[{x}]}",
        "a[{x}]=1",
        "let n={x}+1;",
        "[[ {x} -gt 1 ]]",
        "[[ a && 1 -gt {x} ]]",
        ["bash", "-c", "echo $(({x}))"],
    ],
)
def test_arithmetic_takes_only_whole_numbers(read, line):
    assert read.line(line, table=table("-12"))
    with pytest.raises(InputError, match=r"t\.csv:3: \{x\} is .* only whole numbers"):
        read.line(line, table=table("1", "a[$(touch ran)]"))


@pytest.mark.parametrize(
    "line",
    [
        'a={x}; eval "echo $a"',
        'f() { sh -c "echo $1"; }; f {x}',
        'eval "echo $(echo {x})"',
        "echo echo {x} | sh",
        "bash <<E\necho {x}\nE",
        ["sh", "-c", "eval echo $1", "sh", "{x}"],
        "a={x}; echo $((a))",
        "declare -i a; a={x}",
        "read {x} < /dev/null",
    ],
)
def test_a_value_that_cannot_be_protected_must_be_harmless(read, line):
    assert read.line(line, table=table("out/a-1.txt"))
    with pytest.raises(InputError, match=r"t\.csv:3: \{x\} is .* (run as code|could run it)"):
        read.line(line, table=table("1", "a[$(touch ran)]"))


def test_a_value_that_reaches_no_such_place_may_be_anything(read):
    line = 'n=2; a={x}; eval "$(echo b=$((n + 1)))"; printf %s "$a$b"'
    assert read.run(read.line(line, table=table(*VALUES))) == [f"{value}3" for value in VALUES]


@pytest.mark.parametrize("start", [["sh", "-c"], ["env", "A=1", "bash", "-eu", "-o", "pipefail", "-c", "--"]])
def test_a_script_among_words_is_rewritten(read, start):
    tasks = read.line([*start, 'printf "<%s>" {x} "$1"', "_", "{x}"], table=table(*VALUES))
    assert read.run(tasks) == [f"<{value}>" * 2 for value in VALUES]


def test_a_value_that_is_the_whole_script_is_run(read):
    assert read.run(read.line(["sh", "-c", "{x}"], table=table("echo a; echo b"))) == ["a\nb\n"]
    assert read.run(read.line("eval {x}", table=table("echo a; echo b"))) == ["a\nb\n"]


def test_a_shell_that_lost_the_value_fails(read):
    (words,) = read.words(read.line(["env", "-i", "sh", "-c", "echo {i}"], array="1"))
    assert subprocess.run(words, capture_output=True).returncode


def test_a_plain_line_needs_no_shell(read):
    tasks = read.line("./sim  -o out/{x}.log {x}", table=table("a b", ""))
    assert read.words(tasks) == [["./sim", "-o", "out/a b.log", "a b"], ["./sim", "-o", "out/.log", ""]]
    assert read.run(read.line("{x} /", table=table("cd"))) == [""]


@pytest.mark.parametrize(
    "line", ["echo '{i}", 'echo "{i}', "echo $(a {i}", "echo `{i}", "cat <<{i}", "$(" * 5000 + " {i}"]
)
def test_a_line_that_cannot_be_understood_is_refused(read, line):
    with pytest.raises(InputError, match=r"not closed|here-document|nested"):
        read.line(line, array="1")
