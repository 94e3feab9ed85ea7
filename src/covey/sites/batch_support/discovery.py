"""Finds batch systems: the modules in batch_systems/, and the plug-ins in the entry point group `covey.sites`.

Every run imports this, so it loads a system only when one is asked for. Looking for plug-ins is slow too, since it
takes `importlib.metadata`.
"""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from covey.model.errors import InputError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

    from covey.sites.batch_support.protocol import BatchSystem

_FOLDER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "batch_systems")
_FIRST_KINDS = ("local", "pbs", "slurm", "ssh")  # No plug-in could ever take these names.


@cache
def built_in_kinds() -> tuple[str, ...]:
    names = {name.removesuffix(".py") for name in os.listdir(_FOLDER)}
    return tuple(sorted(name for name in names if name.isidentifier() and not name.startswith("_")))


def all_kinds() -> tuple[str, ...]:
    return (*built_in_kinds(), *_entry_points())


@cache
def system_of(kind: str) -> "BatchSystem":
    """Return the batch system of this kind. One that is built in comes before a plug-in."""
    if kind not in built_in_kinds():
        return _load_plugin(kind)
    system: BatchSystem = import_module(f"covey.sites.batch_systems.{kind}").SYSTEM(kind)
    return system


def system_for_pilots(kind: str) -> "BatchSystem":
    """Return the system that submits pilots of this kind. A plug-in keeps a name that covey has built in since."""
    if kind in _FIRST_KINDS or kind not in _entry_points():
        return system_of(kind)
    return _load_plugin(kind)


def built_in_systems() -> "list[BatchSystem]":
    return [system_of(kind) for kind in built_in_kinds()]


def systems_in(env: Mapping[str, str]) -> "list[BatchSystem]":
    """Return the systems that this environment may come from, by precedence. On a plain machine there are none."""
    built_in = [system_of(kind) for kind in _named_in(env, built_in_kinds())]
    return sorted([*built_in, *plugins_in(env)], key=lambda system: -system.precedence)


def plugins_in(env: Mapping[str, str]) -> "list[BatchSystem]":
    """Return the plug-ins that this environment may come from.

    They are looked for only if some variable looks like a job's id, and is not that of a built-in system.
    """
    job_ids = [name for name in env if name.endswith(("JOB_ID", "JOBID"))]
    if all(_named_in([name], built_in_kinds()) for name in job_ids):
        return []
    plugins = []
    for kind in _named_in(env, _entry_points()):
        with suppress(InputError):  # A broken plug-in must not stop a run that has not asked for it.
            plugins.append(system_of(kind))
    return plugins


def _named_in(variables: Iterable[str], kinds: Iterable[str]) -> list[str]:
    """Return those kinds that are the first word of some variable's name."""
    first_words = {name.lstrip("_").partition("_")[0] for name in variables}
    return [kind for kind in kinds if kind.upper() in first_words]


@cache
def _entry_points() -> "dict[str, EntryPoint]":
    from importlib.metadata import entry_points

    return {point.name: point for point in entry_points(group="covey.sites")}


@cache
def _load_plugin(kind: str) -> "BatchSystem":
    """Load a plug-in, which is either written as a built-in system is, or has the functions that the manual lists."""
    from covey.sites.batch_support.plugin_adapter import PluginAdapter
    from covey.sites.batch_support.protocol import BatchSystem

    try:
        module = _entry_points()[kind].load()
        declared = getattr(module, "SYSTEM", None)
        if isinstance(declared, type) and issubclass(declared, BatchSystem):
            return declared(kind)
        return PluginAdapter(kind, module)
    except Exception as error:
        raise InputError(f"the plug-in for {kind} cannot be loaded: {error!r}") from error
