from pathlib import Path

import msgspec
import pytest

from covey.model.errors import InputError
from covey.model.limits import WORD_BYTES
from covey.model.options import OPTIONS, to_bytes, with_option
from covey.model.task_spec import Template

GOOD = {
    "site": ("big", "big"),
    "signal": ("SIGusr1@2m", (10, 120.0)),
    "cores": ("4", 4),
    "gpus": (0.29, 290),
    "memory": ("1G", 1 << 30),
    "ranks": (2, 2),
    "nodes": (1, 1),
    "resources": ({"z": 1, "licence": "2"}, (("licence", 2), ("z", 1))),
    "retries": ("3", 3),
    "timeout": ("2m", 120),
    "stall": (5, 5),
    "estimate": ("1:00", 60),
    "priority": ("-1.5", -1.5),
    "name": ("模拟\udcff", "模拟?"),
    "tags": ("gpu", ("gpu",)),
    "env": ({"A": 1, "B": None}, ((b"A", b"1"), (b"B", None))),
    "cwd": (Path("a b"), b"a b"),
    "executor": ("thread", "thread"),
    "replicas": ("3", 3),
    "quorum": (2, 2),
    "spares": ("1", 1),
    "threshold": ("0.5", 0.5),
    "size": (32, 32),
    "begin": ("2h", 7200),
    "deadline": ("2030-01-01T00:00+00:00", 1893456000),
}


@pytest.mark.parametrize("key", OPTIONS)
def test_each_option_is_parsed_journalled_and_restored_by_none(key):
    value, parsed = GOOD[key]
    template = with_option(Template(), key, value)
    assert (
        getattr(template if hasattr(template, key) else template.when or template.copies or template.needs, key)
        == parsed
    )
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(template), type=Template) == template
    assert with_option(template, key, None) == Template()


def test_env_adds_to_what_is_set():
    template = with_option(with_option(Template(), "env", {"A": "1", "B": "2"}), "env", {"B": "3"})
    assert dict(template.env) == {b"A": b"1", b"B": b"3"}


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("cores", 0, "a whole number from 1"),
        ("gpus", 1.5, "a whole number, or a fraction"),
        ("gpus", -1, "a whole number, or a fraction"),
        ("gpus", 0.0001, "a whole number, or a fraction"),
        ("resources", "licence", "expected names with values"),
        ("resources", {"licence": 0}, "a whole number from 1"),
        ("resources", {"%4": 1}, "cannot be the name of a resource"),
        ("resources", {"": 1}, "cannot be the name of a resource"),
        ("replicas", 0, "a whole number from 1"),
        ("threshold", 1.5, "a number from 0 to 1"),
        ("name", 7, "expected text"),
        ("tags", [["a"]], "expected text"),
        ("env", {"A=B": "1"}, "cannot be the name of a variable"),
        ("env", {"A": ["1"]}, "expected text, a path or a number"),
        ("env", {"A": "\ud800"}, r"'\\ud800' cannot be passed to a program"),
        ("cwd", "a\0b", "a NUL byte"),
        ("cwd", "x" * (WORD_BYTES + 1), "too long for one argument"),
        ("executor", "threads", 'did you mean "thread"'),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_bad_values(key, value, cause):
    with pytest.raises(InputError, match=cause):
        with_option(Template(), key, value)


def test_words_reach_the_system_unchanged():
    values = [b"\xff", "\udcff", "é", Path("a/b"), 7, 1.5]
    assert list(map(to_bytes, values)) == [b"\xff", b"\xff", b"\xc3\xa9", b"a/b", b"7", b"1.5"]
