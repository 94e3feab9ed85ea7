"""Opens SFTP connections through the user's own `ssh`, so that their configuration, agent and known hosts apply."""

import socket
import subprocess
from typing import Any
from urllib.parse import unquote, urlsplit

import paramiko
from fsspec.implementations.sftp import SFTPFileSystem

_CONNECT_TIMEOUT = 20
_SILENCE_TIMEOUT = 300  # A server that hangs keeps its connection alive.
_SSH_OPTIONS = ("BatchMode=yes", f"ConnectTimeout={_CONNECT_TIMEOUT}", "ServerAliveInterval=20")
_SAFE_SSH_OPTIONS = ("ControlPath=none", "Compression=no")


def connect(address: str, safe: bool) -> tuple[Any, str]:
    """Return the file system and the path for `address`, which is what follows `://` in a URL."""
    authority, _, path = address.partition("/")
    parts = urlsplit(f"//{authority}")
    options: dict[str, Any] = {"username": parts.username and unquote(parts.username)}
    if parts.password:
        system = _WithPassword(parts.hostname, port=parts.port or 22, password=unquote(parts.password), **options)
    else:
        system = _OverSsh(parts.hostname, port=parts.port, safe=safe, **options)
    return system, f"/{path.lstrip('/')}"


class _WithPassword(SFTPFileSystem):  # type: ignore[misc]
    """Connects with paramiko, since `ssh` cannot be given a password."""

    def _connect(self) -> None:
        """Connect only to a known host. fsspec's own method would give the password to a host with any key."""
        self.client = paramiko.SSHClient()
        self.client.load_system_host_keys()
        self.client.connect(self.host, timeout=_CONNECT_TIMEOUT, **self.ssh_kwargs)
        self.ftp = self.client.open_sftp()
        self.ftp.get_channel().settimeout(_SILENCE_TIMEOUT)


class _OverSsh(SFTPFileSystem):  # type: ignore[misc]
    """Speaks SFTP to a child process that runs `ssh`."""

    def _connect(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            fd = theirs.fileno()
            self._ssh = subprocess.Popen(self._ssh_argv(), stdin=fd, stdout=fd, stderr=subprocess.PIPE)
        channel: Any = _SocketAsChannel(fileno=ours.detach())
        channel.settimeout(_SILENCE_TIMEOUT)
        try:
            self.ftp = paramiko.SFTPClient(channel)
        except (paramiko.SSHException, OSError):
            channel.close()
            _, stderr = self._ssh.communicate()
            raise ConnectionError(stderr.decode(errors="replace").strip() or f"ssh to {self.host} failed") from None

    def _ssh_argv(self) -> list[str]:
        given = self.ssh_kwargs
        argv = ["ssh", *(f"-o{option}" for option in _SSH_OPTIONS)]
        if given["safe"]:
            argv += [f"-o{option}" for option in _SAFE_SSH_OPTIONS]
        if given["port"]:
            argv.append(f"-p{given['port']}")
        if given["username"]:
            argv.append(f"-l{given['username']}")
        return [*argv, "-s", "--", self.host, "sftp"]


class _SocketAsChannel(socket.socket):
    """A socket with as many of the methods of paramiko's Channel as its SFTP client calls."""

    def get_name(self) -> str:
        return "ssh"

    def recv_ready(self) -> bool:
        return False
