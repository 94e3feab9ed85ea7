"""What the server writes down for its successor: the facts about jobs and steps that the run's journals do not have.

A server that has died is started again, and every shim then repeats its call. Each call has an id, under which this
file has what was decided for it, so that nothing is done twice. A record is written before any shim hears of it.
"""

import os
import time
from contextlib import suppress

import msgspec

from covey.model.base_struct import Data
from covey.model.running_slurm_job import RunningJob

_REJOIN_SECONDS = 30.0


class _Record(Data, tag=True):
    """One line of the file."""


class JobNoted(_Record):
    """Something has become known of a job. A field that has its default says nothing."""

    job_id: int
    parent: int = 0  # the job that has submitted it
    labels: dict[str, str] | None = None
    is_released: bool = False


class AllocationOpened(_Record):
    """An attempt at a job has come to have steps, or a holder."""

    job_id: int
    attempt: int
    caller: RunningJob | None


class HeldShare(Data):
    """A `StepShare`, with its node given by its place in the job."""

    job_component: int
    node: int
    ranks: list[int]
    cores: list[int]
    gpus: list[int]
    memory: int


class StepCreated(_Record):
    """A step has taken its resources. `srun` is the id of its srun's call, here and in the next two records."""

    srun: str
    job_id: int
    attempt: int
    step_id: int
    name: bytes
    start_time: float
    shares: list[list[HeldShare]]
    overlaps: bool


class TasksClaimed(_Record):
    """A stepd has taken these tasks of a step."""

    srun: str
    stepd: str
    ranks: list[int]


class TaskEnded(_Record):
    """A task of a step has ended."""

    srun: str
    stepd: str
    rank: int
    status: int
    cpu_seconds: float
    peak_memory: int


class CallEnded(_Record):
    """An srun or a salloc is over, with this exit status."""

    call: str
    status: int
    time: float


Record = JobNoted | AllocationOpened | StepCreated | TasksClaimed | TaskEnded | CallEnded


class StepAccount(msgspec.Struct, gc=False):
    """What sacct can tell of a step."""

    id: int
    name: str
    start: float
    nodes: list[tuple[int, int]]  # as in HeldShare
    tasks: int
    cores: int
    end: float | None = None
    status: int | None = None
    cpu_seconds: float = 0
    peak_memory: int = 0


class ServerJournal:
    """Appends this server's records, and tells what is in those of the earlier servers. It also sums up all steps."""

    def __init__(self, path: str, follows_fault: bool) -> None:
        """Only after a fault are there shims that will repeat their calls."""
        self._file = open(path, "a+b", buffering=0)  # noqa: SIM115 (It stays open for as long as the process lives.)
        self._file.seek(0)
        data = self._file.readall()
        self.job_notes: list[JobNoted] = []
        self.allocations: dict[int, tuple[AllocationOpened, list[StepCreated]]] = {}  # the last of each job
        self._progress: dict[str, list[TasksClaimed | TaskEnded]] = {}
        self._statuses: dict[str, int] = {}
        self._accounts: dict[int, list[StepAccount]] = {}  # by job, for its last attempt
        self._open_accounts: dict[str, StepAccount] = {}  # by srun
        decode = msgspec.json.Decoder(Record).decode
        for line in data.splitlines():
            with suppress(msgspec.DecodeError):  # A server has died while it wrote this, so nobody has heard of it.
                self._replay(decode(line))
        self._file.write(b"\n")
        self._rejoin_deadline = time.monotonic() + _REJOIN_SECONDS * follows_fault

    def _replay(self, record: Record) -> None:
        self._account_for(record)
        match record:
            case JobNoted():
                self.job_notes.append(record)
            case AllocationOpened():
                self.allocations[record.job_id] = (record, [])
            case StepCreated() if record.job_id in self.allocations:
                self.allocations[record.job_id][1].append(record)
            case TasksClaimed() | TaskEnded():
                self._progress.setdefault(record.srun, []).append(record)
            case CallEnded():
                self._statuses[record.call] = record.status
                self._progress.pop(record.call, None)

    def write(self, record: Record) -> None:
        self._file.write(msgspec.json.encode(record) + b"\n")
        self._account_for(record)

    def _account_for(self, record: Record) -> None:
        match record:
            case AllocationOpened():
                self._accounts.pop(record.job_id, None)
            case StepCreated():
                shares = [share for component in record.shares for share in component]
                account = self._open_accounts[record.srun] = StepAccount(
                    record.step_id,
                    os.fsdecode(record.name),
                    record.start_time,
                    [(share.job_component, share.node) for share in shares],
                    tasks=sum(len(share.ranks) for share in shares),
                    cores=sum(len(share.cores) for share in shares),
                )
                self._accounts.setdefault(record.job_id, []).append(account)
            case TaskEnded() if record.srun in self._open_accounts:
                account = self._open_accounts[record.srun]
                account.cpu_seconds += record.cpu_seconds
                account.peak_memory = max(account.peak_memory, record.peak_memory)
            case CallEnded() if record.call in self._open_accounts:
                account = self._open_accounts.pop(record.call)
                account.end, account.status = record.time, record.status

    def steps_of(self, job_id: int) -> list[StepAccount]:
        return self._accounts.get(job_id, [])

    def progress_of(self, srun: str) -> list[TasksClaimed | TaskEnded]:
        """Return how far a step had come under the earlier servers."""
        return self._progress.get(srun, [])

    def status_of(self, call: str) -> int | None:
        """Return the exit status of an srun or a salloc, if an earlier server has decided it."""
        return self._statuses.get(call)

    @property
    def seconds_to_rejoin(self) -> float:
        """How much longer the shims of the last server are waited for. Those that stay away have died meanwhile."""
        return max(0.0, self._rejoin_deadline - time.monotonic())
