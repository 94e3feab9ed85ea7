"""A client's connection to a root: to one that it starts, or to one that is running."""

import os
import select
import signal
import socket
from contextlib import suppress
from time import monotonic

import msgspec

from covey.client.root_process import start_root
from covey.model import limits
from covey.model.client_messages import Closed, Reply, Request
from covey.model.errors import InputError, RunError
from covey.store.run_directory import VERSIONS, NodeRecord, RunDir
from covey.system.channel import frame, split_frames
from covey.system.peers import peer_of

_decode = msgspec.msgpack.Decoder(list[Reply]).decode
_RECEIVE_BYTES = 1 << 16


class Connection:
    """Sends requests to a root, and receives its replies. One thread may send while another receives."""

    def __init__(self, run: RunDir, channel: socket.socket, root_pid: int | None, attached: bool) -> None:
        """Use `start` or `open`. `root_pid` is that of a root which this process has started."""
        self.run = run
        self._socket = channel
        self._root_pid = root_pid
        self._attached = attached
        self._incoming = bytearray()
        self._closed: Closed | None = None  # The last reply, once it has come.
        self._has_hung_up = False

    @classmethod
    def start(cls, run: RunDir, *flags: str, attached: bool) -> "Connection":
        """Start a root on a new or a dead run. Requests can be sent at once, and wait in the socket.

        An `attached` root ends with this connection. The flags are these:

        - "temporary": the run is never synced to the disk.
        - "parked": the root has no nodes.
        - "as-is": tasks that have failed are not tried again.
        - "awaits-driver": the tasks that a program has left do not start until a driver asks for them again.
        - "set-aside": no task runs until a `Rerun` request names it.
        """
        run.refuse_if_copy_of_live_run()
        _, root = run.live_root()
        if root:
            raise RunError(f"{run.path} is being run by process {root.process.pid} on {root.process.host}")
        owner_pid = os.getpid() if attached else 0
        try:
            pid, channel = start_root(run / "log", [run.path, str(owner_pid), *flags])
        except OSError as error:
            raise RunError(f"cannot start a root in {run.path}: {error.strerror}") from None
        return cls(run, channel, pid, attached)

    @classmethod
    def open(cls, run: RunDir) -> "Connection":
        """Connect to a run's live root: by its Unix socket, or through files if it is on another host."""
        run.await_first_root()
        incarnation, root = run.live_root()
        if root is None:
            run.refuse_if_copy_of_live_run()
            raise RunError(f"{run.path} is not running; `covey resume` starts it again")
        if root.versions != VERSIONS:
            raise RunError(f"{run.path} runs with {root.versions}, and this is {VERSIONS}")
        if root.process.is_on_this_host:
            channel = _connect_locally(run, root)
        else:
            from covey.client.file_tunnel import open_tunnel

            channel = open_tunnel(run, incarnation)
        return cls(run, channel, None, attached=False)

    def send(self, *requests: Request) -> None:
        """Send requests as one message. If the root has gone, nothing is raised here: `receive` tells why."""
        data = frame(requests)
        if len(data) > limits.MESSAGE_BYTES:
            raise InputError(f"these tasks take {len(data):,} bytes, and the limit is {limits.MESSAGE_BYTES:,}")
        try:  # noqa: SIM105 - A lone task waits for this, and `suppress` makes three calls.
            self._socket.sendall(data, socket.MSG_NOSIGNAL)
        except ConnectionError:
            pass

    def receive(self, timeout: float | None = None) -> list[Reply]:
        """Return the next replies, or none if the time runs out. The last of all is a Closed, which then repeats."""
        deadline = None if timeout is None else monotonic() + timeout
        while not self._closed:
            if deadline is not None and not self._is_readable_by(deadline):
                return []
            try:
                data = self._socket.recv(_RECEIVE_BYTES)
            except ConnectionError:
                data = b""
            if not data:
                self._closed = Closed("" if self._has_hung_up else f"its root has died; see {self.run / 'log'}")
                break
            self._incoming += data
            if replies := [reply for message in split_frames(self._incoming) for reply in _decode(message)]:
                if isinstance(replies[-1], Closed):
                    self._closed = replies[-1]
                return replies
        return [self._closed]

    def _is_readable_by(self, deadline: float) -> bool:
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return bool(poll.poll(max(0.0, deadline - monotonic()) * 1000))

    def detach(self) -> int:
        """Give up the socket's descriptor, to a caller that reads and writes the frames by itself."""
        return self._socket.detach()

    def hang_up(self) -> None:
        """End an attached run, or leave any other. This is safe from any thread, whatever is half sent."""
        self._has_hung_up = True
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        """Hang up. If that ends a run which was started here, or it has ended, wait until its processes have gone."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        if self._root_pid and (self._attached or self._closed):
            with suppress(ChildProcessError, ProcessLookupError):
                os.kill(self._root_pid, signal.SIGCONT)  # A root that has been stopped would never end.
                os.waitpid(self._root_pid, 0)
            self._root_pid = None


def _connect_locally(run: RunDir, root: NodeRecord) -> socket.socket:
    """Return an authenticated socket to a root on this host."""
    channel = socket.socket(socket.AF_UNIX)
    try:
        channel.connect("\0" + root.client_socket)
        # Anyone could take the name of a root that has just died, and its results would be unpickled here.
        peer_pid = peer_of(channel)[0]
        if peer_pid != root.process.pid:
            raise ConnectionRefusedError
        channel.sendall(frame(run.secret("door")))
    except OSError:
        channel.close()
        raise RunError(f"cannot reach the root of {run.path}, which is on {root.process.host}") from None
    return channel
