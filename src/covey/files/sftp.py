"""SFTP through the user's own `ssh`, so that their configuration, agent and known hosts apply."""

import socket
import subprocess
from typing import Any
from urllib.parse import unquote, urlsplit

import paramiko
from fsspec.implementations.sftp import SFTPFileSystem

_OPTIONS = ("BatchMode=yes", "ConnectTimeout=20", "ServerAliveInterval=20")
_SAFE_OPTIONS = ("ControlPath=none", "Compression=no")


def connect(rest: str, safe: bool) -> tuple[Any, str]:
    """For what follows `://` in a URL."""
    authority, _, path = rest.partition("/")
    parts = urlsplit(f"//{authority}")
    options: dict[str, Any] = {"username": parts.username and unquote(parts.username), "skip_instance_cache": safe}
    if parts.password:  # `ssh` takes none.
        system = _WithPassword(parts.hostname, port=parts.port or 22, password=unquote(parts.password), **options)
    else:
        system = _OverSSH(parts.hostname, port=parts.port, safe=safe, **options)
    return system, f"/{path.lstrip('/')}"


class _WithPassword(SFTPFileSystem):  # type: ignore[misc]
    def _connect(self) -> None:
        """fsspec's own would give the password to a host with any key."""
        self.client = paramiko.SSHClient()
        self.client.load_system_host_keys()
        self.client.connect(self.host, timeout=20, **self.ssh_kwargs)
        self.ftp = self.client.open_sftp()


class _Line(socket.socket):
    """As much of a channel as paramiko's client asks for."""

    def get_name(self) -> str:
        return "ssh"

    def recv_ready(self) -> bool:
        return False


class _OverSSH(SFTPFileSystem):  # type: ignore[misc]
    def _connect(self) -> None:
        given = self.ssh_kwargs
        words = ["ssh", *(f"-o{option}" for option in (*_OPTIONS, *(_SAFE_OPTIONS if given["safe"] else ())))]
        words += [f"{flag}{given[key]}" for flag, key in (("-p", "port"), ("-l", "username")) if given[key]]
        ours, theirs = socket.socketpair()
        with theirs:
            self._ssh = subprocess.Popen(
                [*words, "-s", "--", self.host, "sftp"], stdin=theirs.fileno(), stdout=theirs.fileno(), stderr=-1
            )
        line: Any = _Line(fileno=ours.detach())
        try:
            self.ftp = paramiko.SFTPClient(line)
        except (paramiko.SSHException, OSError):
            line.close()
            said = self._ssh.communicate()[1].decode(errors="replace").strip()
            raise ConnectionError(said or f"ssh to {self.host} failed") from None
