"""Tests of commands that are given on covey's own command line."""

import pytest

from covey.model.errors import InputError
from covey.model.task_spec import Template


def test_one_task_has_no_placeholders(read):
    assert read.words(read.line(["echo", "{x}", "{{x}}", "\udcff"])) == [["echo", "{x}", "{{x}}", "\udcff"]]
    assert read.run(read.line("echo {x} | cat")) == ["{x}\n"]


@pytest.mark.parametrize(
    "word",
    [
        "{}",
        "{print $1}",
        "{print NR}",
        "{1..3}",
        "{a..z}",
        "{a,b}",
        '{"a":{"b":1}}',
        "a{3}",
        "${i}",
        "{ a; }",
    ],
)
def test_other_braces_stay(read, word):
    assert read.words(read.line(["sim", word], array="1")) == [["sim", word]]


def test_placeholders_among_braces(read):
    tasks = read.line(["sim", '{"n":{i}}', "{{i}}", "{{print}}", "{I}{ i }", ""], array="4")
    assert read.words(tasks) == [["sim", '{"n":4}', "{i}", "{print}", "44", ""]]


@pytest.mark.parametrize("word", ["{seed}", "{sampel name}", "{Sample No}", "{temp:03d}", "{温度}", "{my-temp}"])
def test_an_unknown_placeholder_lists_the_known_ones(read, word):
    with pytest.raises(InputError, match=r"^t\.csv:1: unknown placeholder .*\{temp\}, \{Sample Name\}"):
        read.line(["sim", word], table="temp,Sample Name\n1,2\n")


def test_listings_show_the_line_as_written(read):
    assert read.names(read.line("sim {i} > {i}.out", array="3")) == ["sim 3 > 3.out"]
    assert read.names(read.line(["sh", "-c", "sim {i}"], array="3")) == ["sh -c 'sim 3'"]
    assert read.names(read.line("sim", array="3", base=Template(name="run-{i}"))) == ["run-3"]
    assert read.names(read.line("sim {i}", array="3", base=Template(name="run"))) == ["run"]


def test_options_take_placeholders(read):
    base = Template(context="k", cwd=b"run/{i}", env=((b"SEED", b"s{i}"), (b"A", b"{{i}}"), (b"B", b"")))
    tasks = read.line('echo "$SEED $A"', array="3", base=base)
    assert read.run(tasks) == ["s3 {i}\n"]
    template = tasks[0].template
    assert (template.context, template.cwd, template.work.cwd) == ("k", None, (b"run/", 0))


@pytest.mark.parametrize(
    ("command", "more", "message"),
    [
        ("sim", {"array": "1", "table": "a\n1\n"}, "cannot be combined"),
        ([], {}, "empty"),
        (" ", {"array": "1"}, "empty"),
        (["a", "b" * 200_000], {}, "too long"),
        ("sim {a}{a}", {"table": "a\n1\n" + "b" * 100_000}, r"t\.csv:3: .*longer"),
    ],
)
def test_bad_lines(read, command, more, message):
    with pytest.raises(InputError, match=message):
        read.line(command, **more)
