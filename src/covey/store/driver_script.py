"""The files of a run whose driver is a script that covey starts. They are in the run's folder `driver`."""

import os
from contextlib import suppress
from typing import Literal

import msgspec

from covey.store.run_directory import RunDir

VARIABLE = "COVEY_DRIVER"
"""In the script's environment, this has its pid, a colon and the run directory."""

STREAM_FILES = {1: "driver/stdout", 2: "driver/stderr"}
"""What all starts of the script have printed, by stream."""

PLANS_FOLDER = "driver/plans"
"""This exists once the script has planned a Pegasus workflow. See generated_plans.py."""

_SCRIPT_FILE = "driver/script.json"
_STATUS_FILE = "driver/status.json"


class Script(msgspec.Struct, frozen=True):
    """How to start a run's script. It is stored by the names of these fields."""

    argv: list[bytes]  # The script's path, and its arguments.
    cwd: bytes
    retries: int | None = None  # How often it may be started again. None leaves that to runtime/root/script_runner.py.


class ScriptStatus(msgspec.Struct, frozen=True):
    """How the script's latest start stands."""

    state: Literal["running", "done", "failed"]
    pid: int
    detail: str = ""  # How it has failed.


def save_script(run: RunDir, script: Script) -> None:
    os.makedirs(run / "driver", exist_ok=True)
    run.save(_SCRIPT_FILE, script)


def read_script(run: RunDir) -> Script | None:
    return run.load(_SCRIPT_FILE, Script)


def save_status(run: RunDir, status: ScriptStatus) -> None:
    with suppress(OSError):  # If the disk is full, the journal says so.
        run.save(_STATUS_FILE, status)


def read_status(run: RunDir) -> ScriptStatus | None:
    return run.load(_STATUS_FILE, ScriptStatus)


def run_of_this_script() -> RunDir | None:
    """Return the run whose script this process is, if it is one. The script's children are not."""
    pid, _, path = os.environ.get(VARIABLE, "").partition(":")
    return RunDir(path) if pid == str(os.getpid()) else None
