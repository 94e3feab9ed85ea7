"""From what a user gives as a policy (an object, a class, a function or a name) to the policy."""

from collections.abc import Callable
from copy import copy
from importlib import import_module
from typing import Any, Literal

from covey.model.errors import InputError, unknown
from covey.policies.order import CriticalPath, Fifo, Largest, Learned, Longest, Order, Shortest
from covey.policies.routing import Adaptive, BinPacking, Routing, Static, Uniform

Kind = Literal["routing", "order"]
BUILT_IN: dict[Kind, dict[str, type]] = {
    "routing": {"adaptive": Adaptive, "uniform": Uniform, "static": Static, "bin-packing": BinPacking},
    "order": {
        "fifo": Fifo,
        "shortest": Shortest,
        "longest": Longest,
        "largest": Largest,
        "critical-path": CriticalPath,
        "learned": Learned,
    },
}
_WORDS: dict[Kind, dict[str, tuple[str, bool]]] = {
    "routing": {"push": ("push", True), "pull": ("push", False)},
    "order": {"backfill": ("backfill", True), "strict": ("backfill", False)},
}


def resolve(kind: Kind, given: object) -> Any:
    """Text is `NAME[,OPTION...]`, where the name is built in, an entry point's, or `module:name`."""
    if not isinstance(given, str):
        return _policy(kind, given, {})
    name, *options = (part.strip() for part in given.split(","))
    attributes: dict[str, object] = {}
    arguments: dict[str, object] = {}
    for option in options:
        key, equals, value = option.partition("=")
        if equals and (kind, key) == ("order", "history"):
            attributes[key] = value
        elif equals:
            arguments[key] = _number_or_text(value)
        elif key in _WORDS[kind]:
            attributes.update([_WORDS[kind][key]])
        else:
            raise InputError(f'{kind} "{given}": {unknown("option", key, _WORDS[kind])}')
    found = _attempt(kind, name, lambda: _find(kind, name))
    policy = copy(_policy(kind, found, {"shares": arguments} if found is Static else arguments))
    vars(policy).update(attributes)
    return policy


def is_default(policy: Routing | Order) -> bool:
    if isinstance(policy, Routing):
        return type(policy) is Adaptive and policy.push is None and vars(policy).keys() <= {"push"}
    return type(policy) is Fifo and policy.backfill and vars(policy).keys() <= {"backfill"}


def _find(kind: Kind, name: str) -> object:
    if found := BUILT_IN[kind].get(name.lower().replace("_", "-")):
        return found
    module, colon, attribute = name.partition(":")
    if not colon:
        from importlib.metadata import entry_points

        installed = entry_points(group=f"covey.{kind}")
        if name not in installed.names:
            raise InputError(unknown(kind, name, [*BUILT_IN[kind], *sorted(installed.names)]))
        return installed[name].load()
    try:
        loaded = import_module(module.removesuffix(".py"))
    except ModuleNotFoundError as error:
        if not module.startswith(error.name or ""):
            raise
        raise InputError(f'{kind} "{name}": no module "{module}" is in this directory or installed') from None
    if not hasattr(loaded, attribute):
        names = [each for each in vars(loaded) if not each.startswith("_")]
        raise InputError(f'{kind} "{name}": {unknown("name", attribute, names)}')
    return getattr(loaded, attribute)


def _policy(kind: Kind, given: object, arguments: dict[str, Any]) -> Any:
    base, other, method = (Routing, Order, "route") if kind == "routing" else (Order, Routing, "priority")
    if isinstance(given, type) and issubclass(given, base):
        return _attempt(kind, given.__name__, lambda: given(**arguments))
    if arguments:
        raise InputError(f"{kind}: only a class takes options such as {next(iter(arguments))}=, and got {given!r}")
    if isinstance(given, base):
        return given
    if isinstance(given, type | other) or not callable(given):
        raise InputError(f"{kind}: expected a covey.policies.{base.__name__}, a function or a name; got {given!r}")
    policy = base()
    setattr(policy, method, given)
    return policy


def _attempt(kind: Kind, name: str, step: Callable[[], object]) -> object:
    """Run a user's code. Its line is named, since a traceback would mostly show the import system."""
    try:
        return step()
    except InputError:
        raise
    except Exception as error:
        from traceback import extract_tb

        frame = extract_tb(error.__traceback__)[-1]
        place = "" if frame.filename == __file__ or frame.filename[0] == "<" else f"{frame.filename}:{frame.lineno}: "
        raise InputError(f'{kind} "{name}": {place}{type(error).__name__}: {error}') from error


def _number_or_text(text: str) -> object:
    for kind in int, float:
        try:
            return kind(text)
        except ValueError:
            pass
    return text
