"""Tests of lists of commands, and of telling a file's format by its content."""

import io
import subprocess
import sys

import pytest

from covey.formats.detect_format import read_file
from covey.model.errors import InputError
from covey.model.task_spec import Template


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_list_of_commands(read, newline):
    text = "\ufeff# first \\\necho {a}\n\n  \n  echo b \\\n  c \\ \nd\n"
    text += "\ufeffecho é\u2028 | cat\nprintf %s \\\\\necho e"
    assert read.run(read.file(text.replace("\n", newline))) == ["{a}\n", "b c d\n", "é\u2028\n", "\\", "e\n"]


def test_long_lists_come_in_batches(read):
    tasks = read.file("/bin/true a\n" * 10_001, base=Template(context="k", retries=2))
    assert [each.count for each in tasks] == [10_000, 1]
    assert tasks[1].template == Template(context="k", retries=2)
    assert read.words(tasks[1:]) == [["/bin/true", "a"]]


@pytest.mark.parametrize("line", ['[ "$a" = b ] || c', '{ "a"; b; }', "<in sort >out", "[[ a ]]", "echo a: b", ": a"])
def test_shell_lines_that_look_like_other_formats(read, line):
    assert read.names(read.file(line)) == [line]


@pytest.mark.parametrize(
    "text", [b"echo a\n", b"# steps\n\ntasks:\n  a: {run: echo a}\n", b"---\ntasks: {a: {run: echo a}}"]
)
def test_standard_input_is_told_by_content(read, monkeypatch, text):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text)))
    assert read.run(read_file("-", Template())) == ["a\n"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a", "# nothing\n\n", "1: there is no command"),
        ("a", "b\nc \\\n", "2: the last line ends in a backslash"),
        ("a", "b\n" + "c" * 200_000, "2: the command is longer"),
        ("a", '<?xml version="1.0"?>', "1: not valid XML"),
        ("a", '\n<adag name="x">', "2: not valid XML"),
        ("a", '{\n "name": 1}', "1: JSON"),
        ("a", '[{"name": 1}]', "1: JSON"),
        ("a", "x-pegasus: {}\npegasus: '5.0'\njobs: []", "1: the workflow has no task"),
        ("a", b"\x7fELF\x02\x00", "1: this is not UTF-8"),
        ("a.CSV", "a,b\n1,2\n", "1: a table holds values"),
        ("a.yml", "echo a\n", "1: the file must be a mapping"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_bad_files(read, name, content, message):
    with pytest.raises(InputError) as error:
        read.file(content, name)
    assert str(error.value).startswith(f"{name}:{message}")


@pytest.mark.parametrize("path", ["missing", ".", "a\0"])
def test_unreadable_files(read, path):
    with pytest.raises(InputError, match="cannot be read"):
        read_file(path, Template())


def test_a_list_does_not_load_yaml():
    code = (
        "import sys, covey.formats.inline_command, covey.formats.detect_format as f\nf.read_file('-', f.Template())\n"
    )
    code += "sys.exit('yaml' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], input=b"true\n", check=True)
