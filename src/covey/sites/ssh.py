"""Hosts that are reached by SSH, with or without a shared file system."""

import os
import shlex
from collections.abc import Sequence

from covey.model.pilots import Allocation, Host, Options
from covey.sites import detached
from covey.sites.hosts import parse_hosts
from covey.sites.scripts import Launch, exec_line, prelude
from covey.sites.variables import HOST

# ssh takes the first value that it is given for an option, so the user's go before these.
_DEFAULTS = ("BatchMode=yes", "ConnectTimeout=30", "ServerAliveInterval=15", "ServerAliveCountMax=8")


def _command(options: Options, host: str, words: Sequence[str]) -> list[str]:
    lines = [f"export {HOST}={shlex.quote(host)}", f"cd {shlex.quote(os.getcwd())} 2>/dev/null"]
    lines += [*prelude(options, login=True), exec_line(words, options.get("python", ""))]
    shell = ["bash", "-lc"] if options.get("setup") else ["sh", "-c"]  # It takes a login shell to define `module`.
    flags = [*shlex.split(" ".join(options.get("extra", ()))), "-T", *(f"-o{option}" for option in _DEFAULTS)]
    return ["ssh", *flags, "--", host, shlex.join(["exec", *shell, "; ".join(lines)])]


def submit(options: Options, name: str, words: Sequence[str], log: str, after: str | None, stdin: bytes) -> str:
    command = _command(options, parse_hosts(options["hosts"])[0].name, words)
    return detached.start(name, command, os.environ, log, after, stdin)


def allocation_of(options: Options) -> Allocation:
    cores, gpus, memory = map(options.get, ("cores", "gpus", "memory"))
    hosts = tuple(Host(host.name, host.cores or cores, gpus, memory) for host in parse_hosts(options["hosts"]))
    facts = tuple((key, "\n".join(options[key])) for key in ("extra", "setup") if options.get(key))
    return Allocation("ssh", hosts, facts=facts)


def launch(allocation: Allocation, names: Sequence[str], words: Sequence[str], own: str) -> list[Launch]:
    """The caller's own host needs no SSH, and may not even accept it from itself."""
    options: Options = {key: value.split("\n") for key, value in allocation.facts} | {"python": allocation.python}
    return [(list(words) if name == own else _command(options, name, words), dict(os.environ)) for name in names]
