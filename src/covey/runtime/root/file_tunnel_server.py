"""Lets in the clients that write to the root through the run directory."""

import os
import socket
import threading
import time
from contextlib import suppress

from covey.store.file_tunnel import FileTunnel
from covey.store.run_directory import RunDir
from covey.system import processes
from covey.system.channel import frame


class FileTunnelServer:
    def __init__(self, run: RunDir, incarnation: int, door: str) -> None:
        self._run, self._prefix, self._door = run, f"{incarnation}-", door
        self._relays: dict[str, FileTunnel] = {}
        self.pause = 1.0
        threading.Thread(target=self._look, daemon=True).start()

    def _look(self) -> None:
        while True:
            time.sleep(self.pause)
            with suppress(OSError):
                for name in os.listdir(self._run / "mail"):
                    if name.startswith(self._prefix) and name.endswith(".in") and name not in self._relays:
                        line, path = socket.socket(socket.AF_UNIX), self._run / f"mail/{name[:-3]}"
                        self._relays[name] = FileTunnel(line, f"{path}.out", f"{path}.in")
                        threading.Thread(target=self._carry, args=(name, line), daemon=True).start()

    def _carry(self, name: str, line: socket.socket) -> None:
        with suppress(OSError), line:
            line.connect("\0" + self._door)
            line.sendall(frame(self._run.secret("door")))
            self._relays[name].run()
        with suppress(OSError):
            os.unlink(self._run / f"mail/{name}")
        del self._relays[name]

    def close(self) -> None:
        processes.wait_until(lambda: all(relay.has_ended for relay in list(self._relays.values())), 10)
