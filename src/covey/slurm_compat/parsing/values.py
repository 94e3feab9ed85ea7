"""Times, sizes, signals and GPU counts as Slurm reads and prints them. A parser raises ValueError."""

import math
import re
import signal
from datetime import datetime, time, timedelta

_UNITS = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400, "weeks": 604800}
_NAMED_HOURS = {"midnight": 0, "elevenses": 11, "noon": 12, "fika": 15, "teatime": 16}
_MOMENT = re.compile(
    r"(?:(?P<iso>\d{4}-\d\d?-\d\d?)|(?P<day>today|tomorrow)"
    r"|(?P<month>\d\d)[/.]?(?P<date>\d\d)(?:[/.]?(?P<year>\d\d))?)?[t -]*"
    rf"(?:(?P<clock>\d\d?:\d\d(?::\d\d)?) *(?P<half>[ap]m)?|(?P<named>{'|'.join(_NAMED_HOURS)}))?"
)


def _match(pattern: str, text: str, expected: str) -> re.Match[str]:
    if match := re.fullmatch(pattern, text, re.ASCII | re.IGNORECASE):
        return match
    raise ValueError(f"expected {expected}")


def parse_count(text: str, least: int = 1) -> int:
    match = _match(r"\+?(\d{1,9})(k?)", text, f"a whole number from {least}")
    if (count := int(match[1]) * (1024 if match[2] else 1)) < least:
        raise ValueError(f"expected a whole number from {least}")
    return count


def parse_nodes(text: str) -> tuple[int, int]:
    """The least and the most."""
    least, dash, most = text.partition("-")
    bounds = max(1, parse_count(least, 0)), max(1, parse_count(most if dash else least, 0))
    if bounds[1] < bounds[0]:
        raise ValueError("the most is less than the least")
    return bounds


def parse_limit(text: str) -> int:
    """Seconds, rounded up to whole minutes. No limit is 0."""
    if text.lower() in ("infinite", "unlimited", "-1"):
        return 0
    expected = "minutes, M:S, H:M:S, D-H, D-H:M or D-H:M:S"
    text += "0" * text.endswith("-")
    days, clock = _match(r"(?:(\d{1,5})-)?(\d{1,9}(?::\d{1,9}){0,2})", text, expected).groups()
    numbers = list(map(int, clock.split(":")))
    units = (3600, 60, 1) if days or len(numbers) == 3 else (60, 1)
    return 60 * math.ceil((int(days or 0) * 86400 + sum(n * u for n, u in zip(numbers, units, strict=False))) / 60)


def parse_memory(text: str) -> int:
    """Megabytes."""
    number, unit = _match(r"(\d{1,12})(?:([kmgt])b?)?", text, "a whole number, with K, M, G, T or no unit").groups()
    return math.ceil(int(number) * 1024.0 ** ("kmgt".index((unit or "m").lower()) - 1))


def parse_moment(text: str, now: float) -> float:
    """Unix time. A time of day that has passed is tomorrow's."""
    text, expected = text.strip().lower(), "now+90, now+2hours, 16:00, noon, tomorrow or 2030-01-20T12:34:00"
    if text.startswith("now"):
        amount, word = _match(r"now(?: *([+-]\d{1,9}) *([a-z]*))?", text, expected).groups()
        if units := [seconds for unit, seconds in _UNITS.items() if (word or "seconds") in (unit, unit[:-1])]:
            return now + int(amount or 0) * units[0]
    found = _MOMENT.fullmatch(text)
    if not found or not any(found.groups()):
        raise ValueError(f"expected a time such as {expected}")
    present = datetime.fromtimestamp(now)
    hour, minute, second = [*map(int, (found["clock"] or "0:0").split(":")), 0][:3]
    hour = hour % 12 + 12 * (found["half"] == "pm") if found["half"] else _NAMED_HOURS.get(found["named"], hour)
    moment = datetime.combine(present, time(hour, minute, second))
    if found["iso"]:
        year, month, day = map(int, found["iso"].split("-"))
        moment = moment.replace(year, month, day)
    elif found["month"]:
        year = 2000 + int(found["year"]) if found["year"] else present.year
        moment = moment.replace(year, int(found["month"]), int(found["date"]))
        if not found["year"] and moment < present:
            moment = moment.replace(year + 1)
    elif found["day"] == "tomorrow" or (not found["day"] and moment < present):
        moment += timedelta(days=1)
    return moment.timestamp()


def parse_signal(text: str) -> int:
    try:
        return (
            signal.Signals(int(text)) if text.isdecimal() else signal.Signals["SIG" + text.upper().removeprefix("SIG")]
        )
    except (KeyError, ValueError):
        raise ValueError("expected a signal, such as USR1 or 10") from None


def parse_warning(text: str) -> tuple[bool, int, int]:
    """`--signal`: whether it is for the batch shell, the signal, and how many seconds before the end it is due."""
    targets, name, seconds = _match(r"(?:([br]+):)?(\w+)(?:@(\d{1,5}))?", text, "[B:]SIGNAL[@SECONDS]").groups()
    return "B" in (targets or "").upper(), parse_signal(name), int(seconds or 60)


def parse_gpus(text: str) -> int:
    """From `2` or `a100:2`. All GPUs of a run count as one type."""
    items = [_match(r"(?:[\w.-]+:)?(\d{1,6})", item, "[TYPE:]COUNT") for item in text.split(",")]
    return sum(int(item[1]) for item in items)


def parse_gres(text: str) -> dict[str, int]:
    counts: dict[str, int] = {}
    for item in [] if text.lower() in ("", "none") else text.split(","):
        pattern = r"(?:gres[:/])?([a-z][\w-]*)(?::(?!\d+[kmgt]?$)[\w.-]+)?(?::(\d{1,12})[kmgt]?)?"
        name, count = _match(pattern, item, "NAME[:TYPE][:COUNT], such as gpu:2").groups()
        counts[name] = counts.get(name, 0) + int(count or 1)
    return counts


def show_clock(seconds: float, padded: bool = False) -> str:
    """As squeue prints a duration, or with `padded` as scontrol does."""
    minutes, second = divmod(max(0, int(seconds)), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days or padded:
        return f"{f'{days}-' if days else ''}{hour:02}:{minute:02}:{second:02}"
    return f"{hour}:{minute:02}:{second:02}" if hour else f"{minute}:{second:02}"


def show_moment(moment: float | None, otherwise: str) -> str:
    return datetime.fromtimestamp(moment).isoformat(timespec="seconds") if moment else otherwise


def show_memory(megabytes: int) -> str:
    if not megabytes:
        return "0"
    power = max(power for power in range(3) if not megabytes % 1024**power)
    return f"{megabytes // 1024**power}{'MGT'[power]}"


def split_list(text: str) -> list[str]:
    """At commas, but for those between brackets."""
    return re.findall(r"(?:\[[^][]*\]|[^,\s])+", text)
