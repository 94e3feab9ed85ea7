"""The environment variables by which covey's job scripts and shims tell things to its other processes."""

import os
from collections.abc import Mapping

HOST = "COVEY_HOST"
"""This host's name in its allocation, where SSH has started the process."""

PILOT_ENDS = "COVEY_PILOT_ENDS"
"""When the pilot's walltime is over, counted from before its set-up lines."""

LOGIN_PATH = "COVEY_LOGIN_PATH"
"""PATH before the set-up lines, where a login shell has made the environment anew."""

SHIM_FOLDER = "COVEY_STAND_INS"
"""The folder on the PATH that has covey's own sbatch, srun and the other shims."""


def without_shims(env: Mapping[str, str]) -> dict[str, str]:
    """Return an environment in which the batch system's real programs are found, and not covey's shims."""
    real = dict(env)
    if shims := real.pop(SHIM_FOLDER, None):
        folders = env.get("PATH", os.defpath).split(":")
        real["PATH"] = ":".join(folder for folder in folders if folder != shims)
    return real
