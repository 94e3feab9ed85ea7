"""Pilots, and the allocations that they turn into."""

from typing import Any, Literal

from covey.model.task_spec import Data

Options = dict[str, Any]  # a pilot's, once they have been checked
PilotState = Literal["submitting", "queued", "running", "ended", "failed"]


class PilotTemplate(Data):
    """What one pilot spec can supply. None stands for what is not known until such a pilot has started."""

    spec: str  # complete: it needs no covey.toml
    site: str  # its name in covey.toml, or else its kind
    nodes: int | None = 1
    cores: int | None = None  # of its largest node, as are the next two
    gpus: int | None = None
    memory: int | None = None
    walltime: float | None = None
    min: int = 0  # pilots that are kept, even with nothing to do
    max: int = 1
    idle: float = 60.0  # seconds without work, after which a pilot leaves
    once: bool = False  # it is one allocation that exists already, so none can follow it


class BatchJobStatus(Data):
    """What a batch system says of one of its jobs."""

    state: Literal["queued", "running", "ended"]
    detail: str = ""  # why it waits, or how it ended, in the batch system's words
    returncode: int | None = None


class Host(Data):
    """One node of an allocation. With None, the launcher takes what it finds there."""

    name: str
    cores: int | None = None
    gpus: int | None = None
    memory: int | None = None


class Allocation(Data):
    """The hosts that a process may use, and how to start processes on them."""

    system: str  # "slurm", "pbs", "ssh", or a plug-in's name
    hosts: tuple[Host, ...]
    ends: float | None = None  # Unix seconds
    reserve: int = 0  # cores on each host that are left to the system
    python: str = ""  # on the hosts, if it is not the one that runs this
    facts: tuple[tuple[str, str], ...] = ()  # for its batch system's module alone, such as the job's id


def margin(walltime: float) -> float:
    """The seconds at the end of an allocation that are kept for stopping its tasks and closing its journals."""
    return min(max(walltime / 20, 6.0), 60.0, walltime / 2)


def usable_seconds(walltime: float) -> float:
    return walltime - margin(walltime)
