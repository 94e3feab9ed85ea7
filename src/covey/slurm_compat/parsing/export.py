"""Applies the value of `--export`, which says what a job or a step inherits of its submitter's environment."""

import re
from collections.abc import Mapping

_LOGIN_VARIABLES = ("HOME", "USER", "LOGNAME", "SHELL", "PATH", "LANG")
_ALWAYS_EXPORTED = ("SLURM_", "COVEY_")


def exported_environment(export: str, env: Mapping[str, str], login_env: Mapping[str, str]) -> dict[str, str]:
    """Return what `export` lets through of `env`, with the variables that it sets.

    Unless all of `env` passes, Slurm starts from the environment of a login shell. `login_env` takes its place.
    """
    items = _split(export)
    exported: dict[str, str] = {}
    if not items or any(item.upper() == "ALL" for item in items):
        exported.update(env)
    else:
        if export.upper() != "NIL":
            exported |= {name: login_env[name] for name in _LOGIN_VARIABLES if name in login_env}
        exported |= {name: value for name, value in env.items() if name.startswith(_ALWAYS_EXPORTED) or name in items}
    for item in items:
        name, equals, value = item.partition("=")
        if name and equals:
            exported[name] = value
    return exported


def _split(export: str) -> list[str]:
    """Split at the commas that are outside quotes, and remove the quotes."""
    items = re.findall(r"""(?:"[^"]*"|'[^']*'|[^,])+""", export)
    return [re.sub(r"""(["'])(.*?)\1""", r"\2", item) for item in items]
