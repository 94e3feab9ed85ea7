"""What a task is. These structures are stored in journals: add fields at the end, with defaults.

Whatever reaches the operating system (arguments, paths, the environment) is bytes.
"""

from typing import Literal, dataclass_transform

from msgspec import Struct

from covey.model import limits
from covey.stored import stored_name

GPU = 1000
"""GPUs are counted in thousandths, so that fractions add up exactly."""

COPIES = 1 << 62
"""The copies of replicated tasks have ids from here up. Users never see them."""

Span = tuple[int, int]
"""Task ids from the first number up to, and without, the second."""

Pattern = tuple[bytes | int, ...]
"""Literal text, mixed with positions in a task's list of values."""

Outcome = Literal["done", "failed", "cancelled"]
"""How a task can end."""

Cause = Literal[
    "exception",
    "exit",
    "crash",
    "timeout",
    "memory",
    "stalled",
    "lost",
    "dependency",
    "unfit",
    "output",
    "cancelled",
    "halted",
]


@dataclass_transform(frozen_default=True)  # Type checkers do not know that msgspec passes `frozen` on.
class Data(Struct, array_like=True, omit_defaults=True, frozen=True, gc=False):
    """Immutable, free of cycles, and encoded as an array."""


@stored_name
class Needs(Data, cache_hash=True):
    """A resource shape. Cores, GPUs and memory are per rank."""

    cores: int = 1
    gpus: int = 0
    memory: int = 0
    ranks: int = 0  # 0: not an MPI task
    nodes: int = 0  # whole nodes; 0: share one
    resources: tuple[tuple[str, int], ...] = ()  # counted over the whole run
    avoid: tuple[str, ...] = ()  # nodes where an attempt has failed
    site: str = ""
    spread: bool = False  # book the ranks without whole nodes, and run the task once, with no MPI
    seconds: float = 0  # of its allocation's time. Set once a launcher has refused it for lack of that.
    parts: tuple["Needs", ...] = ()  # with `spread`, in place of the amounts above: each on so many `nodes` of its own
    only: tuple[str, ...] = ()  # the nodes that it may use, if not all


class Function(Data, tag="function"):
    """A pickled callable. A task's argument is its pickled call, or else its index is the sole argument."""

    code: bytes
    name: str
    path: tuple[bytes, ...] = ()  # what the submitter has added to sys.path since its context was taken
    files: bytes = b""  # of a task that has some: its encoded Setting and Run (see chores.py)


@stored_name
class Command(Data, tag="command"):
    """A program to run. A task's argument is a MessagePack list of values, or else its index is the one value.

    With no `words`, the values are the program's arguments as they stand.
    """

    words: tuple[Pattern, ...] = ()
    exports: tuple[tuple[bytes, Pattern], ...] = ()  # variables that differ from task to task
    label: Pattern = ()  # what to call a task: its name or its command line, as the user wrote it
    cwd: Pattern = ()  # relative to the template's
    setting: bytes = b""  # of a task that has files; its last value is then its chores (see chores.py)
    job: bytes = b""  # of a Slurm script (see jobs.py)


class Context(Data):
    """Where a submitter stood. Sent once to each node, and named by `key` from then on."""

    key: str
    cwd: bytes
    env: dict[bytes, bytes]
    path: tuple[bytes, ...] = ()
    initializer: bytes | None = None
    python: str = ""  # the version that has pickled its functions


ConditionKind = Literal["after", "afterany", "afterok", "afternotok", "aftercorr", "singleton"]


@stored_name
class Condition(Data):
    """A dependency of one of Slurm's kinds. Ids may be negative, as in `Submission`."""

    kind: ConditionKind
    first: int = 0
    count: int = 0
    delay: float = 0  # after: seconds from when they have all started
    pairs: tuple[tuple[int, int, int], ...] = ()  # aftercorr: a position among its own tasks, one among these, a count
    origin: int = 0  # aftercorr: the id at its own position 0. A client sends a negative number, one for each series.


Clauses = tuple[tuple[Condition, ...], ...]
"""Each must hold, and does if any of its conditions is met."""


@stored_name
class When(Data):
    """When tasks may run. A time of 0 is none."""

    clauses: Clauses = ()
    begin: float = 0
    deadline: float = 0
    held: bool = False
    patient: bool = False  # if the clauses cannot be met, it waits for others instead of failing


class WhenUpdate(Data):
    """New values for the fields of a `When`."""

    clauses: Clauses | None = None
    begin: float | None = None
    deadline: float | None = None
    held: bool | None = None


class Forecast(Data):
    """What those above a task have worked out about it, in a run with an order policy."""

    tail: float = 0.0  # seconds of the longest chain of tasks that wait for it
    seconds: float | None = None  # its own, as learned
    width: int = 3  # of the name under which that was learned; see core/policy/learned_durations.py


