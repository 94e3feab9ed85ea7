"""Serves the clients on other hosts, which reach the root through files in the run directory.

Such a client makes the file `mail/INCARNATION-NAME.in`. A thread then connects to the root's `ClientServer` in its
place, and copies bytes between that socket and the client's pair of files.
"""

import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from covey.store.file_tunnel import FileTunnel
from covey.store.run_directory import RunDir
from covey.system import processes
from covey.system.channel import frame

_SLOW_INTERVAL = 1.0
_FAST_INTERVAL = 0.2
_LAST_REPLIES_TIMEOUT = 10.0


class FileTunnelServer:
    """Looks for new clients from a thread, and keeps a tunnel for each."""

    def __init__(self, run: RunDir, incarnation: int, socket_name: str, token: Callable[[], bytes]) -> None:
        self._run = run
        self._prefix = f"{incarnation}-"
        self._socket_name = socket_name
        self._token = token
        self._tunnels: dict[str, FileTunnel] = {}  # by the name of the file that the client writes
        self._interval = _SLOW_INTERVAL
        threading.Thread(target=self._keep_looking, daemon=True).start()

    def expect_clients(self) -> None:
        """Look more often from now on, because the run has nodes on other hosts, whose tasks may connect."""
        self._interval = _FAST_INTERVAL

    def close(self) -> None:
        """Wait until the tunnels have passed on their last replies."""
        processes.wait_until(
            lambda: all(tunnel.has_ended for tunnel in list(self._tunnels.values())), _LAST_REPLIES_TIMEOUT
        )

    def _keep_looking(self) -> None:
        while True:
            time.sleep(self._interval)
            with suppress(OSError):
                for name in os.listdir(self._run / "mail"):
                    if name.startswith(self._prefix) and name.endswith(".in") and name not in self._tunnels:
                        self._open_tunnel(name)

    def _open_tunnel(self, name: str) -> None:
        connection = socket.socket(socket.AF_UNIX)
        stem = self._run / f"mail/{name.removesuffix('.in')}"
        self._tunnels[name] = FileTunnel(connection, f"{stem}.out", f"{stem}.in")
        threading.Thread(target=self._run_tunnel, args=(name, connection), daemon=True).start()

    def _run_tunnel(self, name: str, connection: socket.socket) -> None:
        with suppress(OSError), connection:
            connection.connect("\0" + self._socket_name)
            connection.sendall(frame(self._token()))
            self._tunnels[name].run()
        with suppress(OSError):
            os.unlink(self._run / f"mail/{name}")
        del self._tunnels[name]
