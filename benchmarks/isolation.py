"""A network with nothing but loopback. Ray and Parsl contact outside addresses to learn their own."""

import fcntl
import os
import socket
import struct
import subprocess
import sys

_UNSHARE = ["unshare", "-n" if os.geteuid() == 0 else "-rn"]
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_IFREQ = "16sH22x"


def is_isolated():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def isolate():
    """Start this program over in a network namespace of its own. Returns only in there, or if none can be had."""
    if os.environ.pop("BENCH_UNSHARED", None):
        with socket.socket(socket.AF_UNIX) as handle:
            fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack(_IFREQ, b"lo", _IFF_UP))
    elif subprocess.run(" ".join([*_UNSHARE, "true"]), shell=True).returncode == 0:
        os.execvpe(_UNSHARE[0], [*_UNSHARE, sys.executable, *sys.argv], os.environ | {"BENCH_UNSHARED": "1"})
