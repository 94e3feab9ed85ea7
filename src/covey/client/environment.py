"""Captures a submitter's directory, environment and module path, which its tasks inherit, and follows their changes."""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from types import ModuleType

from msgspec.structs import replace

from covey.client.python_internals import RAW_ENVIRON
from covey.data.own_modules import is_own_path
from covey.executors.environment import ALL_MASKS
from covey.model.errors import InputError
from covey.model.task_spec import Context, Template
from covey.system.channel import encode
from covey.system.processes import PYTHON

_COVEY_PACKAGE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_KEY_DIGITS = 16

# A task that submits tasks passes on neither its identity nor its place in an MPI world. These are prefixes.
_NOT_INHERITED = (
    *(b"COVEY_TASK_ID", b"COVEY_ATTEMPT", b"COVEY_NODE", b"COVEY_LEVEL", b"COVEY_SPAWNER", b"COVEY_WORKER"),
    *(b"COVEY_DIR", b"COVEY_HOSTS", b"COVEY_TEAM", b"COVEY_COPY", b"COVEY_SPACE"),
    *(b"PMI_", b"PMIX_RANK", b"PMIX_NAMESPACE", b"PMIX_SERVER_", b"OMPI_COMM_WORLD_", b"MPI_LOCAL"),
)
_SET_FOR_EACH_TASK = frozenset({b"OMP_NUM_THREADS", *ALL_MASKS})


def take_context(path: tuple[bytes, ...] = (), initializer: bytes | None = None, version: object = None) -> Context:
    """Return the context of this process as it is now."""
    return make_context(working_directory(), os.environb, path, initializer, version)


def make_context(
    cwd: bytes,
    env: Mapping[bytes, bytes],
    path: tuple[bytes, ...] = (),
    initializer: bytes | None = None,
    version: object = None,
) -> Context:
    """Return a context whose key is a digest of all this. Contexts of different `version`s thus share no workers."""
    env = _inherited(env)
    key = sha256(encode((cwd, sorted(env.items()), path, initializer, PYTHON, version))).hexdigest()[:_KEY_DIGITS]
    return Context(key, cwd, env, path, initializer, PYTHON)


class EnvironmentTracker:
    """Follows how a Python program's directory and environment have changed since its first task.

    Changes travel with each task. A new context would do as well, but would need new workers.
    """

    def __init__(self, base: Template, path: tuple[bytes, ...]) -> None:
        self.path = path  # The module path that the context has.
        self._base = self._template = base
        self._first_cwd = self._last_cwd = working_directory()
        self._first_env = _inherited(os.environb)
        self._last_raw_env = RAW_ENVIRON.copy()

    def refresh(self) -> Template:
        """Return the base template with the changes so far. It is the same object for as long as nothing changes."""
        cwd = working_directory()
        if cwd != self._last_cwd or self._last_raw_env != RAW_ENVIRON:
            self._last_cwd = cwd
            self._last_raw_env = RAW_ENVIRON.copy()
            env = tuple((dict(self._base.env) | self._changed_variables()).items())
            self._template = replace(self._base, env=env, cwd=self._base.cwd if cwd == self._first_cwd else cwd)
        return self._template

    def _changed_variables(self) -> dict[bytes, bytes | None]:
        env = _inherited(os.environb)
        names = sorted((env.keys() | self._first_env.keys()) - _SET_FOR_EACH_TASK)
        return {name: env.get(name) for name in names if env.get(name) != self._first_env.get(name)}


def code_version() -> list[tuple[bytes, int, int]]:
    """Return the path, time and size of each of the user's own modules that is loaded.

    That changes when one is edited, of which a warm worker would still have the old text.
    """
    stamps = []
    for name, module in sys.modules.copy().items():
        if name == "__main__" or not issubclass(type(module), ModuleType):  # The main module travels by value.
            continue
        file = object.__getattribute__(module, "__dict__").get("__file__")  # `getattr` would load a lazy module.
        if isinstance(file, str) and not file.startswith(_COVEY_PACKAGE) and is_own_path(file):
            with suppress(OSError):
                status = os.stat(file)
                stamps.append((os.fsencode(file), status.st_mtime_ns, status.st_size))
    return sorted(stamps)


def search_path() -> tuple[bytes, ...]:
    """Return `sys.path`, with every entry absolute."""
    return tuple(os.fsencode(os.path.abspath(entry)) for entry in sys.path if isinstance(entry, str))


def working_directory() -> bytes:
    try:
        return os.getcwdb()
    except FileNotFoundError:
        raise InputError("the working directory has been removed; change to one that exists") from None


def nesting_level() -> int:
    """Return the level of the tasks that this process submits: 0, or one more than its own if it is a task."""
    level = os.environ.get("COVEY_LEVEL", "")
    return int(level) + 1 if level.isdecimal() else 0


def _inherited(env: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    return {name: value for name, value in env.items() if not name.startswith(_NOT_INHERITED)}
