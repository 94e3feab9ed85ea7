"""The steps with which a warm parent forks a process for its launcher, be that a worker or a spawner.

The process is forked through another that exits at once, so the launcher adopts it and treats it as its own child.
"""

import os
from collections.abc import Iterator

import msgspec

from covey.executors.function.protocol import Fork, Forked
from covey.system.channel import receive_blocking, send_blocking


def take_channel() -> int:
    """Move the socket to the launcher off standard input, and return its new descriptor."""
    channel = os.dup(0)
    reopen(0, os.devnull, os.O_RDONLY)
    return channel


def orders_on(channel: int) -> Iterator[Fork]:
    """Yield the launcher's orders until it has gone. The channel is closed with this generator."""
    with open(channel, "rb") as orders:
        while data := receive_blocking(orders):
            yield msgspec.msgpack.decode(data, type=Fork)


def reopen(fd: int, path: str, flags: int) -> None:
    opened = os.open(path, flags)
    os.dup2(opened, fd)
    os.close(opened)


def fork_orphan(channel: int) -> bool:
    """Fork a process that has a group of its own and is no child of this one. Return whether this is that process."""
    if go_between := os.fork():
        _, status = os.waitpid(go_between, 0)
        if status:  # It could not fork. The launcher takes this one's end as the answer.
            os._exit(1)
        return False
    try:
        pid = os.fork()
        if not pid:
            return True
        os.setpgid(pid, pid)
        send_blocking(channel, Forked(pid))
    except BaseException:
        os._exit(1)
    os._exit(0)
