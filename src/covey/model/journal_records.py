"""What journals hold, as docs/journal.md describes it. Add fields at the end, with defaults."""

from typing import Literal

from msgspec import Struct

from covey.model.dataspace_calls import CallPosition, DataspaceCall
from covey.model.nodes import Capacity, TreeSpec
from covey.model.pilots import PilotState, PilotTemplate
from covey.model.task_spec import Condition, Context, Data, Failure, GangMember, Needs, Outcome, Submission, WhenUpdate
from covey.model.value_refs import CommandValue as CommandValue  # TRANSITIONAL
from covey.model.value_refs import result_of

BY_ID, COMMAND, STORED, GATHERED, PLAIN, by_id = b"#", b"!", b"@", b"*", b"=", result_of  # TRANSITIONAL

Usage = tuple[float, int]
"""An attempt's CPU seconds, and the peak resident bytes of its largest process, or 0 if that is not known."""


class PolicySpec(Struct, frozen=True):
    """A run's routing or order policies, from the root down. See runtime/policy_loader.py."""

    text: str  # as the user named them
    code: bytes  # their pickled list
    path: tuple[bytes, ...] = ()  # where the user's modules are found
    history: bytes = b""  # an earlier run's directory, to learn durations from
    pulls: bool = False  # some level pulls
    python: str = ""  # the version that has pickled them, unless all are built in


class TreeConfig(Data):
    """How a root runs."""

    plan: TreeSpec
    depth: int
    resources: tuple[tuple[str, int], ...] = ()
    lost_after: float = 30.0  # seconds of silence, after which a node is given up
    grace: float = 600.0  # seconds for which a node works on without a parent
    offers: tuple[PilotTemplate, ...] = ()
    chain: PilotTemplate | None = None  # of the allocations in which the root itself runs, one after the other
    rescue: bool = True  # a resumed run tries failed tasks again
    pulled: bool = False  # the root keeps tasks back for pilots, so managers ask for more as launchers do
    routing: PolicySpec | None = None  # None: the default
    order: PolicySpec | None = None
    invites: bool = False  # it has tickets, so volunteers may come
    joinable: Capacity | None = None  # The largest node that may join by itself, with a ticket.

    @property
    def beat(self) -> float:
        return min(1.0, self.lost_after / 10)


RunState = Literal["running", "done", "failed", "stopped"]


class RunCounts(Data):
    state: RunState = "running"
    waiting: int = 0
    running: int = 0
    done: int = 0
    failed: int = 0
    cancelled: int = 0
    reused: int = 0


# In every journal.


class Clock(Data, tag="clock"):
    """Its writer lived at this time, and wrote the records that follow within a tenth of a second of it."""

    time: float
    capacity: Capacity | None = None  # in a launcher's first record


# In the root's journal.


class ContextDefined(Data, tag="defined"):
    context: Context


class Submitted(Data, tag="submitted"):
    first: int
    epoch: int
    tasks: list[Submission]  # every id in them is absolute
    max_failures: int = 0


class Requeued(Data, tag="requeued"):
    """These tasks wait again, even if they had ended. Outcomes from their earlier epochs are stale."""

    first: int
    end: int
    epoch: int
    attempt: int
    needs: Needs


class Updated(Data, tag="updated"):
    """These tasks, which had not started, wait for something else now."""

    first: int
    end: int
    change: WhenUpdate
    timed: Condition | None = None  # An `after` condition whose `due` time is now known. `change` is then empty.


class Ended(Data, tag="ended"):
    """The one accepted outcome. The result is in the Finished record that has the same id and epoch."""

    first: int
    end: int
    epoch: int
    failure: Failure | None = None


class PilotTemplateChanged(Data, tag="offered"):
    """A kind of pilot was added to the live run. With `instead`, pilots were cancelled, and this is what is left."""

    offer: PilotTemplate
    instead: bool = False


class PilotStateChanged(Data, tag="piloted"):
    """A pilot's new state."""

    name: str
    spec: str
    site: str
    state: PilotState
    job: str = ""
    detail: str = ""

    def describe(self) -> dict[str, str]:
        job = self.job.partition(" ")[0]  # What follows is for finding a job that no batch system keeps.
        return dict(name=self.name, site=self.site, state=self.state, job=job, detail=self.detail, spec=self.spec)  # noqa: C408


class CopyPlaced(Data, tag="copied"):
    """A task has a new copy, or a spare has got a rank."""

    copy: int
    epoch: int
    id: int
    rank: int  # -1 for a spare
    node: str
    time: float
    crowded: bool = False


class CopyEnded(Data, tag="retired"):
    """A copy has ended or been dropped. Its value or failure is here if that counts."""

    copy: int
    value: bytes | None = None
    failure: Failure | None = None
    note: str = ""  # how it diverged


class DataspaceCallApplied(Data, tag="called"):
    """A process's next call has taken effect."""

    id: int
    rank: int
    era: int
    call: DataspaceCall
    expired: bool = False


class CheckpointSaved(Data, tag="saved"):
    id: int
    position: CallPosition
    state: bytes


class ReplicaResultChosen(Data, tag="chosen"):
    """Stands for the Finished record of a task that ran as copies. It comes just before its Ended."""

    id: int
    epoch: int
    attempt: int
    start: float
    end: float
    copies: list[tuple[int, str]]  # whose outcomes it has, each with its node
    value: bytes | None = None


class NodeUptime(Data, tag="attended"):
    """A node's seconds up and down so far, and how often it has gone away."""

    node: str
    up: float = 0
    down: float = 0
    losses: int = 0


# In a launcher's journal.


class Began(Data, tag="began"):
    """An attempt that has been running for a moment. Quicker ones appear only as Finished."""

    id: int
    epoch: int
    attempt: int
    start: float
    team: tuple[GangMember, ...] = ()


class Finished(Data, tag="finished"):
    """Attempts at consecutive tasks, each starting as the one before it ended. A failure stands alone."""

    first: int
    epoch: int
    attempt: int
    start: float
    ends: list[float]
    values: list[bytes] | None = None
    failure: Failure | None = None
    usage: list[Usage | None] | None = None
    team: tuple[GangMember, ...] = ()

    @property
    def end(self) -> int:
        return self.first + len(self.ends)

    def part(self, first: int, end: int) -> "Finished":
        low, high = first - self.first, end - self.first
        start, values = self.ends[low - 1] if low else self.start, self.values and self.values[low:high]
        usage = self.usage and self.usage[low:high]
        return Finished(
            first, self.epoch, self.attempt, start, self.ends[low:high], values, self.failure, usage, self.team
        )


class Output(Data, tag="output"):
    id: int
    epoch: int
    stream: int  # 1 or 2
    data: bytes


OfCopies = CopyPlaced | CopyEnded | DataspaceCallApplied | CheckpointSaved | ReplicaResultChosen | NodeUptime
OfTasks = Submitted | Requeued | Updated | Ended | Began | Finished | Output
Record = Clock | ContextDefined | PilotTemplateChanged | PilotStateChanged | OfTasks | OfCopies


def state_of(failure: Failure | None) -> Outcome:
    return "done" if failure is None else "cancelled" if failure.cause in ("cancelled", "halted") else "failed"
