"""What happens to a machine (events, in the past tense), and what it orders (actions).

Whoever drives a machine gives it all events that have piled up, and then Drained. It performs the actions in the
order given, with every Write on disk before any later packet, reply or pilot leaves. It sends Drained again at
`alarm`. The time is in Unix seconds, and never runs backwards.
"""

from typing import Literal, Protocol

from msgspec import Struct

from covey.model.client_messages import Reply, Request
from covey.model.dataspace_calls import CallPosition, DataspaceCall
from covey.model.journal_records import Finished, PilotStateChanged, Record, RunCounts, Usage
from covey.model.nodes import Node
from covey.model.pilots import BatchJobStatus
from covey.model.task_spec import Block, Context, Data, Failure
from covey.model.tree_messages import Claim, Packet


class Event(Struct, gc=False, tag=True, array_like=True):
    pass


class TurnEnded(Event):
    """Nothing more is waiting: decide, and send."""


class ParentSent(Event):
    packet: Packet


class ChildSent(Event):
    packet: Packet


class ChildExited(Event):
    name: str


class ClientSent(Event):
    client: int
    requests: list[Request]


class ClientLeft(Event):
    client: int


class Interrupted(Event):
    """A signal came, or the run's owner has gone."""

    reason: str


class ResultStoreFailed(Event):
    """A worker could not store a result, so the run must stop."""

    reason: str


class BatchProgressed(Event):
    """The next `len(ends)` tasks of a slot have ended, the last of them with `failure` if there is one.

    `then` tells of the task after those: it is "running", it is "starting" in a worker that is not ready yet,
    or the slot is "over". Any tasks beyond that one have not started and never will, in this slot.
    """

    slot: int
    start: float
    ends: list[float]
    values: list[bytes] | None
    failure: Failure | None
    then: Literal["running", "starting", "over"]
    usage: list[Usage | None] | None = None


class OutputWritten(Event):
    slot: int
    id: int
    stream: int
    data: bytes


class UsageSampled(Event):
    slot: int
    memory: int
    progressed: bool


class DataspaceCalled(Event):
    """A copy calls its group's dataspace."""

    id: int
    call: DataspaceCall


class TicketsChanged(Event):
    """Whether the run now has any ticket."""

    any_valid: bool


class NodeJoined(Event):
    """A volunteer has joined, and its launcher is about to say hello."""

    node: Node


class NodeLeft(Event):
    name: str


class CutOff(Event):
    """The parent is silent, and the root misses this launcher. What waits here may soon be given to other nodes."""


class StepLimitReached(Event):
    """The allocation can start no more MPI tasks, so it is as good as over."""


class AttemptsRead(Event):
    audit: int
    records: list[Finished]


class PilotSubmitted(Event):
    name: str
    job: str  # empty if it was refused
    refusal: str = ""


class PilotsPolled(Event):
    jobs: dict[str, BatchJobStatus]  # by pilot, as far as the query has succeeded


class Action(Struct, gc=False, tag=True, array_like=True):
    pass


class Write(Action):
    record: Record


class SendUp(Action):
    packet: Packet


class SendDown(Action):
    packet: Packet


class SendReplies(Action):
    client: int
    replies: list[Reply]


class SpawnChild(Action):
    """Start a new incarnation of this child."""

    name: str


class FindParent(Action):
    """The parent is silent. Look whether it has moved."""


class ResourceLease(Data):
    """Cores and GPUs by their number on the node, rank after rank."""

    cores: tuple[int, ...]
    gpus: tuple[int, ...]
    share: int  # thousandths of each GPU
    memory: int


class StartBatch(Action):
    """Run these tasks one after the other. Stop at the first failure, and early if one is slow."""

    slot: int
    blocks: list[Block]
    booking: ResourceLease
    context: Context


class KillTask(Action):
    """End the slot's one task. Answered by BatchProgressed, once all its processes have gone."""

    slot: int


class SendSignal(Action):
    """Send the slot's one task this signal, or if it is negative its process group."""

    slot: int
    signal: int


class AnswerDataspaceCall(Action):
    """Answer the oldest open call of this copy."""

    id: int
    position: CallPosition
    value: bytes | None


class ReadTickets(Action):
    """Answered by TicketsChanged."""


class SubmitPilot(Action):
    pilot: PilotStateChanged
    again: bool = False  # an earlier root may have got as far as submitting it


class CancelPilot(Action):
    pilot: PilotStateChanged


class PollPilots(Action):
    pilots: list[PilotStateChanged]


class ReadAttempts(Action):
    """Find these tasks in the journals of this node."""

    audit: int
    claims: list[Claim]


class WriteStatus(Action):
    tally: RunCounts
    nodes: list[Node] | None  # None: as before
    pilots: list[PilotStateChanged] | None = None


class Exit(Action):
    reason: str = ""
    alone: bool = False  # the run goes on without this process


class Machine(Protocol):
    @property
    def alarm(self) -> float: ...

    def handle(self, event: Event, now: float) -> list[Action]: ...
