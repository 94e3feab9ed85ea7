"""Keeps the allocations of running jobs, and passes a new one to the salloc or srun that waits for it."""

import asyncio
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from covey.executors.command.slurm_script import JobNode
from covey.model.pilots import Allocation
from covey.sites.allocations import find_allocation
from covey.slurm_compat.errors import SlurmError
from covey.slurm_compat.jobs.rows import JobSubmission
from covey.slurm_compat.jobs.table import JobTable
from covey.slurm_compat.server_journal import AllocationOpened, JobNoted, ServerJournal
from covey.slurm_compat.steps.job_allocation import JobAllocation

START_SECONDS = 1.0
"""A job that has nothing to wait for starts within this time."""

_POLL_SECONDS = 0.01


class Allocations:
    """The allocations by job id. A batch job gets one only at its first step, since most jobs have no steps."""

    def __init__(self, jobs: JobTable, journal: ServerJournal) -> None:
        self._jobs = jobs
        self._journal = journal
        self._by_job: dict[int, JobAllocation] = {}
        self._grants: dict[int, asyncio.Future[JobAllocation]] = {}  # for which a salloc or an srun waits
        self._submissions_under_way = 0  # of allocations whose requesters do not know their job's id yet

    def restore(self) -> None:
        """Open the allocations that earlier servers had, with their steps, as far as their attempts still run."""
        for job_id, (opened, steps) in self._journal.allocations.items():
            if opened.attempt != self._jobs.current_attempt(job_id) or not self._journal.seconds_to_rejoin:
                continue
            if opened.caller:
                self._jobs.on_call_from(opened.caller)
            if (submission := self._jobs.submission_of(job_id)) and (nodes := self._jobs.nodes_of(job_id)):
                allocation = self._create(job_id, submission, opened.attempt, nodes)
                for step in steps:
                    allocation.restore_step(step)

    def get(self, job_id: int) -> JobAllocation | None:
        """Return the job's allocation, if one has been opened."""
        return self._by_job.get(job_id)

    async def open(self, job_id: int) -> JobAllocation:
        """Return the allocation of a running job, and make it if need be. Raise SlurmError if the job does not run.

        A job may call before the journal says that it runs, and where. So this waits for a short time, or for as long
        as it takes if the job itself has called.
        """
        deadline = time.monotonic() + START_SECONDS
        while True:
            self._jobs.refresh()
            submission = self._jobs.submission_of(job_id)
            attempt = self._jobs.current_attempt(job_id)
            known = self._by_job.get(job_id)
            if known and known.attempt == attempt:
                return known
            if submission and attempt and (nodes := self._jobs.nodes_of(job_id)):
                self._journal.write(AllocationOpened(job_id, attempt, self._jobs.caller(job_id)))
                return self._create(job_id, submission, attempt, nodes)
            if submission and not attempt:
                raise _cannot_confirm(job_id, "Job/step already completing or completed")
            if time.monotonic() > deadline:
                if not submission:
                    raise _cannot_confirm(job_id, "Invalid job id specified")
                if not self._jobs.caller(job_id):
                    raise _cannot_confirm(job_id, "Job is pending execution")
            await asyncio.sleep(_POLL_SECONDS)

    def _create(
        self, job_id: int, submission: JobSubmission, attempt: int, nodes: list[list[JobNode]]
    ) -> JobAllocation:
        if of_earlier_attempt := self._by_job.get(job_id):
            of_earlier_attempt.close()
        caller = self._jobs.caller(job_id)
        real_allocation = caller.allocation if caller else self._own_real_allocation
        allocation = JobAllocation(job_id, attempt, submission.job, nodes, real_allocation, self._journal)
        self._by_job[job_id] = allocation
        [(block, _)] = self._jobs.blocks((job_id, job_id + 1))
        self._schedule_warning_signal(allocation, block.template.timeout)
        status = 0 if self._jobs.is_released(job_id) else self._journal.status_of(submission.job.call)
        if status is not None:  # An earlier server has died before the holder has heard of that.
            allocation.close(status)
        return allocation

    @cached_property
    def _own_real_allocation(self) -> Allocation | None:
        """The batch system's allocation in which the server itself runs, if any."""
        return find_allocation(os.environ)

    def _schedule_warning_signal(self, allocation: JobAllocation, time_limit: float | None) -> None:
        """Have the job's steps get the signal of `--signal` before the job's time limit."""
        if not allocation.job.warning or not time_limit:
            return
        number, seconds_before = allocation.job.warning
        now = time.time()
        due = (self._jobs.start_time(allocation.job_id) or now) + time_limit - seconds_before
        # A signal that is overdue is for the first step, which has yet to start.
        asyncio.get_running_loop().call_later(max(START_SECONDS, due - now), allocation.signal_steps, number)

    def close_ended(self) -> None:
        """Close and forget the allocations whose attempts are over."""
        for job_id, allocation in list(self._by_job.items()):
            if allocation.attempt != self._jobs.current_attempt(job_id):
                del self._by_job[job_id]
                allocation.close()

    # Reservations, which are what `salloc --no-shell` leaves.

    def idle_reservations(self) -> set[int]:
        """Return the ids of the reservations in which no step runs or waits."""
        return {job_id for job_id, allocation in self._by_job.items() if allocation.is_idle_reservation}

    def release_reservation(self, job_id: int) -> None:
        """End a reservation, in such a way that the run does not count it as a failure."""
        self._jobs.note(JobNoted(job_id, is_released=True))
        self._by_job[job_id].close()

    # Passing a new allocation from its holder to its requester.

    @contextmanager
    def submitting(self) -> Iterator[None]:
        """Mark the time in which an allocation is being submitted. Its holder may call before the root has answered."""
        self._submissions_under_way += 1
        try:
            yield
        finally:
            self._submissions_under_way -= 1

    @contextmanager
    def awaiting_grant(self, job_id: int) -> Iterator[asyncio.Future[JobAllocation]]:
        """Give a future for this job's allocation. Enter this straight after `submitting`, with no await between."""
        self._grants[job_id] = asyncio.Future()
        try:
            yield self._grants[job_id]
        finally:
            del self._grants[job_id]

    async def grant(self, allocation: JobAllocation) -> None:
        """Pass an allocation to the command that waits for it. If that has gone, only a reservation stays open."""
        while allocation.job_id not in self._grants and (
            self._submissions_under_way or self._journal.seconds_to_rejoin
        ):
            await asyncio.sleep(_POLL_SECONDS)
        if allocation.job_id in self._grants:
            self._grants[allocation.job_id].set_result(allocation)
        elif allocation.job.kind == "allocation":
            allocation.close(1)


def _cannot_confirm(job_id: int, cause: str) -> SlurmError:
    return SlurmError(f"Unable to confirm allocation for job {job_id}: {cause}")
