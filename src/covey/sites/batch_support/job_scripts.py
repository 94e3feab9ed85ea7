"""Writes the shell text that a pilot's job runs: the user's set-up lines, and then covey's own command."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from shlex import join, quote

from covey.model.pilots import Options
from covey.sites.variable_names import LOGIN_PATH, PILOT_ENDS
from covey.system.processes import own_umask

DEFINE_MODULE = (
    'type module >/dev/null 2>&1 || module() { unset -f module; local file; for file in "${MODULESHOME-}/init/bash" '
    '/etc/profile.d/*{modules,lmod}.sh; do if [ -r "$file" ]; then . "$file"; break; fi; done; module "$@"; }'
)
"""This line for bash makes `module` work in a shell that has not inherited it, from Environment Modules or Lmod."""

# Bash keeps these for itself, or they describe a host.
_NOT_CARRIED = r"BASH\w*|SHELLOPTS|E?UID|PPID|_|(OLD)?PWD|SHLVL|HOST(NAME)?|TMP(DIR)?|ENVIRONMENT|\w+_VISIBLE_DEVICES"


def job_script(options: Options, argv: Sequence[str], log: str, login: bool, env: Mapping[str, str] = {}) -> str:
    """Return a whole bash script, which appends its output to `log` and works in the present directory.

    It first sets the variables in `env`, for a batch system that cannot be trusted to carry them.
    """
    opening = ["#!/bin/bash", f"exec >>{quote(log)} 2>&1", f"cd {quote(os.getcwd())} || exit"]
    for name, value in env.items():
        if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) and not re.fullmatch(_NOT_CARRIED, name):
            opening.append(f"export {name}={quote(value)}")
    return "\n".join([*opening, *script_lines(options, argv, login), ""])


def script_lines(options: Options, argv: Sequence[str], login: bool) -> list[str]:
    """Return the shell lines that run the pilot's set-up lines and then become `argv`, with `python` as its program.

    `login` tells that a login shell has made the environment anew, so that it is not simply the submitter's.
    """
    lines = [f"umask {own_umask():03o}"]  # PBS, for one, has its own.
    if login or "via" in options:
        lines.append(f'export {LOGIN_PATH}="$PATH"')
    if "walltime" in options:
        lines.append(f"export {PILOT_ENDS}=$(($(date +%s) + {math.ceil(options['walltime'])}))")
    if options.get("setup"):
        lines.append(DEFINE_MODULE)
    lines += map(_checked_setup_line, options.get("setup", ()))
    python = options.get("python") or argv[0]
    return [*lines, f"exec {_quote_path(python)} {join(argv[1:])}"]


def _checked_setup_line(line: str) -> str:
    """Wrap a set-up line so that the job says which one has failed, and ends with its status."""
    message = quote(f"covey: this set-up line failed: {line}")
    return f'eval {quote(line)} </dev/null || {{ set -- $?; printf "%s\\n" {message} >&2; exit "$1"; }}'


def _quote_path(path: str) -> str:
    """Quote a path, but leave a leading `~/` for the node's shell to expand."""
    if path.startswith("~/"):
        return f"~/{quote(path.removeprefix('~/'))}"
    return quote(path)
