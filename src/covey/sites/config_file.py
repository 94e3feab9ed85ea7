"""Sites that have a name in `covey.toml`."""

import os
import re
import tomllib
from typing import Any, NamedTuple

from covey.model.errors import InputError, unknown
from covey.model.pilots import Options
from covey.sites.hosts import read_small
from covey.sites.pilot_keys import KINDS, check_options, keys_of
from covey.sites.plugins import plugin_kinds


class _Table(NamedTuple):
    path: str
    text: str
    values: dict[str, Any]


def find_site(name: str) -> tuple[str, Options]:
    """The kind and options that a name stands for. A plug-in's kind stands for itself."""
    kinds = (*KINDS, *plugin_kinds())
    if name in kinds:
        return name, {}
    sites = _read_sites()
    if name not in sites:
        raise InputError(unknown("site or kind of pilot", name, (*kinds, *sites)))
    path, text, values = sites[name]
    key = "kind"
    try:
        kind = values.get(key)
        if kind not in kinds:
            raise InputError(unknown(key, str(kind), kinds) if kind else 'say which kind it is, as in kind = "slurm"')
        if "hosts" in values and "hostfile" in values:
            raise InputError("give hosts or hostfile, not both")
        options: Options = {}
        for key, value in (values | {"site": name}).items():
            if key == "hostfile" and isinstance(value, str):
                value = os.path.join(os.path.dirname(path), os.path.expanduser(value))
            if key != "kind":
                options |= check_options(keys_of(kind), {key: value})
    except InputError as error:
        raise InputError(f"{path}:{_line_of(text, name, key)}: site {name}: {error}") from None
    return kind, options


def _read_sites() -> dict[str, _Table]:
    """The working directory's sites hide the user's of the same name."""
    config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    sites: dict[str, _Table] = {}
    for path in filter(os.path.exists, (os.path.join(config, "covey", "covey.toml"), "covey.toml")):
        text = read_small(path)
        try:
            document = tomllib.loads(text)
        except (ValueError, RecursionError) as error:
            line = re.search(r"at line (\d+)", str(error))
            raise InputError(f"{path}:{line[1] if line else len(text.splitlines())}: not TOML: {error}") from None
        tables = document.pop("sites", {})
        strays = [*document, *(n for n in tables if type(tables[n]) is not dict)] if type(tables) is dict else ["sites"]
        if strays:
            raise InputError(f'{path}:{_line_of(text, strays[0])}: expected a table [sites.NAME], got "{strays[0]}"')
        sites |= {name: _Table(path, text, values) for name, values in tables.items()}
    return sites


def _line_of(text: str, *keys: str) -> int:
    """Where the last key stands, after those before it. tomllib keeps no positions."""
    position = 0
    for key in keys:
        pattern = re.compile(rf"""(?m)^[^#\n]*?(?<![\w-]){re.escape(key)}["']?[ \t]*[]=.]""")
        if match := pattern.search(text, position):
            position = match.end()
    return text.count("\n", 0, position) + 1
