"""Starts processes on an allocation's hosts by SSH, which is the way for every batch system that has no other."""

import os
import shlex
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from covey.model.pilots import Allocation, Host, Options
from covey.sites.batch_support.client_programs import extra_arguments
from covey.sites.batch_support.job_scripts import script_lines
from covey.sites.variable_names import HOST
from covey.system.ssh_tunnel import SSH_OPTIONS

# Every host needs these keys of the pilot, so the allocation keeps them among its facts.
_KEPT_KEYS = ("extra", "setup")


class Launch(NamedTuple):
    """A command that starts a process on one or more hosts."""

    argv: list[str]
    env: dict[str, str]


def allocation_over_ssh(hosts: Iterable[Host], options: Options) -> Allocation:
    """Return an allocation that is only a list of hosts. The pilot's options say what the list does not."""
    sized = [
        Host(host.name, host.cores or options.get("cores"), options.get("gpus"), options.get("memory"))
        for host in hosts
    ]
    facts = [(key, "\n".join(options[key])) for key in _KEPT_KEYS if options.get(key)]
    return Allocation("ssh", tuple(sized), facts=tuple(facts))


def launch_over_ssh(allocation: Allocation, hosts: Sequence[str], argv: Sequence[str], own_host: str) -> list[Launch]:
    """Return one command for each host. The caller's own host needs no SSH, and may not even accept it from itself."""
    options = _options_of(allocation)
    launches = []
    for host in hosts:
        command = list(argv) if host == own_host else ssh_command(options, host, argv)
        launches.append(Launch(command, dict(os.environ)))
    return launches


def terminal_over_ssh(allocation: Allocation, host: str, argv: Sequence[str], interactive: bool) -> Launch:
    return Launch(ssh_command(_options_of(allocation), host, argv, interactive), dict(os.environ))


def on_login_node(via: str, launch: Launch, interactive: bool) -> Launch:
    """Return a command that runs another on a login node, with the variables that it adds to this process's."""
    added = [f"{name}={value}" for name, value in launch.env.items() if os.environ.get(name) != value]
    shell = shlex.join(["exec", "bash", "-lc", shlex.join(["exec", "env", *added, *launch.argv])])
    return Launch(["ssh", "-t" if interactive else "-T", *SSH_OPTIONS, "--", via, shell], dict(os.environ))


def _options_of(allocation: Allocation) -> Options:
    options: Options = {key: value.split("\n") for key, value in allocation.facts if key in _KEPT_KEYS}
    return options | {"python": allocation.python}


def ssh_command(options: Options, host: str, argv: Sequence[str], interactive: bool = False) -> list[str]:
    """Return the command that runs the pilot's set-up lines and then `argv` on a host, in this directory if it can."""
    lines = [f"export {HOST}={shlex.quote(host)}", f"cd {shlex.quote(os.getcwd())} 2>/dev/null"]
    lines += script_lines(options, argv, login=True)
    shell = ["bash", "-lc"] if options.get("setup") else ["sh", "-c"]  # It takes a login shell to define `module`.
    flags = [*extra_arguments(options), "-t" if interactive else "-T", *SSH_OPTIONS]
    return ["ssh", *flags, "--", host, shlex.join(["exec", *shell, "; ".join(lines)])]
