"""A Slurm job, as the `job` of a task's command. Journals hold these: add fields at the end, with defaults."""

from typing import Literal

import msgspec

from covey.model.pilots import Allocation
from covey.model.task_spec import Data, GangMember

Variables = tuple[tuple[bytes, bytes], ...]

PRESENT = "COVEY_JOB"
"""The variable that holds a job's `RunningJob`, as JSON."""


class MemberShare(Data):
    """What one part of a job has of one member of the task's team."""

    member: int
    cores: int
    gpus: int


class JobPart(Data):
    """A job has one, unless it is heterogeneous."""

    tasks: int = 0  # 0: the job has not said
    cpus_per_task: int = 1
    tasks_per_node: int = 0
    memory: int = 0  # megabytes on each node
    nodes: int = 1  # 0: as many as it turns out to need
    shares: tuple[MemberShare, ...] = ()  # none: all that the task has
    variables: Variables = ()  # those that repeat what it asked for


class JobArray(Data):
    """A task's first value is its index. Unless the indices are evenly spaced, its second is its position."""

    least: int
    most: int
    step: int
    count: int
    throttle: int = 0


class SlurmJob(Data):
    kind: Literal["batch", "allocation", "reservation"]  # The last two only hold resources, for salloc or srun.
    name: bytes
    parts: tuple[JobPart, ...]
    variables: Variables = ()
    streams: tuple[bytes, bytes, bytes] = (b"/dev/null", b"/dev/null", b"")  # patterns. No error file: the output's.
    append: bool = False
    umask: int = 0o22
    array: JobArray | None = None
    pretended: bool = False  # several nodes are on one host, so they go by covey's names for them
    warning: tuple[int, int] | None = None  # a signal for its steps, and how many seconds before the limit
    command: bytes = b""
    comment: bytes = b""

    def position(self, values: list[bytes]) -> int:
        if not self.array:
            return 0
        return int(values[1]) if len(values) > 1 else (int(values[0]) - self.array.least) // self.array.step


class RunningJob(Data):
    """What a running job knows of itself, and the journals do not."""

    id: int
    attempt: int
    member: GangMember | None  # unless it has a team
    allocation: Allocation | None  # with the job's own hosts only


decode_job = msgspec.msgpack.Decoder(SlurmJob).decode


def deal(tasks: int, rooms: list[int]) -> list[int]:
    """Tasks on each node: one after the other to the nodes that have room, and then to all."""
    counts = [0] * len(rooms)
    while tasks:
        for at in ([at for at, room in enumerate(rooms) if counts[at] < max(room, 1)] or range(len(rooms)))[:tasks]:
            counts[at] += 1
            tasks -= 1
    return counts
