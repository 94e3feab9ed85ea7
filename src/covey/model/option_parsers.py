"""The parsers of those task options that are more than a number, a duration or a size.

Each takes what a user gave, from Python or as text, and returns it as a `Template` keeps it, or raises InputError.
"""

import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from covey.model import limits
from covey.model.errors import InputError, unknown
from covey.model.task_spec import GPU
from covey.model.units import parse_count, parse_duration, parse_number

_EXECUTORS = ("process", "thread")
_DEFAULT_WARNING_SECONDS = 60


def to_bytes(value: object) -> bytes:
    """Return text, a path or a number as the operating system takes it in an argument or a variable."""
    text = value.__fspath__() if hasattr(value, "__fspath__") else value
    if not isinstance(text, str | bytes) and not hasattr(text, "__float__"):
        raise InputError(f"expected text, a path or a number, got {value!r}")
    try:
        data = text if isinstance(text, bytes) else str(text).encode(sys.getfilesystemencoding(), "surrogateescape")
    except UnicodeEncodeError as error:
        raise InputError(f"{error.object[error.start]!a} cannot be passed to a program in {error.encoding}") from None
    if b"\0" in data:
        raise InputError(f"a NUL byte cannot be passed to a program: {data[:40]!r}")
    if len(data) > limits.ARGUMENT_BYTES:
        raise InputError(f"{len(data):,} bytes are too long for one argument; the limit is {limits.ARGUMENT_BYTES:,}")
    return data


def parse_text(value: object) -> str:
    """Return text that can be encoded as UTF-8. A lone surrogate becomes a question mark."""
    if not isinstance(value, str):
        raise InputError(f"expected text, got {value!r}")
    return value.encode(errors="replace").decode()


def parse_lines(value: object) -> bytes:
    """Return shell text, which may be given as a list of lines."""
    lines = value if isinstance(value, list | tuple) else [value]
    return to_bytes(b"\n".join(map(parse_name_or_path, lines)).strip())


def parse_name_or_path(value: object) -> bytes:
    if not isinstance(value, str | bytes) and not hasattr(value, "__fspath__"):
        raise InputError(f"expected text or a path, got {value!r}")
    return to_bytes(value)


def parse_key(value: object) -> str:
    """Return a task's key. It is kept exactly, since two keys that became one would share a task."""
    if not isinstance(value, str) or not value or parse_text(value) != value:
        raise InputError(f"expected text that is not empty, got {value!r}")
    return value


def parse_gpus(value: object) -> int:
    """Return a whole number of GPUs, or a fraction of one, in thousandths."""
    number = parse_number(value)
    is_fraction = 1 / GPU <= number < 1
    is_whole = number.is_integer() and 0 <= number <= limits.CORES
    if not is_fraction and not is_whole:
        raise InputError(f"expected a whole number, or a fraction from 0.001 to 1, got {value!r}")
    return int(number * GPU + 1e-6)  # Without the addend, a product such as 289.99999999999994 would be cut to 289.


def parse_resources(value: object) -> tuple[tuple[str, int], ...]:
    """Return the amounts of named resources, sorted by name."""
    resources = tuple(sorted((parse_text(name), parse_count(amount, 1)) for name, amount in _items(value)))
    for name, _ in resources:
        if not name.strip() or name.startswith("%"):  # An array's `%4` is a resource of that name.
            raise InputError(f'"{name}" cannot be the name of a resource')
    return resources


def parse_variables(value: object) -> tuple[tuple[bytes, bytes | None], ...]:
    """Return environment variables with their values, where None unsets one."""
    variables = tuple((to_bytes(name), None if text is None else to_bytes(text)) for name, text in _items(value))
    for name, _ in variables:
        if not name or b"=" in name:
            raise InputError(f'"{name.decode(errors="replace")}" cannot be the name of a variable')
    return variables


def parse_tags(value: object) -> tuple[str, ...]:
    """Return the tags in a collection, or a single one."""
    tags = value if isinstance(value, list | tuple | set | frozenset) else [value]
    return tuple(map(parse_text, tags))


def parse_executor(value: object) -> object:
    if value not in _EXECUTORS:
        raise InputError(unknown("executor", str(value), _EXECUTORS))
    return value


def parse_mpi(value: object) -> str:
    """Check a way to start ranks. Whether the batch system has that launcher shows only on the task's node."""
    if not isinstance(value, str) or not re.fullmatch(r"none|mpiexec|srun(:\w+)?", value):
        raise InputError(unknown("way to start ranks", str(value), ["none", "mpiexec", "srun", "srun:PLUGIN"]))
    return value


def parse_fraction(value: object) -> float:
    number = parse_number(value)
    if not 0 <= number <= 1:
        raise InputError(f"expected a number from 0 to 1, got {value!r}")
    return number


def parse_signal(value: object) -> tuple[int, float]:
    """Return the signal and the seconds in `USR1@60`, as Slurm writes a warning. The time may have a unit."""
    import signal

    text = str(getattr(value, "name", value))  # It may be a member of `signal.Signals`.
    name, _, lead_time = text.strip().partition("@")
    catchable = {
        each.name.removeprefix("SIG"): each.value for each in signal.Signals if each.name not in ("SIGKILL", "SIGSTOP")
    }
    number = int(name) if name.isdecimal() else catchable.get(name.upper().removeprefix("SIG"))
    if number is None or number not in catchable.values():
        raise InputError(f'expected a signal and the time that it needs, such as "USR1@60"; got {value!r}')
    return number, parse_duration(lead_time or _DEFAULT_WARNING_SECONDS)


def _items(value: object) -> Iterable[tuple[Any, Any]]:
    if not isinstance(value, Mapping):
        raise InputError(f"expected names with values, got {value!r}")
    return value.items()


def parse_switch(value: object) -> bool:
    """Return the truth of a bool, or of the word `yes`, `no`, `true` or `false` in any case."""
    if isinstance(value, bool):
        return value
    word = value.strip().lower() if isinstance(value, str) else None
    if word not in ("yes", "no", "true", "false"):
        raise InputError(f"expected true or false, got {value!r}")
    return word in ("yes", "true")
