"""What `covey doctor` runs on the nodes, as tasks."""

import ctypes
import os
import select
import subprocess
import time
from contextlib import ExitStack, suppress
from typing import NamedTuple

from covey.model.nodes import MASKS
from covey.sites import slurm
from covey.sites.variables import JOB

_PATIENCE = 30.0
_DRIVERS = (("libcuda.so.1", "cuInit", "cuDeviceGetCount"), ("libamdhip64.so", "hipInit", "hipGetDeviceCount"))


class Sight(NamedTuple):
    version: str
    sees_run: bool
    sees_folder: bool
    time: float


def look(run: str, folder: str) -> Sight:
    return Sight(version_here(), os.path.exists(f"{run}/run.json"), os.path.isdir(folder), time.time())


def version_here() -> str:
    from importlib.metadata import version
    from platform import python_version

    return f"covey {version('covey')} on Python {python_version()}"


def try_steps() -> str | None:
    """Start two steps on this host, as MPI tasks do. Give what went wrong, or None if this is no Slurm job."""
    allocation = slurm.find_allocation({**os.environ, "SLURM_JOB_ID": os.environ[JOB]}) if JOB in os.environ else None
    if not allocation:
        return None
    [(command, env)] = slurm.launch(allocation, [allocation.hosts[0].name], ["sh", "-c", "echo; cat"])
    with ExitStack() as stack:
        for number in (1, 2):
            step = subprocess.Popen(
                command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
            )
            stack.enter_context(step)
            assert step.stdout
            if not select.select([step.stdout], [], [], _PATIENCE)[0] or not step.stdout.readline():
                step.terminate()
                return step.communicate()[1].strip() or f"step {number} did not start within {_PATIENCE:g} s"
    return ""


def see_gpus() -> tuple[str, int | None]:
    """This task's mask, and the number of devices that the driver shows it, if there is one."""
    mask = next((f"{name}={os.environ[name]}" for name in MASKS.values() if name in os.environ), "")
    for name, start, ask in _DRIVERS:
        with suppress(OSError):
            driver, count = ctypes.CDLL(name), ctypes.c_int()
            if not driver[start](0):
                driver[ask](ctypes.byref(count))
            return mask, count.value
    return mask, None


def gather_hosts() -> tuple[str, list[str]]:
    """The MPI library, and the host of every rank in this one's world."""
    from mpi4py import MPI

    name, version = MPI.get_vendor()
    return f"{name} {'.'.join(map(str, version))}", MPI.COMM_WORLD.allgather(os.uname().nodename)
