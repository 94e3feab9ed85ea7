"""Pilots as users write them."""

from collections.abc import Callable, Sequence

from covey.model import limits
from covey.model.errors import InputError, unknown
from covey.model.units import parse_count, parse_size

_KEYS: dict[str, dict[str, Callable[[object], int]]] = {
    "local": {
        "nodes": lambda value: parse_count(value, 1, limits.LOCAL_NODES),
        "cores": lambda value: parse_count(value, 1, limits.CORES),
        "gpus": lambda value: parse_count(value, 0, 1024),
        "memory": parse_size,
    },
}


class Pilot:
    """A set of nodes for a run: `Pilot("local", nodes=4, cores=2)`, or as text, `"local:nodes=4,cores=2"`."""

    def __init__(self, kind: str, /, **options: object) -> None:
        if kind not in _KEYS:
            raise InputError(unknown("kind of pilot", kind, _KEYS))
        self._kind = kind
        self._options: dict[str, int] = {}
        for key, value in options.items():
            if key not in _KEYS[kind]:
                raise InputError(f"pilot {kind}: {unknown('key', key, _KEYS[kind])}")
            try:
                self._options[key] = _KEYS[kind][key](value)
            except InputError as error:
                raise InputError(f"pilot {kind}: {key}: {error}") from None

    def __str__(self) -> str:
        return f"{self._kind}:{','.join(f'{key}={value}' for key, value in self._options.items())}".rstrip(":")

    def __repr__(self) -> str:
        return f"<Pilot {self}>"


def parse_pilot(text: str) -> Pilot:
    kind, _, rest = text.partition(":")
    options: dict[str, str] = {}
    for item in filter(str.strip, rest.split(",")):
        key, equals, value = map(str.strip, item.partition("="))
        if not equals or key in options:
            raise InputError(f'pilot "{text}": expected each key once, as key=value; got "{item}"')
        options[key] = value
    return Pilot(kind.strip(), **options)


def local_nodes(max_workers: int | None, pilots: Sequence[str]) -> list[dict[str, int]]:
    """What is asked of each launcher on this machine. With pilots, the run has one of its own only on request."""
    wishes = [] if pilots and not max_workers else [{"cores": max_workers} if max_workers else {}]
    for pilot in map(parse_pilot, pilots):
        wishes += [pilot._options] * pilot._options.get("nodes", 1)
    return wishes
