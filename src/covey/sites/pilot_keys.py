"""The keys of each kind of pilot, their values, and their text form."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from covey.model import limits
from covey.model.errors import InputError, unknown
from covey.model.pilots import Options
from covey.model.units import parse_count, parse_duration, parse_size

_Keys = Mapping[str, Callable[[Any], object]]

# A comma ends a bare value only if a key follows, so that `hosts=a,b` needs no quotes.
_NEXT = r"(?:[\s,]*\Z|\s*,[\s,]*(?=[\w-]+\s*=))"
_ITEM = rf"""(?s)[\s,]*([\w-]+)\s*=\s*+(?:"((?:[^"]|"")*+)"|'((?:[^']|'')*+)'|(?!["'])(.*?)){_NEXT}"""
_REPEATING = ("setup", "extra", "component")
_DURATIONS = ("walltime", "idle")


def split_options(text: str) -> Options:
    options: Options = {}
    position, item = 0, re.compile(_ITEM)
    while text[position:].strip(", \t\n"):
        match = item.match(text, position)
        if not match:
            raise InputError(
                f'expected key=value, with the value bare or wholly in quotes; got "{text[position:][:80]}"'
            )
        key, double, single, bare = match.groups()
        value = double.replace('""', '"') if double else single.replace("''", "'") if single else bare or ""
        if key in _REPEATING:
            options.setdefault(key, []).append(value)
        elif key in options:
            raise InputError(f'expected each key once; got "{key}" again')
        else:
            options[key] = value
        position = match.end()
    return options


def show_options(options: Options) -> str:
    items = []
    for key, values in options.items():
        for value in values if key in _REPEATING else [values]:
            if key == "component":
                value = show_options(value)
            elif key == "memory":
                value = _in_units(value, {"G": 1 << 30, "M": 1 << 20})
            elif key in _DURATIONS:
                value = _in_units(value, {"h": 3600, "m": 60, "s": 1})
            text = str(value)
            items.append(f"{key}=" + ('"' + text.replace('"', '""') + '"' if re.search("[,\"']", text) else text))
    return ",".join(items)


def _in_units(amount: float, units: Mapping[str, int]) -> str:
    return next((f"{int(amount // size)}{unit}" for unit, size in units.items() if not amount % size), str(amount))


def keys_of(kind: str) -> _Keys:
    if kind in _KEYS:
        return _KEYS[kind]
    from covey.sites.plugins import Plugin

    return dict.fromkeys(Plugin(kind).keys, _text) | SHAPE | _COMMON


def check_options(keys: _Keys, given: Mapping[str, object]) -> Options:
    options: Options = {}
    for key, value in given.items():
        if key not in keys:
            raise InputError(unknown("key", key, keys))
        try:
            if value is not None:
                options[key] = keys[key](value)
        except InputError as error:
            raise InputError(f"{key}: {error}") from None
    if "hostfile" in options:  # It is read now, so that the spec is complete.
        if "hosts" in options:
            raise InputError("give hosts or hostfile, not both")
        options["hosts"] = options.pop("hostfile")
    return options


def check_together(kind: str, options: Options) -> None:
    if options.get("min", 0) > options.get("max", _MOST_PILOTS):
        raise InputError(f"min={options['min']} is above max={options['max']}")
    if options.get("reserve", 0) >= options.get("cores", limits.CORES + 1):
        raise InputError(f"reserve={options['reserve']} leaves none of its {options['cores']} cores")
    if kind == "ssh" and "hosts" not in options:
        raise InputError("name its hosts, as in ssh:hosts=a,b or ssh:hostfile=FILE")
    if kind == "ssh" or (kind == "slurm" and "job" in options):
        if max(options.get("min", 0), options.get("max", 0)) > 1:
            raise InputError("min and max cannot be above 1, since a second pilot would have the same hosts")
        if kind == "slurm" and (idle := [key for key in options if key not in _COMMON and key != "job"]):
            raise InputError(f"{idle[0]} cannot be asked of job {options['job']}, which exists already")


def _text(value: object) -> str:
    if isinstance(value, list | tuple):
        value = ",".join(map(_text, value))
    text = str(value.isoformat() if hasattr(value, "isoformat") else value).strip()
    if isinstance(value, bool | Mapping) or not text or re.search("[\0\n\r]", text):
        raise InputError(f"expected one line of text, got {value!r}")
    return text


def _matching(pattern: str, expected: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if not re.fullmatch(pattern, text := _text(value)):
            raise InputError(f"expected {expected}, got {value!r}")
        return text

    return parse


def _listed(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _lines(value: object) -> list[str]:
    blocks = [item.replace("\\\n", "") if isinstance(item, str) else _text(item) for item in _listed(value)]
    return [_text(line) for block in blocks for line in block.split("\n") if line.strip()]


def _extra(value: object) -> list[str]:
    import shlex

    lines = _lines(value)
    for line in lines:
        try:
            shlex.split(line)
        except ValueError as error:
            raise InputError(f"{str(error).lower()} in {line!r}") from None
    return lines


def _components(value: object) -> list[Options]:
    parts = [check_options(_PART, p if isinstance(p, Mapping) else split_options(_text(p))) for p in _listed(value)]
    return [{key: part[key] for key in _PART if key in part} or {"nodes": 1} for part in parts]


def _hosts(value: object) -> str:
    from covey.sites.hosts import parse_hosts, show_hosts

    return show_hosts(parse_hosts(_text(value)))


def _hostfile(value: object) -> str:
    from covey.sites.hosts import read_hostfile, show_hosts

    return show_hosts(read_hostfile(_text(value)))


parse_mpi = _matching(r"mpiexec|srun(?::\w+)?", '"mpiexec", "srun", or "srun:" and a plug-in such as pmix')
_MOST_PILOTS = 10_000
SHAPE: dict[str, Callable[[Any], object]] = {
    "nodes": lambda value: parse_count(value, 1, 1_000_000),
    "cores": lambda value: parse_count(value, 1, limits.CORES),
    "gpus": lambda value: parse_count(value, 0, 1024),
    "memory": parse_size,
}
_SITE: dict[str, Callable[[Any], object]] = {
    "site": _matching(r"\w[\w.-]*", "a name of letters, digits, dots and dashes"),
    "scratch": _text,
}
_COMMON = _SITE | {
    "walltime": parse_duration,
    "min": lambda value: parse_count(value, 0, _MOST_PILOTS),
    "max": lambda value: parse_count(value, 1, _MOST_PILOTS),
    "idle": parse_duration,
    "reserve": lambda value: parse_count(value, 0, limits.CORES),
    "python": _text,
    "mpi": parse_mpi,
    "setup": _lines,
}
_PART = SHAPE | dict.fromkeys(("partition", "gres", "constraint"), _text) | {"extra": _extra}
_KEYS: dict[str, _Keys] = {
    "local": SHAPE | {"nodes": lambda value: parse_count(value, 1, limits.LOCAL_NODES)} | _SITE,
    "slurm": _PART
    | dict.fromkeys(("account", "qos", "begin", "deadline", "dependency"), _text)
    | {"component": _components, "job": _matching("[0-9]+", "a job id")}
    | _COMMON,
    "pbs": SHAPE | dict.fromkeys(("queue", "account", "select", "dependency"), _text) | {"extra": _extra} | _COMMON,
    "ssh": {"hosts": _hosts, "hostfile": _hostfile, "cores": SHAPE["cores"], "gpus": SHAPE["gpus"]}
    | {"memory": parse_size, "extra": _extra}
    | _COMMON,
}
KINDS = tuple(_KEYS)
