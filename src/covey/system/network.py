"""Addresses and keys. Nothing here contacts a host that it was not told of."""

import fcntl
import os
import select
import socket
import time
from collections.abc import Container, Sequence
from contextlib import ExitStack, suppress

import zmq
from zmq.utils import z85

from covey.model import limits

Socket = zmq.Socket[bytes]
LOOPBACK = "127.0.0.1"
_SIOCGIFADDR = 0x8915
_FAST, _PRIVATE = ("hsn", "ib", "opa"), ("docker", "virbr", "veth", "br-")


def own_hosts() -> list[str]:
    """Where other machines may reach this one: the fast network first, and its name last."""
    if chosen := os.environ.get("COVEY_ADDRESS"):
        return [host.strip() for host in chosen.split(",")]
    names = sorted(
        (name for _, name in socket.if_nameindex()), key=lambda n: (not n.startswith(_FAST), n.startswith(_PRIVATE))
    )
    found = []
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for name in names:
            with suppress(OSError):  # It has no address.
                found.append(socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))[20:24]))
    return [*(host for host in found if not host.startswith("127.")), os.uname().nodename]


def bind(listener: Socket, public: bool, earlier: str = "") -> str:
    """Give the addresses, with commas between them. The port is that of `earlier` if it is free."""
    host = "0.0.0.0" if public else LOOPBACK
    try:
        listener.bind(f"tcp://{host}:{earlier.rpartition(':')[2] or '*'}")
    except zmq.ZMQError:
        listener.bind(f"tcp://{host}:*")
    port = listener.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2]
    return ",".join(f"{each}:{port}" for each in (own_hosts() if public else [LOOPBACK]))


def choose_address(addresses: str, near: bool, skip: int = 0) -> str | None:
    """The first that takes a connection, or with `skip` a later one. On its own host, a listener is on loopback."""
    candidates = addresses.split(",")
    if near:
        return f"{LOOPBACK}:{candidates[0].rpartition(':')[2]}"
    numeric = [address for address in candidates if address[0].isdecimal()]
    # Looking a name up can take long, so names come second.
    found = _reachable(numeric) or _reachable([address for address in candidates if address not in numeric])
    return found[skip % len(found)] if found else None


def _reachable(addresses: Sequence[str]) -> list[str]:
    poll, pending, found = select.poll(), {}, set()
    with ExitStack() as stack:
        for address in addresses:
            host, _, port = address.rpartition(":")
            line = stack.enter_context(socket.socket(socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK))
            with suppress(OSError):
                try:
                    line.connect((host, int(port)))
                except BlockingIOError:
                    pending[line.fileno()] = line, address
                    poll.register(line, select.POLLOUT)
        deadline = time.monotonic() + 1
        while pending and (left := deadline - time.monotonic()) > 0:
            for fd, _ in poll.poll(left * 1000):
                poll.unregister(fd)
                line, address = pending.pop(fd)
                if not line.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                    found.add(address)
                    deadline = min(deadline, time.monotonic() + 0.02)
    return [address for address in addresses if address in found]


def curve_socket(context: zmq.Context[Socket], kind: int, secret: bytes, server: bytes | None = None) -> Socket:
    """A client of the server that has that secret, or with none a server, which asks the ZAP handler whom to admit."""
    made = context.socket(kind)
    made.curve_secretkey, made.curve_publickey = z85.encode(secret), public_key(secret)
    made.maxmsgsize = limits.MESSAGE_BYTES
    if server:
        made.curve_serverkey = public_key(server)
    else:
        made.curve_server, made.zap_domain, made.backlog = True, b"covey", 4096
    return made


def open_guard(context: zmq.Context[Socket]) -> Socket:
    """The ZAP handler of a context's servers. CURVE alone would admit anyone who knows their public keys."""
    guard = context.socket(zmq.REP)
    guard.bind("inproc://zeromq.zap.01")
    return guard


def check_keys(guard: Socket, known: Container[bytes]) -> None:
    """Admit the waiting clients whose public key is known. Their messages bear it as their `User-Id`."""
    while guard.poll(0):
        version, request, _, _, _, mechanism, *keys = guard.recv_multipart()
        admitted = mechanism == b"CURVE" and (key := z85.encode(keys[0])) in known
        guard.send_multipart([version, request, *((b"200", b"", key) if admitted else (b"400", b"", b"")), b""])


def public_key(secret: bytes) -> bytes:
    return zmq.curve_public(z85.encode(secret))
