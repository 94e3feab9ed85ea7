"""Writes the programs that Pegasus's Python API calls, so that a run's script which uses it reaches the run."""

import os
import shlex

from covey.store.atomic_write import write_atomically
from covey.system.launch_spec import python_command

_PROGRAMS = ("plan", "run", "status", "analyzer", "statistics", "remove", "graphviz", "version")


def install(run: str) -> str:
    """Write the stand-ins for one start of the script, and return their folder. The API needs it to be named `bin`."""
    folder = os.path.join(run, "driver/pegasus/bin")
    os.makedirs(folder, exist_ok=True)
    command = [*python_command("covey.cli.pegasus.stand_ins"), run, os.urandom(8).hex()]
    for name in (*(f"pegasus-{program}" for program in _PROGRAMS), "condor_q"):
        text = f'#!/bin/sh\nexec {shlex.join([*command, name])} "$@"\n'
        write_atomically(os.path.join(folder, name), os.fsencode(text), mode=0o700)
    return folder
