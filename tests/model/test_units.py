from datetime import timedelta

import pytest

from covey.model.errors import InputError
from covey.model.units import parse_count, parse_duration, parse_number, parse_size, show_duration, show_size


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        (90, 90),
        ("0.5", 0.5),
        ("90s", 90),
        ("250ms", 0.25),
        (" 1H 30min ", 5400),
        (".5d", 43200),
        ("1:30", 90),
        ("1:30:00", 5400),
        ("2-12:00:00", 216_000),
        (timedelta(minutes=2), 120),
    ],
)
def test_durations(value, seconds):
    assert parse_duration(value) == seconds


@pytest.mark.parametrize(
    "value", [0, -1, True, None, "", "soon", "inf", "nan", "1:60", "1h30", "1,5s", "11s" * 99 + "x"]
)
def test_bad_durations(value):
    with pytest.raises(InputError, match="expected a positive duration"):
        parse_duration(value)


@pytest.mark.parametrize(
    ("value", "size"), [("4G", 4 << 30), ("512MiB", 512 << 20), (" 1.5 gb", 3 << 29), (1 << 20, 1 << 20), (4e9, 4e9)]
)
def test_sizes(value, size):
    assert parse_size(value) == size


@pytest.mark.parametrize("value", [4000, "4000", "-1G", "4X", "G", "", True, "9" * 400 + "G"])
def test_bad_sizes(value):
    with pytest.raises(InputError, match='with its unit, such as "4G"'):
        parse_size(value)


def test_counts():
    assert [parse_count(value) for value in (0, "7", " 7 ", 7.0, "1e3")] == [0, 7, 7, 7, 1000]
    for value in (0, 1.5, 11):
        with pytest.raises(InputError, match="a whole number from 1 to 10,"):
            parse_count(value, 1, 10)


@pytest.mark.parametrize("value", [True, None, "", "1,5", "nan", "-inf", [1], 10**400])
def test_bad_numbers(value):
    with pytest.raises(InputError, match="expected a number"):
        parse_number(value)


def test_sizes_and_durations_are_shown_as_they_can_be_typed():
    assert [show_size(n) for n in (0, 1023, 1 << 20, 3 << 29, 1 << 30, 1 << 50)] == [
        "0B",
        "1023B",
        "1M",
        "1.5G",
        "1G",
        "1024T",
    ]
    assert [show_duration(n) for n in (0.25, 59, 60, 3599.7, 90_000)] == [
        "0.25s",
        "59s",
        "0:01:00",
        "1:00:00",
        "25:00:00",
    ]
