"""All that a stand-in does itself. Scripts call these in loops, so it loads nothing but what Python has built in.

It sends the desk its arguments, and follows orders until one says to exit. A message is a marshalled tuple.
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

_PATIENCE = 60  # seconds for which a desk may be starting


class Line:
    def __init__(self, folder: str, door: str) -> None:
        """Raises OSError if there is no desk, and none is to come."""
        self.folder, self.door = folder, door
        deadline = time.monotonic() + _PATIENCE
        while True:
            self.socket = _socket.socket(_socket.AF_UNIX)
            try:
                self.socket.connect("\0" + door)
                break
            except ConnectionRefusedError:
                self.socket.close()
                if time.monotonic() > deadline or not posix.access(f"{folder}/open", posix.F_OK):
                    raise
                time.sleep(0.005)
        # Anyone could have taken the name, and what it says would be obeyed.
        user = self.socket.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)[4:8]
        if int.from_bytes(user, sys.byteorder) != posix.geteuid():
            raise ConnectionRefusedError

    def send(self, *message: "Any") -> None:
        data = marshal.dumps(message)
        self.socket.sendall(len(data).to_bytes(4, "little") + data, _socket.MSG_NOSIGNAL)

    def call(self, name: str, words: list[bytes], env: dict[bytes, bytes]) -> None:
        posix.umask(umask := posix.umask(0))
        try:
            cwd = posix.getcwdb()
        except OSError:
            cwd = b""
        self.send(name, words, env, cwd, posix.uname().nodename, umask)

    def receive(self) -> "tuple[Any, ...]":
        return marshal.loads(self._read(int.from_bytes(self._read(4), "little")))  # type: ignore[no-any-return]

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := self.socket.recv(size - len(data), _socket.MSG_WAITALL)):
                raise ConnectionResetError
            data += more
        return data


def own_environment() -> dict[bytes, bytes]:
    """As it was before Python changed the locale in it."""
    with open("/proc/self/environ", "rb") as file:
        return {name: value for name, _, value in (each.partition(b"=") for each in file.read().split(b"\0")) if name}


def write(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[posix.write(fd, rest) :]
        except BlockingIOError:  # Another process that shares the stream has made it so.
            time.sleep(0.005)


def _read_file(path: bytes | None, most: int) -> bytes | str:
    try:
        with open(0 if path is None else path, "rb", closefd=path is not None) as file:
            return file.read(most)
    except OSError as error:
        return str(error.strerror)


def follow(line: Line) -> int:
    """Give the exit status."""
    while True:
        order, *details = line.receive()
        if order == "exit":
            return int(details[0])
        if order == "write":
            write(*details)
        elif order == "read":
            line.send(_read_file(*details))
        elif order == "hold":
            _signal.signal(_signal.SIGTERM, lambda *_: line.send("stop"))
        else:
            sys.path[:] = details[0]
            return int(__import__(f"covey.slurm_compat.shim.{order}", fromlist=["main"]).main(line, *details[1:]))


def main(name: str, folder: str, door: str) -> None:
    _signal.signal(_signal.SIGPIPE, _signal.SIG_DFL)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
    while (fd := posix.open("/dev/null", posix.O_RDWR)) <= 2:  # mpiexec closes srun's input. The line must not be it.
        posix.set_inheritable(fd, True)
    posix.close(fd)
    try:
        line = Line(folder, door)
        line.call(
            name,
            [word.encode(sys.getfilesystemencoding(), "surrogateescape") for word in sys.argv[1:]],
            own_environment(),
        )
        posix._exit(follow(line))
    except KeyboardInterrupt:
        posix._exit(130)
    except OSError as error:
        cause = "the covey run that it belongs to has ended" if isinstance(error, ConnectionError) else error
        sys.exit(f"{name}: error: {cause}")
