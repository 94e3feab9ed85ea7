"""Numbers, durations and sizes as users write them. Each parser takes a number or its text."""

import math
import re

from covey.model.errors import InputError

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"


def parse_number(value: object) -> float:
    try:
        number = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if isinstance(value, bool) or not math.isfinite(number):
        raise InputError(f"expected a number, got {value!r}")
    return number


def parse_count(value: object, least: int = 0, most: int = 10**9) -> int:
    number = parse_number(value)
    if not number.is_integer() or not least <= number <= most:
        raise InputError(f"expected a whole number from {least} to {most:,}, got {value!r}")
    return int(number)


def parse_duration(value: object) -> float:
    """Seconds, from `90`, `"90s"`, `"1h30m"`, `"1:30:00"`, `"2-12:00:00"` or a timedelta."""
    text = str(value).strip().lower().replace(" ", "")
    part = rf"{_NUMBER}(ms|min|[smhd])"
    if hasattr(value, "total_seconds"):
        seconds = float(value.total_seconds())
    elif clock := re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):([0-5]?\d)", text):
        seconds = sum(float(n or 0) * s for n, s in zip(clock.groups(), (86400, 3600, 60, 1), strict=True))
    elif re.fullmatch(f"(?:{part})+", text):
        seconds = sum(float(n) * _SECONDS[unit] for n, unit in re.findall(part, text))
    else:
        try:
            seconds = parse_number(value)
        except InputError:
            seconds = 0
    if not 0 < seconds < 1e10:
        raise InputError(f'expected a positive duration such as 90, "90s", "2h" or "1:30:00", got {value!r}')
    return seconds


def parse_size(value: object) -> int:
    """Bytes, from `"4G"`, `"512MiB"` or a number of bytes. Every unit is a power of 1,024."""
    match = re.fullmatch(rf"{_NUMBER}\s*(?:([kmgt])i?)?b?", str(value).strip().lower())
    size = float(match[1]) * 1024 ** " kmgt".index(match[2] or " ") if match else 0
    # Slurm reads a bare 4000 as megabytes. Taking it for bytes would kill every task.
    if not 1 << 20 <= size < 1 << 60:
        raise InputError(f'expected a size of at least 1M, with its unit, such as "4G"; got {value!r}')
    return int(size)


def show_size(size: float) -> str:
    power = min(4, int(math.log(max(size, 1), 1024)))
    return f"{size / 1024**power:.4g}{'BKMGT'[power]}"


def show_duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.3g}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
