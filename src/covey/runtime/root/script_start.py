"""Becomes a run's script. The arguments are the run directory, the root's pid, the working directory and the argv."""

import os
import sys
from importlib.util import find_spec

from covey.store.driver_script import VARIABLE
from covey.system.processes import die_with_parent


def main() -> None:
    run, root_pid, cwd, *argv = sys.argv[1:]
    die_with_parent()  # Otherwise the next root's script could run beside this one.
    if os.getppid() != int(root_pid):
        sys.exit(1)
    try:
        os.chdir(cwd)
    except OSError as error:
        sys.exit(f"covey: cannot enter {cwd}, where the script is to run: {error.strerror}")
    if find_spec("Pegasus"):
        from covey.runtime.root.pegasus_stand_ins import install

        os.environ["PATH"] = f"{install(run)}:{os.environ.get('PATH', os.defpath)}"
    os.execve(argv[0], argv, {**os.environ, "PWD": cwd, VARIABLE: f"{os.getpid()}:{run}"})
