"""The client's end of a line through the run directory. store/file_tunnel.py has the rest."""

import os
import socket
import threading
import time
from contextlib import suppress

from covey.store.file_tunnel import FileTunnel
from covey.store.run_directory import RunDir


def open_line(run: RunDir, incarnation: int) -> socket.socket:
    path = run / f"mail/{incarnation}-{os.urandom(8).hex()}"
    for ending in ("out", "in"):  # The root looks for the second.
        os.close(os.open(f"{path}.{ending}", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
    ours, theirs = socket.socketpair()
    carrier = threading.Thread(target=FileTunnel(theirs, f"{path}.in", f"{path}.out").run, daemon=True)

    def watch() -> None:
        """A root that closes without having seen this line would never say so."""
        carrier.start()
        while carrier.is_alive() and (found := run.live_root())[1] and found[0] == incarnation:
            carrier.join(1)
        deadline = time.monotonic() + 10 * bool(os.path.exists(f"{path}.out") and os.path.getsize(f"{path}.out"))
        carrier.join(max(0.0, deadline - time.monotonic()))
        with suppress(OSError):
            theirs.shutdown(socket.SHUT_RDWR)
            os.unlink(f"{path}.out")

    threading.Thread(target=watch, daemon=True).start()
    return ours
