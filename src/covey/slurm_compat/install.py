"""Writes the `slurm` folder of a run directory, which holds the shims and the submitted scripts.

    bin/       a shim for each of Slurm's commands; this folder goes first on the PATH
    scripts/   each batch script as it was when it was submitted, in a folder of its own
    hold       the shim that is the program of an allocation, which has no script
    stepd      the shim that starts a step's tasks
    shim       the compiled code that all shims run
    login      what a login shell reads to get `bin` back on its PATH
    open       for how many seconds a shim should wait for a server; it is removed when the run ends
    driver     the process of `covey sbatch`, while its command runs
    state      the server's own journal
    gateway    the addresses at which proxies reach the server

Journals hold paths to the first three and to `login`, so those names must stay.
"""

import marshal
import os
import re
import shlex
import socket
import sys
import time
from collections.abc import Mapping
from hashlib import sha256
from importlib.machinery import SourceFileLoader

from covey.model.errors import InputError
from covey.sites.variable_names import SHIM_FOLDER
from covey.store.atomic_write import write_atomically
from covey.store.run_directory import RunDir

SLURM_COMMANDS = ("sbatch", "srun", "squeue", "scancel", "scontrol", "salloc", "sacct", "sinfo", "sacctmgr", "sshare")
_INTERNAL_COMMANDS = ("hold", "stepd")

_SHIM = """\
{interpreter_line}
import marshal
with open({code!a}, 'rb') as file:
    exec(marshal.loads(file.read()))
main({command!a}, {folder!a}, {socket_name!a})
"""

# A login shell makes its PATH anew, and then reads the file that BASH_ENV names.
_LOGIN = """\
PATH={bin}:$PATH
BASH_ENV=$COVEY_BASH_ENV
[ -z "$BASH_ENV" ] || . "$BASH_ENV"
"""


class ShimFolder:
    """The `slurm` folder of one run. `folder / name` is the path of a file in it."""

    def __init__(self, run: RunDir) -> None:
        self.path = run / "slurm"
        self.bin = f"{self.path}/bin"
        # The server's socket is in Linux's abstract namespace. The label of the secret is stored, and must stay.
        self.socket_name = f"covey-slurm-{run.secret('desk').hex()[:24]}"

    def __truediv__(self, name: str) -> str:
        return f"{self.path}/{name}"

    def install(self) -> None:
        """Write the shims for the Python and the covey that run this, over any that are there."""
        if ":" in self.path:
            raise InputError(f"{self.path} cannot be put on the PATH, since it has a colon; name another with --dir")
        os.makedirs(self.bin, exist_ok=True)
        os.makedirs(self / "scripts", exist_ok=True)
        source = os.path.join(os.path.dirname(__file__), "shim", "client.py")
        self.write("shim", marshal.dumps(SourceFileLoader("shim", source).get_code("shim")))
        for command in (*SLURM_COMMANDS, *_INTERNAL_COMMANDS):
            write_atomically(self.shim_path(command), self._shim_for(command), mode=0o700)
        self.write("login", os.fsencode(_LOGIN.format(bin=shlex.quote(self.bin))))

    def shim_path(self, command: str) -> str:
        return self / command if command in _INTERNAL_COMMANDS else f"{self.bin}/{command}"

    def _shim_for(self, command: str) -> bytes:
        text = _SHIM.format(
            interpreter_line=_interpreter_line(),
            code=self / "shim",
            command=command,
            folder=self.path,
            socket_name=self.socket_name,
        )
        return os.fsencode(text)

    def write(self, name: str, data: bytes) -> None:
        """Write an executable file, so that no reader ever sees a part of it."""
        write_atomically(self / name, data, mode=0o700)

    def claim_socket(self) -> socket.socket:
        """Return the socket to which this host's shims connect. Wait while another server or proxy has it."""
        listener = socket.socket(socket.AF_UNIX)
        while True:
            try:
                listener.bind("\0" + self.socket_name)
            except OSError:
                time.sleep(0.25)
            else:
                return listener

    def store_script(self, script: bytes) -> str:
        """Keep a copy of a batch script, and return the copy's path. Equal scripts share one copy."""
        # Some scripts tell by the name in $0 that Slurm runs them.
        name = f"scripts/job-{sha256(script).hexdigest()[:24]}/slurm_script"
        if not os.path.exists(self / name):
            os.makedirs(os.path.dirname(self / name), exist_ok=True)
            self.write(name, script)
        return self / name

    def on_path(self, env: Mapping[str, str]) -> dict[str, str]:
        """Return the environment with the shims first on its PATH."""
        others = [folder for folder in env.get("PATH", os.defpath).split(":") if folder != self.bin]
        return {**env, "PATH": ":".join([self.bin, *others]), SHIM_FOLDER: self.bin}


def _interpreter_line() -> str:
    """Return the start of a script that runs under this Python, without site-packages or the PYTHON* variables."""
    python = os.path.realpath(sys.executable)
    if re.fullmatch(r"\S{1,120}", python):
        return f"#!{python} -IS"
    # A #! line must be short, and cannot quote a blank. What follows is a command for sh, and a string for Python.
    return f"#!/bin/sh\n'''exec' {shlex.quote(python)} -IS \"$0\" \"$@\" #'''"
