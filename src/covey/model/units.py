"""Parses and shows numbers, durations and sizes as users write them. Each parser takes a number or its text."""

import math
import re

from covey.model.errors import InputError

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_AMOUNT_OF_TIME = rf"{_NUMBER}(ms|min|[smhd])"
_CLOCK = r"(?:(?:(?P<d>\d+)-)?(?P<h>\d+):)?(?P<m>\d+):(?P<s>[0-5]?\d)"
_LONGEST_SECONDS = 1e10
_SIZE_UNITS = "BKMGT"  # Each is 1,024 times the one before.
_SMALLEST_SIZE, _LARGEST_SIZE = 1 << 20, 1 << 60


def parse_number(value: object) -> float:
    """Return a finite number. True and False are none."""
    try:
        number = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if isinstance(value, bool) or not math.isfinite(number):
        raise InputError(f"expected a number, got {value!r}")
    return number


def parse_count(value: object, least: int = 0, most: int = 10**9) -> int:
    """Return a whole number from `least` to `most`."""
    number = parse_number(value)
    if not number.is_integer() or not least <= number <= most:
        raise InputError(f"expected a whole number from {least} to {most:,}, got {value!r}")
    return int(number)


def parse_port_range(value: object) -> tuple[int, int]:
    """Return the first and the last port of a range such as `50000-50100`."""
    first, _, last = str(value).strip().partition("-")
    if not (first.isdecimal() and last.isdecimal() and 1024 <= int(first) < int(last) <= 65535):
        raise InputError(f"expected a range of ports between 1024 and 65535, such as 50000-50100; got {value!r}")
    return int(first), int(last)


def parse_duration(value: object) -> float:
    """Return the seconds in `90`, `"90s"`, `"1h30m"`, `"1:30:00"`, `"2-12:00:00"` or a timedelta."""
    seconds = _seconds_in(value)
    if not 0 < seconds < _LONGEST_SECONDS:
        raise InputError(f'expected a positive duration such as 90, "90s", "2h" or "1:30:00", got {value!r}')
    return seconds


def _seconds_in(value: object) -> float:
    """Return the seconds in a duration, or 0 if it is none."""
    if hasattr(value, "total_seconds"):
        return float(value.total_seconds())
    text = str(value).strip().lower().replace(" ", "")
    if clock := re.fullmatch(_CLOCK, text):
        return sum(float(amount or 0) * _SECONDS_IN[unit] for unit, amount in clock.groupdict().items())
    if re.fullmatch(f"(?:{_AMOUNT_OF_TIME})+", text):
        return sum(float(amount) * _SECONDS_IN[unit] for amount, unit in re.findall(_AMOUNT_OF_TIME, text))
    try:
        return parse_number(value)
    except InputError:
        return 0


def parse_size(value: object) -> int:
    """Return the bytes in `"4G"`, `"512MiB"` or a number of bytes. Every unit is a power of 1,024."""
    size = 0.0
    if match := re.fullmatch(rf"{_NUMBER}\s*(?:([KMGT])I?)?B?", str(value).strip().upper()):
        amount, unit = match.groups(default="B")
        size = float(amount) * 1024 ** _SIZE_UNITS.index(unit)
    # Slurm reads a bare 4000 as megabytes. Taking it for bytes would kill every task, so small sizes are refused.
    if not _SMALLEST_SIZE <= size < _LARGEST_SIZE:
        raise InputError(f'expected a size of at least 1M, with its unit, such as "4G"; got {value!r}')
    return int(size)


def show_size(size: float) -> str:
    """Return a number of bytes in its largest unit, as in `1.5G`."""
    power = min(int(math.log(max(size, 1), 1024)), len(_SIZE_UNITS) - 1)
    return f"{size / 1024**power:.4g}{_SIZE_UNITS[power]}"


def show_duration(seconds: float) -> str:
    """Return a duration as in `1.25s`, or from a minute up as in `1:30:00`."""
    if seconds < 60:
        return f"{seconds:.3g}s"
    minutes, odd_seconds = divmod(round(seconds), 60)
    hours, odd_minutes = divmod(minutes, 60)
    return f"{hours}:{odd_minutes:02}:{odd_seconds:02}"
