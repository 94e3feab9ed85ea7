"""The desk's account of the steps in a job: what they hold, who runs their tasks, and how those end.

- Steps that do not overlap never hold more than the job does. One that does not fit now waits.
- A step lasts as long as its srun's line. When that goes, or the job does, its crews are told to kill their tasks.
"""

import asyncio
import signal
import time
from collections.abc import Sequence
from typing import NamedTuple

from covey.executors.command.slurm_script import JobNode, SlurmScriptLauncher
from covey.model.pilots import Allocation
from covey.model.slurm_job import SlurmJob
from covey.sites.hosts import compress
from covey.slurm_compat.errors import SlurmError
from covey.slurm_compat.jobs.resources import ResourceRequest
from covey.slurm_compat.request import Request
from covey.slurm_compat.steps.placement import FreeResources, StepShare, lay_out

_GRACE = SlurmScriptLauncher.grace - 0.5  # so that a step ends before its job is killed


class StepTask(NamedTuple):
    rank: int
    seat: JobNode
    words: list[str]
    env: dict[str, str]  # over the step's
    cpus: tuple[int, ...]
    streams: list[bytes | None]  # files of its own; None for srun's streams


class Step:
    def __init__(self, number: int, call: Request, name: str, slices: list[StepShare]) -> None:
        self.number, self.call, self.name, self.slices = number, call, name, slices
        self.start = time.time()
        self.env: dict[str, str] = {}
        self.tasks: list[StepTask] = []
        self.settings: dict[str, object] = {}  # for crew.py
        self.kill_on_failure = False
        self.linger = 0  # seconds that the other tasks get once the first has ended; 0 is for ever
        self.unclaimed: dict[int, StepTask] = {}
        self.truncated: set[bytes] = set()
        self.crews: set[Request] = set()
        self.hungry: set[Request] = set()  # those that can take more input
        self.statuses: dict[int, int] = {}
        self.ended = False  # it has been told to
        self.left = False  # its srun has gone

    def signal(self, number: int) -> None:
        self.ended |= number in (signal.SIGTERM, signal.SIGKILL)
        for crew in self.crews:
            crew.send("signal", int(number))

    def end(self) -> None:
        self.signal(signal.SIGTERM)
        asyncio.get_running_loop().call_later(_GRACE, self.signal, signal.SIGKILL)

    def feed(self) -> None:
        """Ask srun for more input, once every task is there to get it."""
        if not self.unclaimed and self.crews and self.crews <= self.hungry:
            self.hungry.clear()
            self.call.send("more")

    def task_ended(self, task: StepTask, status: int) -> None:
        if not self.statuses and self.linger:
            asyncio.get_running_loop().call_later(self.linger, self.signal, signal.SIGKILL)
        self.statuses[task.rank] = status if status >= 0 else 128 - status
        if status:
            how = f"Exited with exit code {status}" if status > 0 else signal.strsignal(-status)
            self.call.say(f"error: {task.seat.name}: task {task.rank}: {how}")
            if self.kill_on_failure and not self.ended:
                self.end()

    @property
    def nodes(self) -> str:
        return compress(dict.fromkeys(each.room.seat.name for each in self.slices))


class JobAllocation:
    """One attempt at a job."""

    def __init__(
        self, id: int, attempt: int, job: SlurmJob, seats: list[list[JobNode]], allocation: Allocation | None
    ) -> None:
        self.id, self.attempt, self.job, self.seats, self.allocation = id, attempt, job, seats, allocation
        self.steps: dict[int, Step] = {}
        self.holder: Request | None = None  # the process that keeps an allocation
        self.closed = False
        self._status = 0
        self._rooms = [self._empty(number) for number in range(len(seats))]
        self._begun = self._waiting = 0
        self._change = asyncio.Event()

    def _empty(self, part: int) -> list[FreeResources]:
        return [FreeResources(seat, self.job.parts[part]) for seat in self.seats[part]]

    @property
    def is_idle(self) -> bool:
        return self.job.kind == "reservation" and not (self.steps or self._waiting or self.closed)

    async def begin(
        self, call: Request, name: str, asks: Sequence[tuple[int, ResourceRequest]]
    ) -> tuple[Step, list[list[StepShare]]]:
        """Wait for room in these parts of the job. Gives the slices of each."""
        overlaps = "overlap" in asks[0][1].options
        layouts = _book(self.id, asks, [self._empty(number) for number in range(len(self.seats))])
        self._waiting += 1
        try:
            while not overlaps and not self.closed:
                try:
                    layouts = _book(self.id, asks, self._rooms)
                    break
                except SlurmError:
                    await self._change.wait()
        finally:
            self._waiting -= 1
        if self.closed:
            raise SlurmError(f"Unable to create step for job {self.id}: Job/step already completing or completed")
        step = self.steps[self._begun] = Step(self._begun, call, name, [each for part in layouts for each in part])
        self._begun += 1
        return step, layouts

    def finish(self, step: Step) -> None:
        """Its srun has gone. What it holds is free once its crews have too."""
        step.signal(signal.SIGKILL)
        step.unclaimed.clear()
        if not step.crews and step.number in self.steps:
            del self.steps[step.number]
            for each in step.slices:
                each.give_back()
            self._changed()

    def signal(self, number: int) -> None:
        for step in self.steps.values():
            step.signal(number)

    def close(self, status: int = 0) -> None:
        """End the steps, and then the holder with this status."""
        if not self.closed:
            self.closed, self._status = True, status
            for step in self.steps.values():
                step.end()
            self._changed()

    def _changed(self) -> None:
        self._change.set()
        self._change = asyncio.Event()
        if self.closed and self.holder and not self.steps:
            self.holder.send("exit", self._status)


def _book(
    job: int, asks: Sequence[tuple[int, ResourceRequest]], rooms: list[list[FreeResources]]
) -> list[list[StepShare]]:
    """All or nothing."""
    layouts: list[list[StepShare]] = []
    try:
        for part, ask in asks:
            layouts.append(lay_out(ask, rooms[part], job))
            for each in layouts[-1]:
                each.take()
    except SlurmError:
        for each in (each for layout in layouts for each in layout):
            each.give_back()
        raise
    return layouts
