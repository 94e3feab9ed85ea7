"""Who is at the other end of a Unix socket, as the kernel tells it."""

import socket
import struct


def peer_of(line: socket.socket) -> tuple[int, int]:
    """Its process and its user."""
    return struct.unpack("2I4x", line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
