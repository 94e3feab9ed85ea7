"""Finds the Python that some software brings, and lends it covey, but nothing else of the submitter's."""

import json
import os
import re
from contextlib import suppress
from importlib.util import find_spec

from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from covey.data.own_modules import is_library_folder
from covey.executors.software import containers
from covey.executors.software.tools import Tools, Unprepared
from covey.system.processes import PYTHON

LIBRARIES = {
    "cloudpickle": ("cloudpickle", "3.0"),
    "msgspec": ("msgspec", "0.21"),
    "pyzmq": ("zmq", "26"),
    "tblib": ("tblib", "3.2.2"),
    "xxhash": ("xxhash", "3.0"),
}
"""The libraries that a worker may load, each with its module and the oldest version that will do."""

# This prints the interpreter's path, and then "folder" if its other programs lie beside it.
_LOCATE = b"""\
if [ -d "$1" ]; then python=$1/bin/python; else python=$1; fi
python=$(command -v -- "$python")
[ -x "$python" ] || { echo "there is no such interpreter or environment" >&2; exit 127; }
printf '%s\\n' "$python"; if [ -d "$1" ] || [ -f "${python%/*}/../pyvenv.cfg" ]; then echo folder; fi"""

# Any Python must be able to run this, even one that is far too old.
_DESCRIBE = b"""\
import json, sys
found = {"": "%d.%d" % sys.version_info[:2]}
for name in sys.argv[1:]:
    try:
        import importlib.metadata
        found[name] = importlib.metadata.version(name)
    except ImportError:
        pass
print("\\n" + json.dumps(found))"""
_TRY_COMPILED = b"import sys; sys.path.insert(0, sys.argv[1]); import msgspec, xxhash"


def hide_submitters_packages(tools: Tools) -> None:
    """Change the variables by which another Python would find the submitter's packages. What `setup` has set stays."""
    software, submitters = tools.request.step.software, tools.request.env
    hidden = [each for each in submitters.get(b"PYTHONPATH", b"").split(b":") if is_library_folder(each)]
    if hidden:
        kept = [each for each in tools.env.get(b"PYTHONPATH", b"").split(b":") if each not in hidden]
        tools.change({b"PYTHONPATH": b":".join(kept) or None})
    for name in (b"PYTHONHOME", b"VIRTUAL_ENV"):
        if name in submitters and tools.env.get(name) == submitters[name]:
            tools.change({name: None})
    if software.conda or software.container:
        tools.change({b"PYTHONNOUSERSITE": b"1"})


def put_on_path(tools: Tools, python: bytes) -> None:
    """Make this the `python` that commands find, and the one that functions will run in."""
    prepared = tools.prepared
    is_path = b"/" in python or os.path.isdir(tools.path_of(python))
    wanted = tools.path_of(python) if is_path else python
    argv = [*containers.enter(prepared), b"/bin/sh", b"-c", _LOCATE, b"sh", wanted]
    interpreter, *has_folder = tools.run(f"python={os.fsdecode(python)}", argv).splitlines()
    folder = os.path.dirname(interpreter)
    if not has_folder:  # It may lie in /usr/bin, beside other Pythons and much else.
        folder = _folder_of_links(tools, "bin", {b"python": interpreter, b"python3": interpreter})
    elif os.path.exists(os.path.join(folder, b"../pyvenv.cfg")):
        tools.change({b"VIRTUAL_ENV": os.path.dirname(folder)})
    if prepared.runtime:
        tools.change({containers.variable_inside(prepared, b"PREPEND_PATH"): folder})
    else:
        tools.change({b"PATH": b":".join(filter(None, [folder, tools.env.get(b"PATH")]))})
    tools.prepared = replace(tools.prepared, python=interpreter)


def prepare_for_functions(tools: Tools) -> None:
    """Check that the software's Python, if it has one, can run functions, and lend it what it lacks for that."""
    python = _interpreter(tools)
    if not python:
        return
    if not tools.request.step.software.has_own_python:
        hide_submitters_packages(tools)
    name = os.fsdecode(python) + (" in its container" if tools.prepared.runtime else "")
    argv = [*containers.enter(tools.prepared), python, b"-E", b"-c", _DESCRIBE, *map(str.encode, LIBRARIES)]
    versions = json.loads(tools.run(f"a function needs Python {PYTHON}, and cannot run {name}", argv).splitlines()[-1])
    if versions[""] != PYTHON:
        raise Unprepared(f"the function is for Python {PYTHON}, and {name} is Python {versions['']}")

    lacking = [module for each, (module, least) in LIBRARIES.items() if _older(versions.get(each, "0"), least)]
    packages = {module.encode(): _folder_of(module) for module in ("covey", *lacking)}
    lent = _folder_of_links(tools, "site-packages", packages)
    prepared = replace(tools.prepared, python=python, lent_packages=lent)
    if prepared.runtime:
        prepared = containers.with_mounts(prepared, [*packages.values(), *_shared_libraries(packages.get(b"zmq"))])
    what = f"{name} cannot load covey's libraries; install msgspec, pyzmq and xxhash for it"
    tools.run(what, [*containers.enter(prepared), python, b"-P", b"-c", _TRY_COMPILED, lent])
    tools.prepared = prepared


def _interpreter(tools: Tools) -> bytes:
    """Return the Python for functions, or nothing for the node's own. `setup` may have activated an environment."""
    if tools.prepared.python or tools.prepared.runtime:
        return tools.prepared.python or b"python3"
    if tools.request.step.software.conda:
        return os.path.join(tools.env[b"CONDA_PREFIX"], b"bin/python")
    changes = dict(tools.prepared.changes)
    prefixes = filter(None, map(changes.get, (b"VIRTUAL_ENV", b"CONDA_PREFIX")))
    return next(filter(os.path.exists, (os.path.join(prefix, b"bin/python") for prefix in prefixes)), b"")


def _older(version: str, other: str) -> bool:
    return list(map(int, re.findall(r"\d+", version))) < list(map(int, other.split(".")))


def _folder_of(package: str) -> bytes:
    spec = find_spec(package)
    assert spec and spec.origin
    return os.fsencode(os.path.realpath(os.path.dirname(spec.origin)))


def _shared_libraries(zmq: bytes | None) -> list[bytes]:
    """Return where pyzmq may find libzmq: beside itself if pip has installed it, and in its prefix if conda has."""
    if not zmq:
        return []
    prefix = os.path.normpath(os.path.join(zmq, b"../../../.."))
    return [prefix + b"/lib" if os.path.isdir(prefix + b"/conda-meta") else os.path.dirname(zmq) + b"/pyzmq.libs"]


def _folder_of_links(tools: Tools, name: str, links: dict[bytes, bytes]) -> bytes:
    """Return a folder in the run directory that has only these symbolic links."""
    digest = xxh3_64_hexdigest(repr(links).encode())
    folder = os.path.join(tools.request.node.dir, f"software/{digest}/{name}".encode())
    os.makedirs(folder, exist_ok=True)
    for link, target in links.items():
        with suppress(FileExistsError):
            os.symlink(target, os.path.join(folder, link))
    return folder
