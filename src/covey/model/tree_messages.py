"""What a parent and its child say to each other."""

from covey.model.dataspace_calls import CallPosition, DataspaceCall
from covey.model.nodes import Node
from covey.model.task_spec import Block, Context, Data, Failure, GangMember, Needs, Span

Claim = tuple[int, int, int]
"""A span of ids, and the epoch in which they were handed out."""

# Marks on a task that has been handed down.
WITHDRAW = 1  # cancel it unless it has started
KILL = 2  # cancel it even then
LEND = 4  # it waits for tasks of its own, which may use its cores
HALT = 16  # with WITHDRAW: nobody chose to cancel it, so a resumed run takes it up


class Message(Data, tag=True):
    pass


class GangRequest(Data):
    """One node's part of a task with a team."""

    id: int
    epoch: int
    node: str
    owner: str
    needs: Needs


class GangGrant(Data):
    id: int
    epoch: int
    member: GangMember


# From parent to child.


class Audit(Message):
    """Opens every session: report on these tasks, and drop all others."""

    number: int
    claims: list[Claim]
    contexts: list[Context]
    paused: bool
    thorough: bool = False  # hear every child before answering, since some may have holds


class Assign(Message):
    block: Block
    context: Context | None = None  # on its first use


class TakeBack(Message):
    """Return up to `count` unstarted tasks. Always answered, by one Returned."""

    needs: Needs
    count: int


class GangRequests(Message):
    """All that the child's nodes are to hold, the oldest first."""

    holds: list[GangRequest]


class Mark(Message):
    spans: list[Span]
    mark: int


class Signal(Message):
    """For those of these commands that have been reported as started. It is not sent again if it is lost."""

    spans: list[Span]
    number: int
    group: bool = False  # for their process groups


INTERRUPT = 0
"""In place of a signal: stop the attempt as if its node had been lost, so that the task starts again."""


class FailureHandled(Message):
    """The root has dealt with the failure of a cautious task."""

    node: str
    id: int


class Quarantine(Message):
    """This node fails tasks that succeed elsewhere, and is to start no more."""

    node: str


class Pause(Message):
    paused: bool


class DataspaceReply(Message):
    """To the call that a copy made at `before`. With no value, its time ran out, or there is no checkpoint."""

    id: int
    node: str
    before: CallPosition | None
    after: CallPosition
    value: bytes | None


class Stop(Message):
    """The run is over, for the child and all below it."""


class Reset(Message):
    """This session is unknown or has lost a packet. Begin another."""


class Dismiss(Message):
    """This incarnation has been replaced. Its children have not."""


# From child to parent.


class Hello(Message):
    pass


class AuditReply(Message):
    """Answers an audit, after the outcomes of the claimed tasks that have ended. The blocks carry no arguments."""

    number: int
    blocks: list[Block]
    nodes: list[Node]
    holds: tuple[GangRequest, ...] = ()
    grants: tuple[GangGrant, ...] = ()


class GangGrants(Message):
    """All that the child's nodes do hold."""

    grants: list[GangGrant]


class NodesChanged(Message):
    nodes: list[Node]


class Started(Message):
    first: int
    end: int
    epoch: int


class Done(Message):
    first: int
    end: int
    epoch: int
    values: list[bytes] | None = None


class Failed(Message):
    first: int
    end: int
    epoch: int
    failure: Failure
    streak: int = 0  # failures in a row on that node


class Returned(Message):
    blocks: list[Block]


class PrefetchTarget(Message):
    """How many tasks the child would like to hold, beyond those that fill its cores twice."""

    count: int


class DurationStats(Message):
    """More tasks have been timed: of each kind, its width and name, their number, and their seconds in all."""

    kinds: list[tuple[int, str, int, float]]


class Printed(Message):
    id: int
    stream: int
    data: bytes


class DataspaceRequest(Message):
    """A copy calls its group's dataspace."""

    id: int
    epoch: int
    node: str
    call: DataspaceCall
    position: CallPosition | None  # None until it has begun


class Aborted(Message):
    """Something is wrong that no retry mends, such as a full disk. The run stops, and can be resumed."""

    reason: str


Down = (
    Audit
    | Assign
    | TakeBack
    | GangRequests
    | Mark
    | Signal
    | FailureHandled
    | Quarantine
    | Pause
    | DataspaceReply
    | Stop
    | Reset
    | Dismiss
)
News = NodesChanged | DurationStats | Printed | DataspaceRequest | Aborted
"""What comes from below, and is no task's outcome."""

Up = Hello | AuditReply | GangGrants | Started | Done | Failed | Returned | PrefetchTarget | News


class Packet(Data):
    """One loop turn's messages on a link. In both directions, `node` and `epoch` name the child.

    With no messages it is a heartbeat, and repeats the last sequence number. Number 0 stands outside the sequence.
    """

    node: str
    epoch: int
    session: int
    sequence: int
    messages: list[Down | Up]
