"""The root's account of one replicated task or group: its processes, their copies, and the results so far."""

import math
from collections import Counter

import msgspec

from covey.core.replication.dataspace_calls import DataspaceService
from covey.core.replication.node_scores import NodeScores
from covey.model.journal_records import COMMAND, GATHERED, STORED, CommandValue
from covey.model.task_spec import Block, Failure, Needs, Replication
from covey.model.tree_messages import DataspaceRequest

SPARE = -1
"""The rank of a copy that has none yet."""


class Copy:
    __slots__ = ("asked", "due", "epoch", "id", "needs", "node", "number", "party", "rank", "started")

    def __init__(self, id: int, epoch: int, node: str, party: "ReplicatedTask", rank: int) -> None:
        self.id, self.epoch, self.node, self.party, self.rank, self.needs = id, epoch, node, party, rank, party.needs
        self.started = False
        self.number: int | None = None  # of its calls that have been answered, once that is known
        self.due = math.inf  # by when it must have started, or have reached its process's checkpoint
        self.asked: DataspaceRequest | None = None  # by a spare, which waits there


class Vote(msgspec.Struct, frozen=True):
    copy: int
    node: str
    value: bytes


class Rank:
    def __init__(self) -> None:
        self.copies: dict[int, Copy] = {}
        self.votes: list[Vote] = []
        self.failures: list[tuple[int, Failure]] = []  # each with its copy
        self.avoid: set[str] = set()  # nodes where a copy has let it down
        self.winner: Vote | None = None
        self.deaths = 0  # since it last got further
        self.divergences = 0
        self.saved_at = -math.inf

    def live(self, hosts: NodeScores) -> list[Copy]:
        """A copy on a quiet node is left to come back, but is not counted on."""
        return [copy for copy in self.copies.values() if hosts.is_up(copy.node)]

    def nodes(self) -> list[str]:
        """Where it can have no other copy."""
        return [*(copy.node for copy in self.copies.values()), *(vote.node for vote in self.votes)]

    def agreement(self) -> int:
        return max(Counter(_fingerprint(vote.value) for vote in self.votes).values(), default=0)

    def add_vote(self, vote: Vote, quorum: int) -> None:
        self.votes.append(vote)
        agreeing = [each for each in self.votes if _fingerprint(each.value) == _fingerprint(vote.value)]
        self.winner = agreeing[0] if len(agreeing) >= quorum else None


class ReplicatedTask:
    def __init__(self, block: Block, start: float) -> None:
        self.block, self.start = block, start
        self.needs: Needs = block.template.needs
        self.copies: Replication = block.template.copies or Replication()
        self.processes = [Rank() for _ in range(self.copies.size or 1)]
        self.unfinished = self.undecided = len(self.processes)  # with no result, and with no accepted one
        self.spares: dict[int, Copy] = {}
        self.spares_lost = 0
        self.exchange: DataspaceService | None = None
        self.crowded = self.started = False
        self.mark = 0  # it is being cancelled, and ends once `dying` is empty
        self.dying: set[int] = set()

    def all_copies(self) -> list[Copy]:
        return [*(copy for process in self.processes for copy in process.copies.values()), *self.spares.values()]

    def tries_left(self, process: Rank) -> int:
        return self.copies.replicas + self.block.template.retries - len(process.votes) - len(process.failures)

    def wanted(self, process: Rank) -> int:
        """How many copies should run. Past `replicas`, one more runs only if it could bring a quorum."""
        if process.winner:
            return 0
        if not process.votes and not process.failures:
            return self.copies.replicas
        first_round = self.copies.replicas - len(process.votes) - len(process.failures)
        return min(self.tries_left(process), max(first_round, self.copies.quorum - process.agreement()))

    def is_hopeless(self, process: Rank) -> bool:
        return not process.winner and process.agreement() + self.tries_left(process) < self.copies.quorum

    def why_failed(self, process: Rank) -> tuple[int, Failure]:
        """With the copy to show for it."""
        if process.failures and len(process.votes) < 2:
            return process.failures[-1]
        nodes = ", ".join(vote.node for vote in process.votes)
        detail = f"no {self.copies.quorum} of its results agree; they came from {nodes}"
        return process.votes[-1].copy, Failure("output", detail, node=process.votes[-1].node)

    def winners(self) -> list[Vote]:
        return [process.winner for process in self.processes if process.winner]

    def value(self) -> bytes:
        values = [vote.value for vote in self.winners()]
        return GATHERED + msgspec.msgpack.encode(values) if self.copies.size else values[0]


def _fingerprint(value: bytes) -> object:
    """The same for results that agree, wherever they lie."""
    if value[:1] == STORED:
        return msgspec.msgpack.decode(value[1:])[3]
    if value[:1] == COMMAND:
        return msgspec.msgpack.decode(value[1:], type=CommandValue).digest
    if value[:1] == GATHERED:
        return tuple(map(_fingerprint, msgspec.msgpack.decode(value[1:])))
    return value
