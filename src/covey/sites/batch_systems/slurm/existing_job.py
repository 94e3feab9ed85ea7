"""Runs a pilot in a Slurm job that exists already, as `slurm:job=ID` asks.

The pilot is one step of that job, so the job outlasts it. The step's srun is a detached job, which begins as `main`.
"""

import os
import sys
import time

from covey.model.errors import InputError, RunError
from covey.sites.batch_support.client_programs import failure_message, run_client
from covey.sites.batch_support.detached_jobs import start_detached
from covey.sites.batch_support.job_scripts import script_lines
from covey.sites.batch_support.protocol import JobRequest
from covey.sites.batch_systems.slurm.allocation import field, read_allocation
from covey.sites.batch_systems.slurm.jobs import ENDED, NO_SUCH_JOB, status
from covey.sites.batch_systems.slurm.steps import launch, options_without_fabric
from covey.sites.job_environment import outside_job
from covey.system.processes import python_command

_POLL_INTERVAL = 15.0


def start_pilot_step(job: JobRequest) -> str:
    """Start the pilot as soon as the Slurm job runs, and return the id of the detached job."""
    id = job.options["job"]
    _check_is_live(id)
    script = "\n".join(script_lines(job.options, job.argv, login=False))
    return start_detached(job, [*python_command(__name__), id, "/bin/bash", "-c", script], outside_job(os.environ))


def _check_is_live(id: str) -> None:
    done = run_client(["scontrol", "--oneliner", "show", "job", id], os.environ)
    if done.returncode:
        message = f"job {id}: {failure_message(done)}"
        if NO_SUCH_JOB in done.stderr:
            raise InputError(message)
        raise RunError(message)
    state = field(done.stdout, "JobState")
    if state.startswith((*ENDED, "COMPLETING")):
        raise InputError(f"job {id} has ended ({state})")


def main() -> None:
    """Wait for a job to start, and become an srun of a command on its first node."""
    id, *argv = sys.argv[1:]
    try:
        while status([id])[id].state == "queued":
            time.sleep(_POLL_INTERVAL)
    except RunError as error:
        raise SystemExit(f"covey: {error}") from None
    allocation = read_allocation(id, os.environ)
    if not allocation:
        raise SystemExit(f"covey: job {id} is not running")
    [srun] = launch(allocation, [allocation.hosts[0].name], argv, options_without_fabric())
    os.execvpe(srun.argv[0], srun.argv, srun.env)
