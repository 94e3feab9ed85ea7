"""A client's line to a root: one that it starts, or one that is running."""

import os
import select
import signal
import socket
from contextlib import suppress
from time import monotonic

import msgspec

from covey.model import limits
from covey.model.client_messages import Closed, Reply, Request
from covey.model.errors import InputError, RunError
from covey.store.run_directory import VERSIONS, RunDir
from covey.system.channel import frame, split_frames
from covey.system.peers import peer_of
from covey.system.processes import python_command

_decode = msgspec.msgpack.Decoder(list[Reply]).decode


class Connection:
    """One thread may send while another receives."""

    def __init__(self, run: RunDir, line: socket.socket, child: int | None, attached: bool) -> None:
        self.run = run
        self._line, self._child, self._attached = line, child, attached
        self._incoming = bytearray()
        self._closed: Closed | None = None
        self._hung_up = False

    @classmethod
    def start(cls, run: RunDir, *flags: str, attached: bool) -> "Connection":
        """Start a root on a new or a dead run. Requests can be sent at once: they wait in the socket.

        A "temporary" run is never synced. A "parked" root has no nodes. One that is "as-is" leaves failed tasks so.
        """
        if root := run.live_root()[1]:
            raise RunError(f"{run.path} is being run by process {root.process.pid} on {root.process.host}")
        ours, theirs = socket.socketpair()
        words = python_command("covey.runtime.root.main", "-u")
        words += [run.path, str(os.getpid() if attached else 0), *flags]
        actions = [
            (os.POSIX_SPAWN_DUP2, theirs.fileno(), 0),
            (os.POSIX_SPAWN_OPEN, 1, run / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600),
            (os.POSIX_SPAWN_DUP2, 1, 2),
        ]
        with theirs:
            try:
                child = os.posix_spawn(words[0], words, os.environb, file_actions=actions, setsigmask=[signal.SIGINT])
            except OSError as error:
                raise RunError(f"cannot start a root in {run.path}: {error.strerror}") from None
        return cls(run, ours, child, attached)

    @classmethod
    def open(cls, run: RunDir) -> "Connection":
        incarnation, root = run.live_root()
        if root is None:
            raise RunError(f"{run.path} is not running; `covey resume` starts it again")
        if root.versions != VERSIONS:
            raise RunError(f"{run.path} runs with {root.versions}, and this is {VERSIONS}")
        if not root.process.is_near:
            from covey.client.file_tunnel import open_line

            return cls(run, open_line(run, incarnation), None, attached=False)
        line = socket.socket(socket.AF_UNIX)
        try:
            line.connect("\0" + root.door)
            # Anyone could take the name of a root that has just died, and its results would be unpickled here.
            pid = peer_of(line)[0]
            if pid != root.process.pid:
                raise ConnectionRefusedError
            line.sendall(frame(run.secret("door")))
        except OSError:
            line.close()
            raise RunError(f"cannot reach the root of {run.path}, which is on {root.process.host}") from None
        return cls(run, line, None, attached=False)

    def send(self, *requests: Request) -> None:
        data = frame(requests)
        if len(data) > limits.MESSAGE_BYTES:
            raise InputError(f"these tasks take {len(data):,} bytes, and the limit is {limits.MESSAGE_BYTES:,}")
        with suppress(ConnectionError):  # `receive` tells why.
            self._line.sendall(data, socket.MSG_NOSIGNAL)

    def receive(self, timeout: float | None = None) -> list[Reply]:
        """Nothing if the time runs out. The last reply of all is a Closed, and is repeated from then on."""
        deadline = None if timeout is None else monotonic() + timeout
        while not self._closed:
            if deadline is not None:
                poll = select.poll()
                poll.register(self._line, select.POLLIN)
                if not poll.poll(max(0.0, deadline - monotonic()) * 1000):
                    return []
            try:
                data = self._line.recv(1 << 16)
            except ConnectionError:
                data = b""
            if not data:
                self._closed = Closed("" if self._hung_up else f"its root has died; see {self.run / 'log'}")
                break
            self._incoming += data
            if replies := [reply for message in split_frames(self._incoming) for reply in _decode(message)]:
                self._closed = replies[-1] if isinstance(replies[-1], Closed) else None
                return replies
        return [self._closed]

    def hang_up(self) -> None:
        """End an attached run, or leave any other. Safe from any thread, whatever is half sent."""
        self._hung_up = True
        with suppress(OSError):
            self._line.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        """Hang up. If that ends a run which was started here, or it has ended, wait until its processes have gone."""
        with suppress(OSError):
            self._line.shutdown(socket.SHUT_RDWR)
        self._line.close()
        if self._child and (self._attached or self._closed):
            with suppress(ChildProcessError, ProcessLookupError):
                os.kill(self._child, signal.SIGCONT)
                os.waitpid(self._child, 0)
            self._child = None
