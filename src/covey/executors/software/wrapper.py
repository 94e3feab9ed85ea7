"""The wrapper that starts a program in its task's container, and with the limits and umask that `setup` has left.

The software's variables are in the launch spec already; see `task_environment`.
"""

import errno
import os
import resource

from covey.core.events import PreparedSoftware
from covey.executors.software import containers
from covey.system.launch_spec import LaunchSpec, find_program
from covey.system.limits import limit_flags
from covey.system.processes import own_umask

_SPAWNER_NEEDS = (resource.RLIMIT_AS, resource.RLIMIT_CPU, resource.RLIMIT_DATA)
_SPAWNER_FILES = 1024


class SoftwareWrapper:
    """Adds only what a child of this process would lack, unless the program `is_rank`, and may start anywhere."""

    def __init__(self, prepared: PreparedSoftware, is_command: bool, is_rank: bool = False) -> None:
        self.prepared = prepared
        self._is_command = is_command
        self._prefix: list[bytes] = []
        if prepared.umask is not None and (is_rank or prepared.umask != own_umask()):
            self._prefix += [*containers.QUIET_BASH, b'umask %o; exec "$@"' % prepared.umask, b"covey"]
        if limits := [each for each in prepared.limits if is_rank or each[1:] != resource.getrlimit(each[0])]:
            self._prefix += [b"prlimit", *map(str.encode, limit_flags(limits)), b"--"]

    @property
    def is_needed(self) -> bool:
        return bool(self._prefix or self.prepared.runtime)

    def __call__(self, spec: LaunchSpec) -> LaunchSpec:
        prepared = self.prepared
        if prepared.runtime:
            own = [name for name in prepared.own_variables if name in spec.env]
            env = spec.env | {containers.variable_inside(prepared, name): spec.env[name] for name in own}
            _require_utf8([*spec.argv, *(spec.env[name] for name in own)], prepared.runtime[0])
            directory = [b"--pwd", os.getcwdb()] if self._is_command else []
            spec = spec.replace(argv=[*containers.enter(prepared, *directory), *spec.argv], env=env)
        if not self._prefix:
            return spec
        find_program(spec)  # If it is missing, this says so as for any other command.
        return spec.replace(argv=[*self._prefix, *spec.argv])


def _require_utf8(texts: list[bytes], runtime: bytes) -> None:
    for text in texts:
        if text.decode(errors="replace").encode() != text:
            raise OSError(errno.EILSEQ, f"it would alter {text[:80]!r}, which is not UTF-8", runtime)


def adopt_limits(prepared: PreparedSoftware) -> None:
    """Give this spawner the umask and those limits that cannot harm it, which spares each command a wrapper."""
    if prepared.umask is not None:
        os.umask(prepared.umask)
    for number, soft, hard in prepared.limits:
        is_too_few_files = number == resource.RLIMIT_NOFILE and soft < _SPAWNER_FILES
        if soft == resource.RLIM_INFINITY or not (number in _SPAWNER_NEEDS or is_too_few_files):
            resource.setrlimit(number, (soft, hard))
