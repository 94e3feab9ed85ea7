"""The resources of one running job, and the steps that hold parts of them.

- The steps of a job never hold more than the job has, except for those with `--overlap`, which hold nothing.
- A step that could never fit is refused at once. One that does not fit now waits, in no particular order.
- A step's resources are free again only when its srun and all its stepds have gone.
"""

import asyncio
import os
import time
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from covey.executors.command.slurm_script import JobNode
from covey.model.pilots import Allocation
from covey.model.slurm_job import SlurmJob
from covey.slurm_compat.errors import SlurmError
from covey.slurm_compat.jobs.resource_request import ResourceRequest
from covey.slurm_compat.request import Request
from covey.slurm_compat.server_journal import CallEnded, HeldShare, ServerJournal, StepCreated
from covey.slurm_compat.steps.placement import FreeResources, StepShare, cannot_create_step, place_step
from covey.slurm_compat.steps.step import Step


class StepComponent(NamedTuple):
    """One part of a step: a program, and what it asks of one of the job's components. Most steps have one."""

    job_component: int
    resources: ResourceRequest
    argv: list[str]


class JobAllocation:
    """What one attempt at a job has been granted.

    `nodes` has a list for each of the job's components. `real_allocation` is the batch system's, in which covey's own
    nodes are, if there is one: srun reaches other hosts through it.
    """

    def __init__(
        self,
        job_id: int,
        attempt: int,
        job: SlurmJob,
        nodes: list[list[JobNode]],
        real_allocation: Allocation | None,
        journal: ServerJournal,
    ) -> None:
        self.job_id = job_id
        self.attempt = attempt
        self.job = job
        self.nodes = nodes
        self.real_allocation = real_allocation
        self._journal = journal
        self._free = self._all_resources()
        self._steps: dict[int, Step] = {}
        self._next_step_id = 0
        self._waiting_steps = 0
        self._changed = asyncio.Event()  # Each change sets this event, and replaces it.
        self._holder: Request | None = None
        self._exit_status: int | None = None  # for the holder, once the allocation is closed

    @property
    def is_hetjob(self) -> bool:
        return len(self.nodes) > 1

    @property
    def is_closed(self) -> bool:
        return self._exit_status is not None

    @property
    def is_idle_reservation(self) -> bool:
        return self.job.kind == "reservation" and not (self._steps or self._waiting_steps or self.is_closed)

    @property
    def steps(self) -> list[Step]:
        return list(self._steps.values())

    def step(self, step_id: int) -> Step | None:
        return self._steps.get(step_id)

    async def create_step(self, srun: Request, name: str, components: Sequence[StepComponent]) -> Step:
        """Wait until the step fits, and return it with its resources taken. A repeated call gets its earlier step."""
        step = next((step for step in self._steps.values() if step.call == srun.id), None)
        if not step and srun.has_begun:
            raise SlurmError(f"its step of job {self.job_id} was given up while covey could not reach it")
        step = step or await self._new_step(srun, name, components)
        step.attach(srun)
        return step

    async def _new_step(self, srun: Request, name: str, components: Sequence[StepComponent]) -> Step:
        # Trying the step on a copy of the whole allocation refuses one that could never fit. It also places one that
        # is to overlap the others.
        free = self._all_resources()
        shares = self._take(components, free)
        overlaps = "overlap" in components[0].resources.options
        if not overlaps:
            free = self._free
            shares = await self._take_when_free(components)
        if self.is_closed:
            raise cannot_create_step(self.job_id, "Job/step already completing or completed")
        places = {source: (group, node) for group, sources in enumerate(free) for node, source in enumerate(sources)}
        held = [
            [HeldShare(*places[each.source], each.ranks, each.cores, each.gpus, each.memory) for each in component]
            for component in shares
        ]
        record = StepCreated(
            srun.id, self.job_id, self.attempt, self._next_step_id, os.fsencode(name), time.time(), held, overlaps
        )
        self._journal.write(record)
        self._next_step_id += 1
        step = self._steps[record.step_id] = Step(record, shares, self._journal)
        return step

    def restore_step(self, record: StepCreated) -> None:
        """Take up a step of an earlier server, unless it is over. It ends if its srun does not call in time."""
        self._next_step_id = record.step_id + 1
        if self._journal.status_of(record.srun) is not None:
            return
        free = self._all_resources() if record.overlaps else self._free
        shares = [
            [
                StepShare(free[each.job_component][each.node], each.ranks, each.cores, each.gpus, each.memory)
                for each in held
            ]
            for held in record.shares
        ]
        step = self._steps[record.step_id] = Step(record, shares, self._journal)
        for share in step.shares:
            share.source.take(share)
        asyncio.get_running_loop().call_later(self._journal.seconds_to_rejoin, self._give_up_absent, step)

    def _give_up_absent(self, step: Step) -> None:
        if step.awaits_srun:
            self.end_step(step, status=1)
        step.forget_absent_stepds()

    def end_step(self, step: Step, status: int) -> None:
        """Note that a step's srun is to exit with this status, or has gone."""
        self._journal.write(CallEnded(step.call, status, time.time()))
        step.on_srun_gone()
        self.free_if_over(step)

    def free_if_over(self, step: Step) -> None:
        """Free a step's resources, if nothing is left of it. Call this when its srun or one of its stepds has gone."""
        if step.is_over and step.id in self._steps:
            del self._steps[step.id]
            _give_back(step.shares)
            self._on_change()

    def signal_steps(self, number: int) -> None:
        for step in self._steps.values():
            step.signal(number)

    def set_holder(self, holder: Request) -> None:
        """Note the program of a job that has no script. The job ends when that program is told to exit."""
        self._holder = holder
        self._on_change()

    def close(self, exit_status: int = 0) -> None:
        """End the steps, and then the holder with this status. Only the first call has any effect."""
        if self.is_closed:
            return
        self._exit_status = exit_status
        for step in self._steps.values():
            step.terminate()
        self._on_change()

    def _all_resources(self) -> list[list[FreeResources]]:
        return [
            [FreeResources(node, component.memory, gpus or 0) for node, gpus in zip_longest(nodes, component.step_gpus)]
            for component, nodes in zip(self.job.parts, self.nodes, strict=True)
        ]

    async def _take_when_free(self, components: Sequence[StepComponent]) -> list[list[StepShare]]:
        """Return the shares of each component once they can be taken, or none if the allocation closes first."""
        self._waiting_steps += 1
        try:
            while not self.is_closed:
                try:
                    return self._take(components, self._free)
                except SlurmError:
                    await self._changed.wait()
            return []
        finally:
            self._waiting_steps -= 1

    def _take(self, components: Sequence[StepComponent], free: list[list[FreeResources]]) -> list[list[StepShare]]:
        """Take the shares of every component from `free`, or take nothing and raise SlurmError."""
        taken: list[list[StepShare]] = []
        try:
            for component in components:
                shares = place_step(component.resources, free[component.job_component], self.job_id)
                for share in shares:
                    share.source.take(share)
                taken.append(shares)
        except SlurmError:
            for shares in taken:
                _give_back(shares)
            raise
        return taken

    def _on_change(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
        if self.is_closed and self._holder and not self._steps:
            self._holder.send("exit", self._exit_status)


def _give_back(shares: list[StepShare]) -> None:
    for share in shares:
        share.source.give_back(share)
