"""A run's jobs in batch systems. A `local` pilot that is added to a live run is a job too: a process of its own."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress

from covey.model.errors import RunError
from covey.model.pilots import BatchJobStatus
from covey.sites import batch_system as systems
from covey.sites import detached
from covey.sites.pilot_spec import read_spec
from covey.store.run_directory import RunDir
from covey.system.log import for_users

_LINES = 8


def job_name(run: RunDir, name: str) -> str:
    return f"covey-{run.secret('name').hex()[:8]}-{name}"


def _is_local(spec: str) -> bool:
    return read_spec(spec).kind == "local"


def submit(spec: str, name: str, words: Sequence[str], log: str, stdin: bytes = b"", after: str | None = None) -> str:
    if _is_local(spec):
        return detached.start(name, words, os.environ, log, after)
    try:
        return systems.submit(spec, name, words, log, after=after, stdin=stdin)
    except RunError:  # With no answer, it may have gone through all the same.
        if job := find(spec, name):
            return job
        raise


def find(spec: str, name: str) -> str | None:
    return detached.find({}, name) if _is_local(spec) else systems.find(spec, name)


def cancel(spec: str, job: str) -> None:
    if _is_local(spec):
        detached.cancel(job)
    else:
        systems.cancel(spec, job)


def poll(jobs: Mapping[str, str]) -> dict[str, BatchJobStatus]:
    local = [job for job, spec in jobs.items() if _is_local(spec)]
    return detached.poll(local) | systems.poll({job: spec for job, spec in jobs.items() if job not in local})


def describe(job: BatchJobStatus, log: str) -> BatchJobStatus:
    """Of a job that has ended, add the exit code and the last lines that it wrote."""
    if job.state != "ended":
        return job
    lines = []
    with suppress(OSError), open(log, "rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - 2000))
        lines = for_users(file.read().decode(errors="replace").splitlines())[-_LINES:]
    code = "" if job.returncode is None else f"exit code {job.returncode}"
    head = ", ".join(filter(None, [job.detail, code])) or "its job has ended"
    if job.returncode and not os.path.exists(log):
        head += f"; it left no log, as happens if the nodes cannot see {os.path.dirname(os.path.dirname(log))}"
    return BatchJobStatus("ended", "\n    | ".join([head, *lines]), job.returncode)
