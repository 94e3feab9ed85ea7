"""Makes pipes and files in memory that another process on this host opens by their paths."""

import os
from contextlib import suppress

from covey.system import scratch


class SharedDescriptors:
    """Gives each descriptor a path under /proc, which needs no clearing up, or else a name in a folder.

    It takes `names` for a process in a container: from another user namespace, /proc leads to no descriptor.
    """

    def __init__(self, names: bool) -> None:
        self._paths: dict[int, str] | None = {} if names else None

    def pipe(self) -> tuple[int, int]:
        if self._paths is None:
            return os.pipe()
        path = self._new_path()
        os.mkfifo(path, 0o600)
        ends = os.open(path, os.O_RDONLY | os.O_NONBLOCK), os.open(path, os.O_WRONLY)
        self._paths |= dict.fromkeys(ends, path)
        return ends

    def memory(self, size: int) -> int:
        """Return a new file in memory. Its room is taken now, so no write to it can fail."""
        if self._paths is None:
            return scratch.open_unnamed_file(size)
        path = self._new_path()
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        self._paths[fd] = path
        os.posix_fallocate(fd, 0, size)
        return fd

    def path_of(self, fd: int) -> str:
        return f"/proc/{os.getpid()}/fd/{fd}" if self._paths is None else self._paths[fd]

    def remove_names(self) -> None:
        if self._paths:
            for path in set(self._paths.values()):
                with suppress(FileNotFoundError):
                    os.unlink(path)
            with suppress(OSError):  # Others may have names there still.
                os.rmdir(scratch.pipe_folder())

    def _new_path(self) -> str:
        os.makedirs(scratch.pipe_folder(), 0o700, exist_ok=True)
        return os.path.join(scratch.pipe_folder(), os.urandom(8).hex())
