"""The `slurm` folder of a run: the stand-ins, and the scripts as they were when they were submitted."""

import os
import re
import shlex
import sys
from collections.abc import Mapping
from hashlib import sha256
from importlib.machinery import SourceFileLoader
from marshal import dumps

from covey.model.errors import InputError
from covey.sites.variables import STAND_INS
from covey.store.run_directory import RunDir

COMMANDS = ("sbatch", "srun", "squeue", "scancel", "scontrol", "salloc", "sacct")
_OWN = ("hold", "crew")


class ShimFolder:
    def __init__(self, run: RunDir) -> None:
        self.path = run / "slurm"
        self.bin = f"{self.path}/bin"
        self.door = f"covey-slurm-{run.secret('desk').hex()[:24]}"

    def __truediv__(self, name: str) -> str:
        return f"{self.path}/{name}"

    def install(self) -> None:
        if ":" in self.path:
            raise InputError(f"{self.path} cannot be put on the PATH, since it has a colon; name another with --dir")
        for folder in (self.bin, self / "scripts"):
            os.makedirs(folder, exist_ok=True)
        source = os.path.join(os.path.dirname(__file__), "shim", "client.py")
        self.write("standin", dumps(SourceFileLoader("standin", source).get_code("standin")))
        python = os.path.realpath(sys.executable)
        # A #! line is short, and has no quotes.
        plain = re.fullmatch(r"\S{1,120}", python)
        head = f"#!{python} -IS" if plain else f"#!/bin/sh\n'''exec' {shlex.quote(python)} -IS \"$0\" \"$@\" #'''"
        for name in (*COMMANDS, *_OWN):
            lines = [head, "import marshal", f"with open({self / 'standin'!a}, 'rb') as file:"]
            lines += ["    exec(marshal.loads(file.read()))", f"main({name!a}, {self.path!a}, {self.door!a})", ""]
            self.write(name if name in _OWN else f"bin/{name}", os.fsencode("\n".join(lines)))
        # A login shell makes its PATH anew, and then reads the file that BASH_ENV names.
        lines = [
            f"PATH={shlex.quote(self.bin)}:$PATH",
            "BASH_ENV=$COVEY_BASH_ENV",
            '[ -z "$BASH_ENV" ] || . "$BASH_ENV"',
        ]
        self.write("login", os.fsencode("\n".join([*lines, ""])))

    def write(self, name: str, data: bytes) -> str:
        with open(os.open(draft := self / f"{name}.new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o700), "wb") as file:
            file.write(data)
        os.rename(draft, self / name)
        return self / name

    def keep(self, script: bytes) -> str:
        name = f"scripts/{sha256(script).hexdigest()[:24]}"
        return self / name if os.path.exists(self / name) else self.write(name, script)

    def on_path(self, env: Mapping[str, str]) -> dict[str, str]:
        others = [folder for folder in env.get("PATH", os.defpath).split(":") if folder != self.bin]
        return {**env, "PATH": ":".join([self.bin, *others]), STAND_INS: self.bin}
