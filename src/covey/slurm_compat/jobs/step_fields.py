"""The fields that sacct prints for a step. Those that a step does not have are its job's."""

from functools import cached_property

from covey.executors.command.slurm_script import JobNode
from covey.slurm_compat.jobs.fields import JobFields
from covey.slurm_compat.jobs.rows import ExitStatus, JobRow
from covey.slurm_compat.jobs.table import JobTable
from covey.slurm_compat.server_journal import StepAccount


class StepFields(JobFields):
    """The fields of one step of the job in `row`."""

    def __init__(self, jobs: JobTable, row: JobRow, time_format: str, step: StepAccount) -> None:
        state = {None: "RUNNING", 0: "COMPLETED"}.get(step.status, "FAILED")
        own_row = row._replace(
            state=state,
            start=step.start,
            end=step.end,
            status=ExitStatus(step.status or 0),
            cpu_seconds=step.cpu_seconds,
            peak_memory=step.peak_memory,
        )
        super().__init__(jobs, own_row, time_format)
        self._step = step
        self.step_tasks = step.tasks
        self.raw_id = f"{self.id}.{step.id}"

    @property
    def label(self) -> str:
        return f"{super().label}.{self._step.id}"

    @property
    def name(self) -> str:
        return self._step.name

    @cached_property
    def nodes(self) -> list[JobNode]:
        components = self._jobs.nodes_of(self.id)
        return [components[component][node] for component, node in self._step.nodes] if components else []

    @property
    def cpus(self) -> int:
        return self._step.cores
