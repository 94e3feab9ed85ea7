"""Tests of `--each`, of tasks that start while stdin is open, and of the messages for input that nothing would read."""

import subprocess
from pathlib import Path

import pytest
from support import wait_for


def test_each_line_is_a_task(covey):
    lines = b"\xef\xbb\xbfa/b.c/d e.tar.gz\r\n\n/f\n.g\n$(touch ran)\xff/\n"
    covey("run", "--each", "-", "--shell", "echo {#} {} {.} {/} {//} {/.} {{}} | tr ' ' ,", stdin=lines)
    assert covey("logs").stdout.split("\n")[:3] == [
        "1,a/b.c/d,e.tar.gz,a/b.c/d,e.tar,d,e.tar.gz,a/b.c,d,e.tar,{}",
        "2,/f,/f,f,/,f,{}",
        "3,.g,,.g,.,,{}",
    ]
    assert covey("logs", 4).stdout.startswith("4,$(touch,ran)\udcff/,") and not Path("ran").exists()


def test_without_a_placeholder_the_line_is_the_last_argument(covey):
    Path("names").write_text("a  b\n")
    covey("run", "--each", "names", "--", "printf", "<%s>")
    assert covey("logs").stdout == "<a  b>"


@pytest.mark.parametrize(
    ("arguments", "first", "rest"),
    [(["-"], b"touch a\ntouch \\\n", b"b"), (["--each", "-", "--detach", "--", "touch"], b"a\nb", b"\n")],
)
def test_tasks_start_while_stdin_is_open(covey, arguments, first, rest):
    child = covey.spawn("run", *arguments, stdin=subprocess.PIPE)
    child.stdin.write(first)
    child.stdin.flush()
    wait_for(Path("a").exists)
    assert not Path("b").exists()
    covey.finish(child, 0, rest)
    covey("wait")
    assert Path("b").exists() and covey.states() == ["done", "done"]


def test_a_late_mistake_names_its_line_and_spares_the_earlier_tasks(covey):
    covey("start")
    child = covey.spawn("submit", "-", stdin=subprocess.PIPE)
    child.stdin.write(b"touch a\n")
    child.stdin.flush()
    wait_for(Path("a").exists)
    done = covey.finish(child, 2, b"\n\xff\n")
    assert "<stdin>:3: this is not UTF-8" in done.stderr and done.stdout == "1\n"
    covey("stop")


@pytest.mark.parametrize(
    ("arguments", "stdin", "status", "said"),
    [
        (["--shell", "echo {} {.}"], "a\n", 2, "add `--each -`"),
        (["--", "true"], "a\n", 0, "these lines are ignored"),
        (["--table", "-", "--", "true", "{}"], "a\nb\n", 0, 'uses no column of the header "a"'),
        (["--", "echo", "{}", ":::", "a"], "", 2, "covey has no `:::`"),
        (["--each", "-", "--", "echo", "{1}"], "a\n", 2, "--each has no {1}"),
        (["--each", "-", "--", "echo"], "a\0b\0", 2, "<stdin>:1: this line holds a NUL"),
        (["--each", "-", "--", "echo"], "a\nb \n", 0, "<stdin>:2: this line ends in a blank"),
        (["--each", "-", "--", "echo"], "\n", 2, "nothing to run"),
        (["-"], "true\n#DISBATCH BARRIER\ntrue\n", 2, "<stdin>:2: covey does not follow #DISBATCH"),
        (["-"], "#!/bin/bash\n#SBATCH -N 2\ntrue\n", 0, "<stdin>:2: #SBATCH lines are ignored"),
    ],
)
def test_input_that_would_be_ignored_gets_a_message(covey, arguments, stdin, status, said):
    assert said in covey("run", *arguments, stdin=stdin.encode(), status=status).stderr