@stored_name
class Replication(Data):
    """How a task is replicated, and whether it is a group of processes."""

    replicas: int = 1
    quorum: int = 1
    spares: int = 0
    threshold: float = 0  # of a host's score, below which it gets no copy
    size: int = 0  # of the group; 0: none

    def why_not(self, needs: Needs) -> str | None:
        if self.quorum > self.replicas:
            return f"quorum={self.quorum} needs as many replicas, and it has replicas={self.replicas}"
        if self.spares and not self.size:
            return "spares are for the processes of a group; give its size"
        if needs.nodes or needs.spread or (needs.ranks and self.size):
            return "a copy runs on a part of one node, so it cannot have nodes, nor ranks in a group"
        if (count := self.size * self.replicas + self.spares) > limits.GROUP_COPIES:
            return f"{count:,} copies are too many for one group; the limit is {limits.GROUP_COPIES:,}"
        return None


class CopyOf(Data):
    """Of a copy."""

    id: int
    crowded: bool = False  # its group has more processes than the run has cores


@stored_name
class Template(Data):
    """All that the tasks of a block have in common."""

    work: Function | Command = Command()
    context: str = ""
    needs: Needs = Needs()
    collect: bool = False  # a client waits for each result
    priority: float = 0
    level: int = 0  # how many tasks deep it was submitted
    retries: int = 0
    timeout: float | None = None
    stall: float | None = None
    estimate: float | None = None
    name: str | None = None
    tags: tuple[str, ...] = ()
    env: tuple[tuple[bytes, bytes | None], ...] = ()  # over the context's; None unsets
    cwd: bytes | None = None  # relative to the context's
    executor: Literal["process", "thread"] = "process"
    cautious: bool = False  # a failure may halt its siblings, so launchers wait for the root's verdict
    signal: tuple[int, float] | None = None  # which warns it, and how many seconds before its time is up
    when: When | None = None
    forecast: Forecast | None = None
    reused: bool = False  # an earlier run did the work; if it is collected, a task's argument is its result
    copies: Replication | None = None
    origin: CopyOf | None = None
    plain: Literal["", "try", "only"] = ""  # whether a function's result is encoded as plain data
    ambient: tuple[bytes, ...] = ()  # the names in `env` that are the submitter's own, and no option of the task

    @property
    def expected(self) -> float | None:
        """Seconds, as stated or as learned."""
        return self.estimate or (self.forecast.seconds if self.forecast else None)

    @property
    def job(self) -> bytes:
        """Empty, unless the work is a Slurm script."""
        return self.work.job if isinstance(self.work, Command) else b""

    @property
    def least_seconds(self) -> float:
        """The time that must be left for it to start. One that takes a warning can go on in the next allocation."""
        return self.signal[1] + 1 if self.signal else self.estimate or 0


class GangMember(Data):
    """One node's part in a task that has several nodes, or whole ones."""

    node: str
    host: str
    ranks: int  # 0 if the task is no MPI program
    cores: int
    cpus: tuple[int, ...] = ()  # rank after rank; empty if tasks are not pinned there
    gpus: tuple[str, ...] = ()  # rank after rank, each as the mask names it
    vendor: Literal["", "nvidia", "amd", "intel"] = ""


class GangPlacement(Data):
    owner: str  # the manager that has put it together
    members: tuple[GangMember, ...]  # the task starts on the first


class Block(Data):
    """Tasks with consecutive ids and one template."""

    template: Template
    first: int
    count: int
    args: list[bytes] | None = None  # one per task
    index: tuple[int, int] | None = None  # in place of args: the first task's index, and the step
    epoch: int = 0  # grows each time that the root hands these tasks out anew
    attempt: int = 1
    inputs: list[bytes] | None = None  # results of the tasks that these depend on
    team: GangPlacement | None = None  # of a block with one task

    @property
    def end(self) -> int:
        return self.first + self.count

    def part(self, first: int, end: int) -> "Block":
        if end - first == self.count:
            return self
        skip = first - self.first
        args = self.args and self.args[skip : end - self.first]
        index = self.index and (self.index[0] + skip * self.index[1], self.index[1])
        return Block(self.template, first, end - first, args, index, self.epoch, self.attempt, self.inputs)


class Submission(Data):
    """Tasks as they are submitted, before the root has given them ids.

    A negative id counts the submitter's own tasks: -1 is the first that it ever submitted.
    """

    template: Template
    count: int
    args: list[bytes] | None = None
    index: tuple[int, int] | None = None
    after: tuple[tuple[int, int], ...] = ()  # (first id, count) of tasks that must succeed first
    inputs: tuple[tuple[int, bytes | None], ...] = ()  # (id, its result if the submitter has it already)


class Failure(Data):
    """Why an attempt, or a task that never had one, did not succeed."""

    cause: Cause
    detail: str = ""
    returncode: int | None = None
    exception: bytes | None = None  # pickled
    stderr: bytes = b""  # its last lines
    node: str = ""
    shared: bool = False  # other tasks ran in the same process, so the blame is not known
