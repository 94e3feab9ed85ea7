"""A task's options. Python keywords, command-line flags and workflow-file keys all come through here."""

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from covey.model import limits
from covey.model.errors import InputError, unknown
from covey.model.start_conditions import parse_time, with_change
from covey.model.task_spec import GPU, Replication, Template, WhenUpdate
from covey.model.units import parse_count, parse_duration, parse_number, parse_size


def to_bytes(value: object) -> bytes:
    """Text, a path or a number as the operating system takes it."""
    text = value.__fspath__() if hasattr(value, "__fspath__") else value
    if not isinstance(text, str | bytes) and not hasattr(text, "__float__"):
        raise InputError(f"expected text, a path or a number, got {value!r}")
    try:
        data = text if isinstance(text, bytes) else str(text).encode(sys.getfilesystemencoding(), "surrogateescape")
    except UnicodeEncodeError as error:
        raise InputError(f"{error.object[error.start]!a} cannot be passed to a program in {error.encoding}") from None
    if b"\0" in data:
        raise InputError(f"a NUL byte cannot be passed to a program: {data[:40]!r}")
    if len(data) > limits.WORD_BYTES:
        raise InputError(f"{len(data):,} bytes are too long for one argument; the limit is {limits.WORD_BYTES:,}")
    return data


def _pairs(value: object) -> Iterable[tuple[Any, Any]]:
    if not isinstance(value, Mapping):
        raise InputError(f"expected names with values, got {value!r}")
    return value.items()


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise InputError(f"expected text, got {value!r}")
    return value.encode(errors="replace").decode()


def _gpus(value: object) -> int:
    number = parse_number(value)
    if not (0.001 <= number < 1 or (number.is_integer() and 0 <= number <= limits.CORES)):
        raise InputError(f"expected a whole number, or a fraction from 0.001 to 1, got {value!r}")
    return int(number * GPU + 1e-6)


def parse_resources(value: object) -> tuple[tuple[str, int], ...]:
    resources = tuple(sorted((_text(name), parse_count(amount, 1)) for name, amount in _pairs(value)))
    for name, _ in resources:
        if not name.strip() or name.startswith("%"):  # An array's `%4` is a resource of that name.
            raise InputError(f'"{name}" cannot be the name of a resource')
    return resources


def _env(value: object) -> tuple[tuple[bytes, bytes | None], ...]:
    env = tuple((to_bytes(name), None if text is None else to_bytes(text)) for name, text in _pairs(value))
    for name, _ in env:
        if not name or b"=" in name:
            raise InputError(f'"{name.decode(errors="replace")}" cannot be the name of a variable')
    return env


def _tags(value: object) -> tuple[str, ...]:
    return tuple(map(_text, value if isinstance(value, list | tuple | set | frozenset) else [value]))


def _executor(value: object) -> object:
    if value not in ("process", "thread"):
        raise InputError(unknown("executor", str(value), ["process", "thread"]))
    return value


def _fraction(value: object) -> float:
    if not 0 <= (number := parse_number(value)) <= 1:
        raise InputError(f"expected a number from 0 to 1, got {value!r}")
    return number


def _signal(value: object) -> tuple[int, float]:
    """`USR1@60`, as Slurm writes it. The time may have a unit."""
    import signal

    name, _, lead = str(getattr(value, "name", value)).strip().partition("@")
    names = {each.name[3:]: each.value for each in signal.Signals if each.name not in ("SIGKILL", "SIGSTOP")}
    number = int(name) if name.isdecimal() else names.get(name.upper().removeprefix("SIG"))
    if number not in names.values():
        raise InputError(f'expected a signal and the time that it needs, such as "USR1@60"; got {value!r}')
    return int(number or 0), parse_duration(lead or 60)


_NEEDS: dict[str, Callable[[object], object]] = {
    "cores": lambda value: parse_count(value, 1),
    "gpus": _gpus,
    "memory": parse_size,
    "ranks": lambda value: parse_count(value, 1),
    "nodes": lambda value: parse_count(value, 1),
    "resources": parse_resources,
    "site": _text,
}
_OTHERS: dict[str, Callable[[object], object]] = {
    "retries": parse_count,
    "timeout": parse_duration,
    "stall": parse_duration,
    "estimate": parse_duration,
    "signal": _signal,
    "priority": parse_number,
    "name": _text,
    "tags": _tags,
    "env": _env,
    "cwd": to_bytes,
    "executor": _executor,
}
_COPIES: dict[str, Callable[[object], object]] = {
    "replicas": lambda value: parse_count(value, 1, 1000),
    "quorum": lambda value: parse_count(value, 1, 1000),
    "spares": lambda value: parse_count(value, 0, limits.GROUP_COPIES),
    "threshold": _fraction,
    "size": lambda value: parse_count(value, 1, limits.GROUP_COPIES),
}
OPTIONS = (*_NEEDS, *_OTHERS, *_COPIES, "begin", "deadline")
_DEFAULT = Template()


def with_option(template: Template, key: str, value: object) -> Template:
    """Set one option; None restores its default. `env` adds to the variables that are set already.

    The message of the InputError for a bad value does not repeat the key: the caller knows how it was spelt.
    """
    if key in _NEEDS:
        parsed = getattr(_DEFAULT.needs, key) if value is None else _NEEDS[key](value)
        return replace(template, needs=replace(template.needs, **{key: parsed}))
    if key in ("begin", "deadline"):
        time = 0.0 if value is None else parse_time(value)
        return with_change(template, WhenUpdate(begin=time) if key == "begin" else WhenUpdate(deadline=time))
    if key in _COPIES:
        parsed = getattr(Replication(), key) if value is None else _COPIES[key](value)
        copies = replace(template.copies or Replication(), **{key: parsed})
        return replace(template, copies=None if copies == Replication() else copies)
    if key == "env" and value is not None:
        return replace(template, env=tuple(dict(template.env + _env(value)).items()))
    return replace(template, **{key: getattr(_DEFAULT, key) if value is None else _OTHERS[key](value)})
