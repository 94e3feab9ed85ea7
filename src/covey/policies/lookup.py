"""This module turns what a user gives as a policy (a name, a class, an object or a function) into a policy object."""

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

_SWITCHES: dict[Kind, dict[str, dict[str, bool]]] = {
    "routing": {"push": {"push": True}, "pull": {"push": False}},
    "order": {"backfill": {"backfill": True}, "strict": {"backfill": False}},
}
"""These options take no value. Each is listed with the attribute that it sets."""

_BASE_CLASS: dict[Kind, type] = {"routing": Routing, "order": Order}

_MAIN_METHOD: dict[Kind, str] = {"routing": "route", "order": "priority"}
"""A plain function that is given as a policy becomes this method."""


def resolve(kind: Kind, given: object) -> Any:
    """Return the `Routing` or the `Order` that a user means, or raise InputError.

    A string has the form `NAME[,OPTION...]`. The name is built in, or that of an entry point, or `module:name`.
    """
    if not isinstance(given, str):
        return _make_policy(kind, given, {})
    name, *options = (part.strip() for part in given.split(","))
    attributes, arguments = _parse_options(kind, given, options)
    found = _run_user_code(kind, name, lambda: _find(kind, name))
    if found is Static:  # Its options are the tags with their shares.
        arguments = {"shares": arguments}
    policy = copy(_make_policy(kind, found, arguments))  # The options must not change an object of the user's.
    vars(policy).update(attributes)
    return policy


def is_default(policy: Routing | Order) -> bool:
    """Return whether a policy does just what the scheduler does when it is given none."""
    if isinstance(policy, Routing):
        return type(policy) is Adaptive and policy.push is None and vars(policy).keys() <= {"push"}
    return type(policy) is Fifo and policy.backfill and vars(policy).keys() <= {"backfill"}


def _parse_options(kind: Kind, given: str, options: list[str]) -> tuple[dict[str, object], dict[str, object]]:
    """Return the attributes that the options set on any policy, and the arguments that they pass to its class."""
    attributes: dict[str, object] = {}
    arguments: dict[str, object] = {}
    for option in options:
        key, equals, value = option.partition("=")
        if equals and kind == "order" and key == "history":
            attributes[key] = value
        elif equals:
            arguments[key] = _number_or_text(value)
        elif key in _SWITCHES[kind]:
            attributes.update(_SWITCHES[kind][key])
        else:
            raise InputError(f'{kind} "{given}": {unknown("option", key, _SWITCHES[kind])}')
    return attributes, arguments


def _number_or_text(text: str) -> object:
    for number_type in int, float:
        try:
            return number_type(text)
        except ValueError:
            pass
    return text


def _find(kind: Kind, name: str) -> object:
    """Return the class, the object or the function that has this name."""
    if built_in := BUILT_IN[kind].get(name.lower().replace("_", "-")):
        return built_in
    if ":" in name:
        return _find_in_module(kind, name)
    return _find_entry_point(kind, name)


def _find_entry_point(kind: Kind, name: str) -> object:
    from importlib.metadata import entry_points

    installed = entry_points(group=f"covey.{kind}")
    if name not in installed.names:
        raise InputError(unknown(kind, name, [*BUILT_IN[kind], *sorted(installed.names)]))
    return installed[name].load()


def _find_in_module(kind: Kind, name: str) -> object:
    module_name, _, attribute = name.partition(":")
    try:
        module = import_module(module_name.removesuffix(".py"))
    except ModuleNotFoundError as error:
        if not module_name.startswith(error.name or ""):
            raise  # The module exists, but one that it imports does not.
        raise InputError(f'{kind} "{name}": no module "{module_name}" is in this directory or installed') from None
    if not hasattr(module, attribute):
        public_names = [each for each in vars(module) if not each.startswith("_")]
        raise InputError(f'{kind} "{name}": {unknown("name", attribute, public_names)}')
    return getattr(module, attribute)


def _make_policy(kind: Kind, given: object, arguments: dict[str, Any]) -> Any:
    """Return an instance of a policy class, or a policy object as it is, or a policy that calls a function."""
    base = _BASE_CLASS[kind]
    if isinstance(given, type) and issubclass(given, base):
        return _run_user_code(kind, given.__name__, lambda: given(**arguments))
    if arguments:
        raise InputError(f"{kind}: only a class takes options such as {next(iter(arguments))}=, and got {given!r}")
    if isinstance(given, base):
        return given
    is_function = callable(given) and not isinstance(given, type | Routing | Order)
    if not is_function:
        raise InputError(f"{kind}: expected a covey.policies.{base.__name__}, a function or a name; got {given!r}")
    policy = base()
    setattr(policy, _MAIN_METHOD[kind], given)
    return policy


def _run_user_code(kind: Kind, name: str, call: Callable[[], object]) -> object:
    """Return what `call` returns, and turn whatever it raises into an InputError.

    The error names the user's line, since a traceback would mostly show the import system.
    """
    try:
        return call()
    except InputError:
        raise
    except Exception as error:
        from traceback import extract_tb

        frame = extract_tb(error.__traceback__)[-1]
        is_users_file = frame.filename != __file__ and not frame.filename.startswith("<")
        place = f"{frame.filename}:{frame.lineno}: " if is_users_file else ""
        raise InputError(f'{kind} "{name}": {place}{type(error).__name__}: {error}') from error
