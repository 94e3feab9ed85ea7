"""Asks the kernel who is at the other end of a Unix socket."""

import socket
import struct

_UCRED = struct.Struct("III")  # This is `struct ucred`: a pid, a uid and a gid.


def peer_of(connection: socket.socket) -> tuple[int, int]:
    """Return the pid and the uid of the process that has made the other end."""
    pid, uid, _ = _UCRED.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size))
    return pid, uid
