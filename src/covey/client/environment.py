"""Where a submitter stands: its directory, its environment, and how many tasks deep it is."""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from types import ModuleType

from msgspec.structs import replace

from covey.executors.environment import ALL_MASKS
from covey.model.errors import InputError
from covey.model.task_spec import Context, Template
from covey.system.channel import encode
from covey.system.processes import PYTHON

# The dictionary behind os.environ, which is compared in a fiftieth of the time that the mapping takes.
_ENVIRON: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
# A task that submits tasks passes on neither its identity nor its place in an MPI world.
_OF_ONE_TASK = (
    *(
        b"COVEY_" + name
        for name in (
            b"TASK_ID",
            b"ATTEMPT",
            b"NODE",
            b"LEVEL",
            b"SPAWNER",
            b"WORKER",
            b"DIR",
            b"HOSTS",
            b"TEAM",
            b"COPY",
            b"SPACE",
        )
    ),
    *(b"PMI_", b"PMIX_RANK", b"PMIX_NAMESPACE", b"PMIX_SERVER_", b"OMPI_COMM_WORLD_", b"MPI_LOCAL"),
)


def take_context(path: tuple[bytes, ...] = (), initializer: bytes | None = None, edition: object = None) -> Context:
    return make_context(working_directory(), os.environb, path, initializer, edition)


def make_context(
    cwd: bytes,
    env: Mapping[bytes, bytes],
    path: tuple[bytes, ...] = (),
    initializer: bytes | None = None,
    edition: object = None,
) -> Context:
    """Contexts of different editions share no workers."""
    env = environment(env)
    key = sha256(encode((cwd, sorted(env.items()), path, initializer, PYTHON, edition))).hexdigest()[:16]
    return Context(key, cwd, env, path, initializer, PYTHON)


class EnvironmentTracker:
    """How a Python program's directory and environment have changed since its first task.

    Changes travel with each task. A new context would do as well, but would need new workers.
    """

    def __init__(self, base: Template, path: tuple[bytes, ...]) -> None:
        self.path = path
        self.template = self._base = base
        self._start = self._cwd = working_directory()
        self._env = environment()
        self._raw = _ENVIRON.copy()

    def refresh(self) -> Template:
        """The same object for as long as nothing changes."""
        if (cwd := working_directory()) != self._cwd or self._raw != _ENVIRON:
            self._cwd, self._raw = cwd, _ENVIRON.copy()
            env = environment()
            names = sorted((env.keys() | self._env.keys()) - {b"OMP_NUM_THREADS", *ALL_MASKS})
            changes = {name: env.get(name) for name in names if env.get(name) != self._env.get(name)}
            own = tuple((dict(self._base.env) | changes).items())
            self.template = replace(self._base, env=own, cwd=self._base.cwd if cwd == self._start else cwd)
        return self.template


def code_edition() -> list[tuple[bytes, int, int]]:
    """Changes when one of the user's own modules is edited, of which a warm worker would still have the old text."""
    installed = tuple(os.path.join(each, "") for each in (sys.prefix, sys.base_prefix, _PACKAGE))
    stamps = []
    for name, module in sys.modules.copy().items():
        # `getattr` would load a lazy module. The main module's functions travel by value.
        file = issubclass(type(module), ModuleType) and object.__getattribute__(module, "__dict__").get("__file__")
        if isinstance(file, str) and name != "__main__" and not file.startswith(installed) and "-packages/" not in file:
            with suppress(OSError):
                status = os.stat(file)
                stamps.append((os.fsencode(file), status.st_mtime_ns, status.st_size))
    return sorted(stamps)


def search_path() -> tuple[bytes, ...]:
    return tuple(os.fsencode(os.path.abspath(entry)) for entry in sys.path if isinstance(entry, str))


def working_directory() -> bytes:
    try:
        return os.getcwdb()
    except FileNotFoundError:
        raise InputError("the working directory has been removed; change to one that exists") from None


def environment(env: Mapping[bytes, bytes] = os.environb) -> dict[bytes, bytes]:
    return {name: value for name, value in env.items() if not name.startswith(_OF_ONE_TASK)}


def nesting_level() -> int:
    """That of the tasks which a command submits."""
    level = os.environ.get("COVEY_LEVEL", "")
    return int(level) + 1 if level.isdecimal() else 0
