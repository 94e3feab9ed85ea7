"""Chooses free TCP ports for the programs that tasks start, and looks at who is connected to one."""

import errno
import os
import socket

# The kernel hands out ports from 32768 up by itself, so one of those could be taken before the program binds it.
_PORTS = range(20_000, 32_768)
_ESTABLISHED = "01"


class ReservedPort:
    """A port that is free now, and that no other task on this host is given until `release` or this process's end."""

    def __init__(self) -> None:
        start = int.from_bytes(os.urandom(4))
        for step in range(len(_PORTS)):
            self.number = _PORTS[(start + step) % len(_PORTS)]
            self._claim = socket.socket(socket.AF_UNIX)
            try:
                self._claim.bind(f"\0covey-port-{self.number}")  # Only one socket can have this name.
                with socket.socket() as trial:
                    trial.bind(("", self.number))
            except OSError:
                self._claim.close()
            else:
                return
        raise OSError(errno.EADDRINUSE, f"no port from {_PORTS[0]} to {_PORTS[-1]} is free")

    def release(self) -> None:
        self._claim.close()


def count_connections(port: int) -> int:
    """Return the number of open TCP connections to this port of this host."""
    suffix = f":{port:04X}"
    count = 0
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        if os.path.exists(table):
            with open(table) as file:
                rows = [line.split(None, 4) for line in file]
            count += sum(local.endswith(suffix) and state == _ESTABLISHED for _, local, _, state, _ in rows)
    return count
