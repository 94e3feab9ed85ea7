"""Captures a submitter's directory, environment and module path, which its tasks inherit, and follows their changes."""

import os
import sys
from collections.abc import Mapping

from msgspec.structs import replace

from covey.client.python_internals import RAW_ENVIRON
from covey.executors.environment import ALL_MASKS
from covey.model.errors import InputError
from covey.model.program import PythonProgram
from covey.model.task_spec import Context, Template
from covey.system.channel import encode
from covey.system.processes import PYTHON

_KEY_BYTES = 8

# A task that submits tasks passes on neither its identity nor its place in an MPI world. These are prefixes.
_NOT_INHERITED = (
    *(b"COVEY_TASK_ID", b"COVEY_ATTEMPT", b"COVEY_NODE", b"COVEY_LEVEL", b"COVEY_SPAWNER", b"COVEY_WORKER"),
    *(b"COVEY_DIR", b"COVEY_DRIVER", b"COVEY_HOSTS", b"COVEY_TEAM", b"COVEY_COPY", b"COVEY_SPACE"),
    *(b"PMI_", b"PMIX_RANK", b"PMIX_NAMESPACE", b"PMIX_SERVER_", b"OMPI_COMM_WORLD_", b"MPI_LOCAL"),
)
_SET_FOR_EACH_TASK = frozenset({b"OMP_NUM_THREADS", *ALL_MASKS})


def take_context() -> Context:
    """Return the context of this process as it is now."""
    return make_context(working_directory(), os.environb)


def make_context(cwd: bytes, env: Mapping[bytes, bytes]) -> Context:
    """Return a context for commands. Its key is a digest, so that many submissions from one place share it."""
    from hashlib import sha256

    env = _inherited(env)
    key = sha256(encode((cwd, sorted(env.items()), PYTHON))).hexdigest()[: 2 * _KEY_BYTES]
    return Context(key, cwd, env, python=PYTHON)


def take_program_context(initializer: bytes | None, program: PythonProgram) -> Context:
    """Return the context of this Python program. No other has its key, so no other's tasks share its workers."""
    key = os.urandom(_KEY_BYTES).hex()
    return Context(key, working_directory(), _inherited(os.environb), search_path(), initializer, PYTHON, program)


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
