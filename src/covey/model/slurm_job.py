"""A job of covey's Slurm emulation, as it was submitted.

Journals store these as arrays, so keep the order of fields, and add new ones at the end, with defaults.
"""

from typing import Literal

from covey.model.base_struct import Data

Variables = tuple[tuple[bytes, bytes], ...]


class MemberShare(Data):
    """The cores and GPUs that one part of a job has on one member of the task's gang."""

    member: int  # The member's position in the gang.
    cores: int
    gpus: int


class JobPart(Data):
    """The resources of one component of a job. Only a heterogeneous job has more than one."""

    tasks: int = 0  # With 0, the job has not said.
    cpus_per_task: int = 1
    tasks_per_node: int = 0
    memory: int = 0  # Megabytes on each node.
    nodes: int = 1  # With 0, it has as many as it turns out to need.
    shares: tuple[MemberShare, ...] = ()  # With none, it has all that the task has.
    variables: Variables = ()  # The SLURM_* variables that repeat what it asked for.
    # A part that has whole nodes has all their GPUs. Its steps get only those that it asked for on each, if any.
    step_gpus: tuple[int, ...] = ()
    has_derived_tasks: bool = False  # The number of its tasks follows from that of its GPUs.


class JobArray(Data):
    """The indices of a job array.

    Each task's first param is its index. Unless the indices are evenly spaced, its second is its position.
    """

    least: int
    most: int
    step: int
    count: int
    throttle: int = 0  # How many may run at once. With 0, there is no limit.


class SlurmJob(Data):
    """What `sbatch`, `salloc` or `srun` has asked for, beyond the options that every task has."""

    kind: Literal["batch", "allocation", "reservation"]  # The last two only keep resources, for salloc or srun.
    name: bytes
    parts: tuple[JobPart, ...]
    variables: Variables = ()
    # Slurm's filename patterns for stdin, stdout and stderr. Without one, stderr goes where stdout does.
    streams: tuple[bytes, bytes, bytes] = (b"/dev/null", b"/dev/null", b"")
    append: bool = False
    umask: int = 0o22
    array: JobArray | None = None
    uses_node_names: bool = False  # Several nodes are on one host, so they go by covey's names for them.
    warning: tuple[int, int] | None = None  # A signal for its steps, and how many seconds before the limit.
    command: bytes = b""
    comment: bytes = b""
    call: str = ""  # The id of the call that has submitted it, by which a repeat of that call finds it.
    submit_line: bytes = b""
    options: Variables = ()  # Those that listings repeat, and no variable does.

    def position(self, params: list[bytes]) -> int:
        """Return the position in the job's array of the task with these params, or 0 if it is no array."""
        if not self.array:
            return 0
        if len(params) > 1:
            return int(params[1])
        return (int(params[0]) - self.array.least) // self.array.step


def distribute_tasks(tasks: int, capacities: list[int]) -> list[int]:
    """Return how many of a job's tasks each node gets.

    They go in turn to the nodes that have room, where each has room for at least one. Once all are full, all get more.
    """
    counts = [0] * len(capacities)
    every_node = list(range(len(capacities)))
    while tasks:
        with_room = [node for node in every_node if counts[node] < max(capacities[node], 1)]
        for node in (with_room or every_node)[:tasks]:
            counts[node] += 1
            tasks -= 1
    return counts
