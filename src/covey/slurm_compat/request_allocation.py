"""Gets and gives back an allocation, for salloc and for an srun that is called outside any job.

An allocation is a job without a script. Its program is the `hold` shim, which calls the server and then does nothing
until it is told to exit. That call is how the server learns that the resources are held: see
commands/allocation_holder.py.
"""

import asyncio
import os
from collections.abc import Sequence
from typing import Any, Literal

from covey.model.slurm_job import SlurmJob
from covey.slurm_compat.errors import SlurmError
from covey.slurm_compat.jobs.table import JobTable
from covey.slurm_compat.parsing.grammar import Options
from covey.slurm_compat.request import Request
from covey.slurm_compat.services import Services
from covey.slurm_compat.steps.allocations import START_SECONDS
from covey.slurm_compat.steps.job_allocation import JobAllocation


async def request_allocation(
    request: Request,
    services: Services,
    components: Sequence[Options],
    kind: Literal["allocation", "reservation"],
    default_name: str,
) -> JobAllocation:
    """Submit the job, and return its allocation once the resources are held.

    The caller must close an "allocation". A "reservation" outlives the command that has asked for it.
    """
    options = components[0]
    job = SlurmJob(kind, os.fsencode(options.get("job-name", default_name)), ())
    with services.allocations.submitting():
        job_id = await services.submitter.submit(request, components, job, [services.folder / "hold"], request.env)
    services.deadlocks.on_awaited(job_id)
    with services.allocations.awaiting_grant(job_id) as granted:
        ended = asyncio.ensure_future(services.root.wait([(job_id, job_id + 1)]))
        try:
            return await _PendingAllocation(job_id, services.jobs, granted, ended).wait(request, options)
        except BaseException:  # This includes the cancellation that follows when the caller goes away.
            services.root.cancel([(job_id, job_id + 1)])
            raise
        finally:
            ended.cancel()


async def relinquish_allocation(services: Services, allocation: JobAllocation, status: int) -> None:
    """End the allocation's job with this exit status, and wait until the job table shows that."""
    allocation.close(status)
    await services.root.wait([(allocation.job_id, allocation.job_id + 1)])


class _PendingAllocation:
    """A submitted allocation, which will either be granted or end without that."""

    def __init__(
        self, job_id: int, jobs: JobTable, granted: asyncio.Future[JobAllocation], ended: asyncio.Future[None]
    ) -> None:
        self._job_id = job_id
        self._jobs = jobs
        self._granted = granted
        self._ended = ended

    async def wait(self, request: Request, options: Options) -> JobAllocation:
        """Return the allocation once it is granted, and meanwhile print what Slurm prints."""
        is_immediate = "immediate" in options and not request.is_repeated  # The holder may not be back yet.
        timeout = max(int(options["immediate"] or 1), 2 * START_SECONDS) if is_immediate else None
        is_queued = options.has_any("begin", "deadline", "dependency", "hold")
        if not is_queued and not timeout:
            is_queued = await self._turns_out_to_queue()
        reports_progress = is_queued and "quiet" not in options
        if reports_progress:  # A script that calls salloc in the background learns the job's id from these lines.
            if request.command == "salloc":
                request.report(f"Pending job allocation {self._job_id}")
            request.report(f"job {self._job_id} queued and waiting for resources")

        await self._is_decided(within=timeout)
        if not self._granted.done():
            raise self._refusal()
        if reports_progress:
            request.report(f"job {self._job_id} has been allocated resources")
        return self._granted.result()

    async def _turns_out_to_queue(self) -> bool:
        """Return whether the job is still pending after the time that a start takes."""
        while not await self._is_decided(within=START_SECONDS):
            self._jobs.refresh()
            if not self._jobs.start_time(self._job_id):
                return True
        return False

    async def _is_decided(self, within: float | None) -> bool:
        outcomes: list[asyncio.Future[Any]] = [self._granted, self._ended]
        done, _ = await asyncio.wait(outcomes, timeout=within, return_when=asyncio.FIRST_COMPLETED)
        return bool(done)

    def _refusal(self) -> SlurmError:
        if not self._ended.done():
            return SlurmError("Unable to allocate resources: Requested nodes are busy")
        message = f"Job allocation {self._job_id} has been revoked"
        failure = next(self._jobs.failures((self._job_id, self._job_id + 1)), None)
        if failure and failure.detail:
            message += f": it {failure.detail}"
        return SlurmError(message)
