"""The policies that a user asks for, checked and pickled before anything starts."""

import os
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from msgspec.structs import replace

from covey.client.pickling import pickle_value
from covey.core.policy.routing import pulls
from covey.model.errors import InputError
from covey.model.journal_records import PolicySpec
from covey.policies import Learned
from covey.policies.names import BUILT_IN, Kind, is_default, resolve
from covey.store.run_directory import RunConfig, RunDir
from covey.system.processes import PYTHON

LEVELS = 4


def resolve_levels(kind: Kind, given: object) -> list[Any]:
    """One policy, or one for each level from the root down. None at all stands for the default."""
    levels = list(given) if isinstance(given, list | tuple) else [given]
    if len(levels) > LEVELS:
        raise InputError(f"{kind}: a tree has at most {LEVELS} levels, and got {len(levels)} policies")
    with _importing_from_here():
        policies = [resolve(kind, each) for each in levels]
    return [] if all(map(is_default, policies)) else policies


def find_history(orders: list[Any]) -> str:
    """The directory of the earlier run that these orders learn from, if any."""
    if named := next((order.history for order in orders if order.history), None):
        try:
            return RunDir.find(named).path
        except InputError as error:
            raise InputError(f"order: history: {error}") from None
    if any(isinstance(order, Learned) for order in orders):
        try:
            return RunDir.find(None).path
        except InputError:  # This is the first run.
            pass
    return ""


def with_policies(setup: RunConfig, routing: object, order: object) -> RunConfig:
    return replace(setup, routing=_choose("routing", routing), order=_choose("order", order))


def _choose(kind: Kind, given: object) -> PolicySpec | None:
    if given is None or isinstance(given, PolicySpec):
        return given
    if not (policies := resolve_levels(kind, given)):
        return None
    with _importing_from_here():
        try:
            pickle.loads(code := pickle_value(policies))
        except Exception as error:
            raise InputError(f"{kind}: a policy is sent to other processes, and cannot be pickled: {error}") from error
        path = tuple(os.fsencode(os.path.abspath(entry)) for entry in sys.path)
    levels = given if isinstance(given, list | tuple) else [given]
    names = [each if isinstance(each, str) else getattr(each, "__name__", type(each).__name__) for each in levels]
    choice = PolicySpec(" / ".join(names), code)
    if not all(isinstance(each, str) and each in BUILT_IN[kind] for each in levels):
        choice = replace(choice, path=path, python=PYTHON)
    if kind == "order":
        return replace(choice, history=os.fsencode(find_history(policies)))
    return replace(choice, pulls=pulls(policies))


@contextmanager
def _importing_from_here() -> Iterator[None]:
    sys.path.append(here := os.getcwd())
    try:
        yield
    finally:
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index(here)]
