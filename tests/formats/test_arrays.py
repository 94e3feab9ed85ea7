"""Tests of Slurm's array syntax."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.formats.slurm_array_syntax import parse_array
from covey.model.errors import InputError


@pytest.mark.parametrize(
    ("spec", "indices"),
    [
        ("7", [7]),
        ("0-15:4", [0, 4, 8, 12]),
        ("1,3,5-7", [1, 3, 5, 6, 7]),
        ("5, 1-3, 2, 5", [1, 2, 3, 5]),
        ("[01-03%2]", [1, 2, 3]),
    ],
)
def test_indices(read, spec, indices):
    assert read.words(read.line(["sim", "{i}"], array=spec)) == [["sim", str(index)] for index in indices]


@settings(max_examples=300, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 80), st.integers(1, 9)), min_size=1, max_size=5))
def test_each_index_runs_once(parts):
    ranges, _ = parse_array(",".join(f"{first}-{first + span}:{step}" for first, span, step in parts))
    expected = {index for first, span, step in parts for index in range(first, first + span + 1, step)}
    assert sorted(index for each in ranges for index in each) == sorted(expected)


def test_arrays_are_never_spelled_out(read):
    (tasks,) = read.line("sim {i}", array="1-100000000")
    assert (tasks.count, tasks.index, tasks.args) == (10**8, (1, 1), None)
    overlapping = read.line("sim {i}", array="0-5999999999:2,0-5999999999:3")
    assert sum(each.count for each in overlapping) == 4 * 10**9
    assert len(overlapping) < 5


@pytest.mark.parametrize(("spec", "resources"), [("1,3-9%4", (("%4", 1),)), ("1-9%0", ())])
def test_throttle(read, spec, resources):
    assert {each.template.needs.resources for each in read.line("sim", array=spec)} == {resources}


@pytest.mark.parametrize(
    "spec",
    [
        "",
        "a",
        "-1",
        "1-",
        "5-1",
        "1-5:0",
        "1:2",
        "1,,2",
        "1.5",
        "1-5%",
        "1%2,3",
        "0-10000000000",
        "9" * 5000,
        ",".join(f"0-999999999:{step}" for step in range(900, 1100)),
    ],
    ids=lambda spec: spec[:20],
)
def test_bad_arrays(read, spec):
    with pytest.raises(InputError, match=r"^--array: .*; "):
        read.line("sim {i}", array=spec)
