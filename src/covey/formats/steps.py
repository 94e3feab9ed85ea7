"""A step of a workflow, as every workflow format describes it once it is read."""

from dataclasses import dataclass

from covey.model.commands import fill
from covey.model.tasks import Command, Pattern, Template


@dataclass
class Step:
    """Tasks with one template. Tasks are numbered from 0 through all the steps of a workflow."""

    name: str
    where: str
    template: Template
    first: int
    rows: list[list[bytes]]  # the values of each task
    inputs: list[Pattern]
    after: list[str]

    @property
    def command(self) -> Command:
        assert isinstance(self.template.work, Command)
        return self.template.work

    def label(self, task: int) -> str:
        return fill(self.command.label, self.rows[task - self.first]).decode(errors="replace")
