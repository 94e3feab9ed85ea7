"""On a node that runs from a copy of the driver's environment, turns paths into that environment into the copy's."""

import json
import os
import sys
from collections.abc import Mapping
from functools import cache, lru_cache

from msgspec.structs import replace

from covey.model.task_spec import Context
from covey.system.launch_spec import LaunchSpec
from covey.system.processes import SHIPPED_TO

_COPY = os.fsencode(SHIPPED_TO)
_contexts: dict[tuple[str, bytes], Context] = {}


@cache
def _whole_folders() -> tuple[bytes, ...]:
    with open(f"{SHIPPED_TO}/covey-manifest.json") as file:
        return tuple(os.fsencode(f"{folder}/") for folder in json.load(file)["folders"])


@lru_cache(maxsize=1024)
def _in_copy(path: bytes) -> bytes:
    is_packed = (path + b"/").startswith(_whole_folders()) and os.path.exists(_COPY + path)
    return _COPY + path if is_packed else path


def shipped_variables(env: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    """Return variables, such as PATH and VIRTUAL_ENV, with the copy in place of the environment."""
    return {name: b":".join(map(_in_copy, value.split(b":"))) for name, value in env.items()}


def shipped_context(context: Context) -> Context:
    """Return a submitter's context for this node. Its module path also finds the copies of editable installs."""
    key = context.key, context.cwd
    if key not in _contexts:
        # The first folder is the script's, whose modules are the user's own even if it is an editable install's too.
        path = (*map(_in_copy, context.path[:1]), *map(_module_folder, context.path[1:]))
        _contexts[key] = replace(context, env=shipped_variables(context.env), path=path)
    return _contexts[key]


def _module_folder(folder: bytes) -> bytes:
    return _COPY + folder if os.fsdecode(_COPY + folder) in sys.path else _in_copy(folder)


def with_shipped_program(spec: LaunchSpec) -> LaunchSpec:
    """Wrap a command that names one of the environment's programs by its path, as `sys.executable` does."""
    return spec.replace(argv=[*map(_in_copy, spec.argv[:1]), *spec.argv[1:]])
