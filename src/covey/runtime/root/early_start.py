"""The root's process, when its owner starts it before there is a run. See client/root_process.py.

It loads its modules while the owner loads its own. The owner then sends the path of the log and the arguments of
main.py, with a zero byte between them and their length before them.
"""

import os
import sys

# A run of commands on one machine, for which start-up counts most, would import these two next.
import covey.executors.command.pool
import covey.runtime.node.local_launcher  # noqa: F401
from covey.runtime.root import main as root

_OWNER_FD = 0
_LENGTH_BYTES = 4


def _receive(count: int) -> bytes:
    """Read so many bytes from the owner and no more, since its requests follow. Exit if it has gone."""
    data = b""
    while len(data) < count:
        part = os.read(_OWNER_FD, count - len(data))
        if not part:
            os._exit(0)
        data += part
    return data


def main() -> None:
    length = int.from_bytes(_receive(_LENGTH_BYTES))
    log_path, *arguments = map(os.fsdecode, _receive(length).split(b"\0"))
    log = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    for stream in (1, 2):
        os.dup2(log, stream)
    os.close(log)
    sys.argv[1:] = arguments
    root.main()
