"""Reaches a listener that lies behind a login node, through `ssh -W`."""

import socket
import subprocess
import threading
from contextlib import suppress

SSH_OPTIONS = ("-oBatchMode=yes", "-oConnectTimeout=30", "-oServerAliveInterval=15", "-oServerAliveCountMax=8")
"""ssh takes the first value that it is given for an option, so the user's go before these."""

_CONNECT_TIMEOUT = 30.0
_BLOCK_BYTES = 1 << 18


def open_tunnel(via: str, address: str) -> str | None:
    """Return an address on loopback whose first connection leads to a ZeroMQ listener, or None if that does not greet.

    It takes no second one, or a client that reconnects to a dead host would log in many times a second.
    """
    far, its_end = socket.socketpair()
    with its_end:
        argv = ["ssh", *SSH_OPTIONS, "-W", address, "--", via]
        fd = its_end.fileno()
        ssh = subprocess.Popen(argv, stdin=fd, stdout=fd, stderr=subprocess.DEVNULL, process_group=0)
    far.settimeout(_CONNECT_TIMEOUT)
    with suppress(OSError):
        if far.recv(1, socket.MSG_PEEK):
            listener = socket.create_server(("127.0.0.1", 0))
            threading.Thread(target=_serve, args=(listener, far, ssh), daemon=True).start()
            return "{}:{}".format(*listener.getsockname())
    _close(far, ssh)
    return None


def _serve(listener: socket.socket, far: socket.socket, ssh: "subprocess.Popen[bytes]") -> None:
    listener.settimeout(_CONNECT_TIMEOUT)
    far.settimeout(None)
    with suppress(OSError):
        with listener:
            near, _ = listener.accept()
        with near:
            near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            threading.Thread(target=_copy, args=(far, near), daemon=True).start()
            _copy(near, far)
    _close(far, ssh)


def _copy(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(_BLOCK_BYTES):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


def _close(far: socket.socket, ssh: "subprocess.Popen[bytes]") -> None:
    far.close()
    ssh.terminate()
    ssh.wait()
