"""The program that every shim runs: it sends its arguments to the server, and does what the server says.

Scripts call the shims in loops, so this file loads nothing but the modules that are built into Python. install.py
compiles it into the run directory. See messages.py for the protocol.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import marshal
import posix
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SERVER_START_TIMEOUT = 60
_RETRY_SECONDS = 0.005
_HEADER_BYTES = 4


class ServerChannel:
    """A shim's connection to the server, or to the proxy on its host."""

    def __init__(self, folder: str, socket_name: str) -> None:
        """Connect, and wait if the server is still starting. Raise OSError if none is there or to come."""
        self.folder = folder
        deadline = time.monotonic() + _SERVER_START_TIMEOUT
        while True:
            self.socket = _socket.socket(_socket.AF_UNIX)
            try:
                self.socket.connect("\0" + socket_name)
                break
            except ConnectionRefusedError:
                self.socket.close()
                if time.monotonic() > deadline or not posix.access(f"{folder}/open", posix.F_OK):
                    raise
                time.sleep(_RETRY_SECONDS)
        # Any user could have taken the socket's name, and the shim would obey what they say.
        if self._peer_uid() != posix.geteuid():
            raise ConnectionRefusedError

    def _peer_uid(self) -> int:
        pid_uid_gid = self.socket.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
        return int.from_bytes(pid_uid_gid[4:8], sys.byteorder)

    def send_request(self, command: str, argv: list[bytes], env: dict[bytes, bytes]) -> None:
        """Send the request, which is the first message of every connection."""
        umask = posix.umask(0)
        posix.umask(umask)
        try:
            cwd = posix.getcwdb()
        except OSError:  # The directory has been removed.
            cwd = b""
        self.send(command, argv, env, cwd, posix.uname().nodename, umask)

    def send(self, *message: "Any") -> None:
        data = marshal.dumps(message)
        self.socket.sendall(len(data).to_bytes(_HEADER_BYTES, "little") + data, _socket.MSG_NOSIGNAL)

    def receive(self) -> "tuple[Any, ...]":
        size = int.from_bytes(self._read_exactly(_HEADER_BYTES), "little")
        message: tuple[Any, ...] = marshal.loads(self._read_exactly(size))
        return message

    def _read_exactly(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            more = self.socket.recv(size - len(data), _socket.MSG_WAITALL)
            if not more:
                raise ConnectionResetError
            data += more
        return data


def original_environment() -> dict[bytes, bytes]:
    """Return the environment with which this process started, before Python changed the locale in it."""
    with open("/proc/self/environ", "rb") as file:
        items = [item.partition(b"=") for item in file.read().split(b"\0")]
    return {name: value for name, _, value in items if name}


def shell_status(returncode: int) -> int:
    """Return an exit status as a shell gives it: 128 plus the number of the signal, if one has ended the process."""
    return returncode if returncode >= 0 else 128 - returncode


def write_all(fd: int, data: bytes) -> None:
    unwritten = memoryview(data)
    while unwritten:
        try:
            unwritten = unwritten[posix.write(fd, unwritten) :]
        except BlockingIOError:  # Another process that shares the stream has made it non-blocking.
            time.sleep(_RETRY_SECONDS)


def _read_file(path: bytes | None, limit: int) -> bytes | str:
    """Return the start of a file, or of the input if `path` is None. If that fails, return the error's text."""
    try:
        with open(0 if path is None else path, "rb", closefd=path is not None) as file:
            return file.read(limit)
    except OSError as error:
        return str(error.strerror)


def obey_server(channel: ServerChannel) -> int:
    """Do what the server says until it gives an exit status, and return that."""
    while True:
        kind, *details = channel.receive()
        if kind == "exit":
            return int(details[0])
        if kind == "write":
            write_all(*details)
        elif kind == "read":
            channel.send(_read_file(*details))
        elif kind == "hold":
            _signal.signal(_signal.SIGTERM, lambda *_: channel.send("stop"))
        elif kind == "call":
            # The shim has started without site-packages, so it finds covey through the server's path.
            sys.path[:] = details[0]
            return call_module(channel, *details[1:])


def call_module(channel: ServerChannel, module: str, *arguments: "Any") -> int:
    """Load a module and return the exit status that its `main` gives.

    The server names the module, because this file is stored in run directories and must name none that may move.
    """
    return int(__import__(module, fromlist=["main"]).main(channel, *arguments))


def _open_closed_streams() -> None:
    """Put /dev/null in place of each standard stream that is closed.

    mpiexec closes srun's input, and the connection to the server must not get that descriptor.
    """
    while (fd := posix.open("/dev/null", posix.O_RDWR)) <= 2:
        posix.set_inheritable(fd, True)
    posix.close(fd)


def main(command: str, folder: str, socket_name: str) -> None:
    _signal.signal(_signal.SIGPIPE, _signal.SIG_DFL)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
    _open_closed_streams()
    argv = [argument.encode(sys.getfilesystemencoding(), "surrogateescape") for argument in sys.argv[1:]]
    try:
        channel = ServerChannel(folder, socket_name)
        channel.send_request(command, argv, original_environment())
        posix._exit(obey_server(channel))
    except KeyboardInterrupt:
        posix._exit(shell_status(-_signal.SIGINT))
    except ConnectionError:
        sys.exit(f"{command}: error: the covey run that it belongs to has ended")
    except OSError as error:
        sys.exit(f"{command}: error: {error}")
