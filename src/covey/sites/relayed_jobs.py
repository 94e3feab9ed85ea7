"""Submits and cancels jobs from a compute node that may not, by SSH to a host that may and that shares its files."""

import json
import os
import sys

from covey.model.errors import InputError, RunError
from covey.sites import batch_jobs
from covey.sites.batch_support.client_programs import Unavailable, failure_message, run_client
from covey.sites.batch_support.ssh_launch import ssh_command
from covey.sites.job_environment import outside_job
from covey.system.processes import python_command


def call_on(host: str, function: str, *arguments: object) -> str:
    """Call a function of `batch_jobs` with this environment, on a host or else here. Return its result as text."""
    if not host:
        return getattr(batch_jobs, function)(*arguments) or ""
    request = json.dumps([function, arguments, outside_job(os.environ)])
    done = run_client(ssh_command({}, host, python_command(__name__)), os.environ, request)
    if done.returncode:
        error_type = Unavailable if done.returncode == os.EX_TEMPFAIL else InputError
        raise error_type(f"on {host}: {failure_message(done)}")
    return done.stdout.rpartition("\n")[2]  # A shell's start-up files may have printed something first.


def main() -> None:
    function, arguments, env = json.load(sys.stdin)
    os.environ.update(env)
    try:
        print("\n", getattr(batch_jobs, function)(*arguments) or "", sep="", end="")
    except (InputError, RunError) as error:
        print(error, file=sys.stderr)
        sys.exit(os.EX_TEMPFAIL if isinstance(error, Unavailable) else 1)
