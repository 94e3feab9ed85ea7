"""Finds the ways in which a run of Slurm jobs would never end, and breaks each. It runs in the server.

- A script keeps polling for jobs that can never start. Those jobs are cancelled.
- Every running job waits for jobs that it has submitted, and no core is free for them. The running jobs give up their
  cores, and go on running.
- A reservation (`salloc --no-shell`) is idle, and nothing is left that could start a step in it. It is released.

On a real cluster, a person or a time limit would end each of these. The root itself fails the jobs that can never
start, but only once nothing is left that could change that, and a script that still runs could.
"""

import time

from covey.slurm_compat.front_end import FrontEnd
from covey.slurm_compat.jobs.pending_reasons import BEGIN_TIME, DEPENDENCY, DEPENDENCY_NEVER_SATISFIED, RESOURCES
from covey.slurm_compat.jobs.root_client import RootClient
from covey.slurm_compat.jobs.rows import JobRow, spans_of
from covey.slurm_compat.jobs.table import JobTable
from covey.slurm_compat.request import Request
from covey.slurm_compat.steps.allocations import Allocations

_SETTLED_SECONDS = 3.0  # After so long without a change, the pending jobs are not about to start.
_FUTILE_POLL_SECONDS = 10.0  # A script may poll for so long, and so often, for jobs that can never start.
_FUTILE_POLLS = 2


class _Streak:
    """Counts for how long, and how many times in a row, the same state has been seen."""

    def __init__(self) -> None:
        self._state: object = None
        self._since = 0.0
        self.count = 0

    def see(self, state: object) -> None:
        if state != self._state:
            self.restart(state)
        self.count += 1

    def restart(self, state: object) -> None:
        self._state = state
        self._since = time.monotonic()
        self.count = 0

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._since


class DeadlockBreaker:
    """Hears which jobs are waited for, and acts when the run has stood still for long enough."""

    def __init__(self, front_end: FrontEnd, jobs: JobTable, root: RootClient, allocations: Allocations) -> None:
        self._front_end = front_end
        self._jobs = jobs
        self._root = root
        self._allocations = allocations
        self._waiting_parents: set[int] = set()  # jobs that have waited or polled for a job that they have submitted
        self._without_cores: set[int] = set()  # those of them that have given up their cores
        self._standstill = _Streak()
        self._futile_polls = _Streak()

    def on_awaited(self, job_id: int) -> None:
        """Note that the submitter of this job is blocked until the job starts or ends."""
        if parent := self._jobs.parent_of(job_id):
            self._waiting_parents.add(parent)

    def on_polled(self, request: Request, rows: list[JobRow]) -> None:
        """Note that a command has listed these jobs. Cancel those for which it keeps polling in vain."""
        calling_job = request.calling_job
        caller = calling_job.id if calling_job else 0
        if any(self._jobs.parent_of(row.submission.first) == caller for row in rows):
            self._waiting_parents.add(caller)

        doomed = [row for row in rows if row.reason == DEPENDENCY_NEVER_SATISFIED]
        if not doomed or not self._all_wait_for_dependencies(but=caller):
            return
        spans = spans_of(doomed)
        self._futile_polls.see((spans, self._jobs.submitted_count))
        if self._futile_polls.count > _FUTILE_POLLS and self._futile_polls.seconds > _FUTILE_POLL_SECONDS:
            for row in doomed:
                self._front_end.notify(
                    f"job {row.id} is cancelled: it can never start, and a script keeps waiting for it"
                )
            self._root.cancel(spans)

    def _all_wait_for_dependencies(self, but: int) -> bool:
        return all(row.id == but or row.reason in (DEPENDENCY, DEPENDENCY_NEVER_SATISFIED) for row in self._jobs.rows())

    def check(self) -> None:
        """Free the cores of waiting jobs, or release idle reservations, if nothing else can happen. Call this often."""
        self._waiting_parents = {job_id for job_id in self._waiting_parents if self._jobs.current_attempt(job_id)}
        idle = self._allocations.idle_reservations()
        if idle and self._front_end.driver_is_running:
            idle = set()
        if not idle and self._waiting_parents <= self._without_cores:
            return

        others = [row for row in self._jobs.rows() if row.id not in idle]
        running = {row.id for row in others if row.state == "RUNNING"}
        reasons = {row.reason for row in others}
        settled = self._has_settled(running)
        holding_cores = running - self._without_cores
        if settled and holding_cores and RESOURCES in reasons:
            self._front_end.notify(
                "jobs that only wait for jobs of their own lend their cores, since no others are free"
            )
            self._root.release_cores(sorted(holding_cores))
            self._without_cores |= holding_cores
        elif not others or (settled and not running and BEGIN_TIME not in reasons):
            for job_id in idle:
                self._front_end.notify(f"reservation {job_id} is released, since nothing is left that could use it")
                self._allocations.release_reservation(job_id)

    def _has_settled(self, running: set[int]) -> bool:
        """Return whether for some time no job has come, started or ended, and all that run have only waited."""
        state = (self._jobs.submitted_count, self._jobs.ended_count, running)
        if running <= self._waiting_parents:
            self._standstill.see(state)
        else:
            self._standstill.restart(state)
        return self._standstill.seconds > _SETTLED_SECONDS
