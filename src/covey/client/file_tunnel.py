"""Opens the client's end of a connection through files in the run directory. store/file_tunnel.py carries the bytes."""

import os
import socket
import threading
from contextlib import suppress

from covey.store.file_tunnel import FileTunnel
from covey.store.run_directory import RunDir

_ROOT_CHECK_SECONDS = 1
_LAST_REPLIES_TIMEOUT = 10


def open_tunnel(run: RunDir, incarnation: int) -> socket.socket:
    """Return a socket that leads to this incarnation of the root. Two threads serve it until either end closes."""
    name = f"mail/{incarnation}-{os.urandom(8).hex()}"
    to_root, from_root = run / f"{name}.in", run / f"{name}.out"
    for file in (from_root, to_root):  # The root looks for the second, and then expects both.
        os.close(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
    ours, tunnels = socket.socketpair()
    carrier = threading.Thread(target=FileTunnel(tunnels, to_root, from_root).run, daemon=True)

    def carry_while_root_lives() -> None:
        """Close the socket once the root has gone, since one that never saw this tunnel would never say so."""
        carrier.start()
        while carrier.is_alive() and _is_alive(run, incarnation):
            carrier.join(_ROOT_CHECK_SECONDS)
        if run.size_of(f"{name}.out"):  # It did see it, and more may be on its way.
            carrier.join(_LAST_REPLIES_TIMEOUT)
        with suppress(OSError):
            tunnels.shutdown(socket.SHUT_RDWR)
            os.unlink(from_root)

    threading.Thread(target=carry_while_root_lives, daemon=True).start()
    return ours


def _is_alive(run: RunDir, incarnation: int) -> bool:
    latest, root = run.live_root()
    return root is not None and latest == incarnation
