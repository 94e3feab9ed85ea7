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

_RETRY_SECONDS = 0.005
_LONGEST_RETRY_SECONDS = 0.25
_HEADER_BYTES = 4
_STDOUT = 1


class ServerChannel:
    """A shim's call to the server, or to the proxy on its host. If the connection breaks, the call is repeated.

    The socket keeps its descriptor throughout, and is readable while it is broken. So a caller that polls it, and then
    calls `receive`, need not know of any of that.
    """

    def __init__(self, folder: str, socket_name: str, command: str, argv: list[bytes], env: dict[bytes, bytes]) -> None:
        umask = posix.umask(0)
        posix.umask(umask)
        try:
            cwd = posix.getcwdb()
        except OSError:  # The directory has been removed.
            cwd = b""
        self.folder = folder
        self.socket = _socket.socket(_socket.AF_UNIX)
        self._socket_name = socket_name
        self._request = (command, argv, env, cwd, posix.uname().nodename, umask, posix.urandom(12).hex())
        # A job's script would go on after a failed call, and might end as a success. Its launcher ends it instead.
        self._waits_for_ever = b"COVEY_JOB" in env and command != "stepd"
        self._broken_since: float | None = time.monotonic()
        self._is_repeated = False
        self._has_begun = False  # The server has told it to start something, or to hold on.
        self._is_attached = False  # So has the present server.
        self._unsent: list[tuple[Any, ...]] = []
        self._lasting: list[tuple[Any, ...]] = []
        self._files: dict[bytes | None, bytes | str] = {}
        self._written: set[tuple[int, bytes]] = set()
        self._written_before: set[tuple[int, bytes]] = set()  # for earlier servers

    @property
    def is_broken(self) -> bool:
        return self._broken_since is not None

    def send(self, *message: "Any", lasting: bool = False) -> None:
        """Send a message as soon as a server is ready for it. One that is `lasting` goes to every later server too."""
        if lasting:
            self._lasting.append(message)
        if self._is_attached:
            self._transmit(message)
        elif not lasting:
            self._unsent.append(message)

    def receive(self) -> "tuple[Any, ...]":
        """Return the server's next message, or `("none",)` if the channel has dealt with it, or tries to connect.

        Raise ConnectionError once no server is to come.
        """
        if self._broken_since is not None:
            self._connect(waited=time.monotonic() - self._broken_since)
            return ("none",)
        try:
            size = int.from_bytes(self._read_exactly(_HEADER_BYTES), "little")
            kind, *details = marshal.loads(self._read_exactly(size))
        except ConnectionError:
            self._broken_since = time.monotonic()
            self._is_repeated = True
            self._is_attached = False
            self._written_before = set(self._written)
            return ("none",)
        if kind == "write":
            self._write(*details)
        elif kind == "read":
            if details[0] not in self._files:  # The input can be read only once.
                self._files[details[0]] = _read_file(*details)
            self._transmit((self._files[details[0]],))
        elif kind in ("call", "hold"):
            unsent, self._unsent = self._unsent, []
            self._is_attached = True
            for message in (*self._lasting, *unsent):
                self._transmit(message)
            had_begun, self._has_begun = self._has_begun, True
            return ("rejoined",) if had_begun else (kind, *details)
        else:
            return (kind, *details)
        return ("none",)

    def _connect(self, waited: float) -> None:
        """Try once to connect and to send the request, and otherwise pause."""
        connection = _socket.socket(_socket.AF_UNIX)
        try:
            connection.connect("\0" + self._socket_name)
            # Any user could have taken the socket's name, and the shim would obey what they say.
            pid_uid_gid = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
            if int.from_bytes(pid_uid_gid[4:8], sys.byteorder) != posix.geteuid():
                raise ConnectionRefusedError
            posix.dup2(connection.fileno(), self.socket.fileno(), inheritable=False)
        except ConnectionError:
            if not self._waits_for_ever and waited >= self._patience():
                raise
            time.sleep(min(_RETRY_SECONDS + waited / 20, _LONGEST_RETRY_SECONDS))
            return
        finally:
            connection.close()
        self._broken_since = None
        self._transmit((*self._request, self._is_repeated, self._has_begun))

    def _patience(self) -> float:
        """Return for how many seconds the run can be without a server, and yet go on."""
        try:
            with open(f"{self.folder}/open", "rb") as file:
                return float(file.read())
        except (FileNotFoundError, ValueError):
            return 0

    def _write(self, fd: int, data: bytes) -> None:
        """Write what the server says, unless an earlier one has. A command's output always comes as one message."""
        key = (fd, b"" if fd == _STDOUT else data)
        if key not in self._written_before:
            self._written.add(key)
            write_all(fd, data)

    def _transmit(self, message: "tuple[Any, ...]") -> None:
        data = marshal.dumps(message)
        try:  # noqa: SIM105 (contextlib would be one more module to load)
            self.socket.sendall(len(data).to_bytes(_HEADER_BYTES, "little") + data, _socket.MSG_NOSIGNAL)
        except ConnectionError:  # `receive` finds that too.
            pass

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
        if kind == "hold":
            _signal.signal(_signal.SIGTERM, lambda *_: channel.send("stop", lasting=True))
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
        posix._exit(obey_server(ServerChannel(folder, socket_name, command, argv, original_environment())))
    except KeyboardInterrupt:
        posix._exit(shell_status(-_signal.SIGINT))
    except ConnectionError:
        sys.exit(f"{command}: error: the covey run that it belongs to has ended")
    except OSError as error:
        sys.exit(f"{command}: error: {error}")
