"""Tasks that run as several copies: replicated ones, and groups of processes. Only the root knows of them.

- Such a task never leaves the root. Each copy is a task of its own, with an id from COPIES up and one node to run
  on, so managers and launchers treat it as any other.
- A copy is written to the journal before it is handed down, and again when it gets a rank or ends. It is never
  handed down twice: a new copy takes its place.
- Two copies of one process never share a node, and each node has one vote on a result.
- A task ends once each of its processes has an accepted result, or one of them can no longer get one.
"""

import math
import sys
from collections import deque
from collections.abc import Callable, Iterable
from typing import Protocol

from msgspec.structs import replace

from covey.core.dataspace import DataspaceState
from covey.core.launcher.dataspace_proxy import unseal
from covey.core.replay import ReplayedCopies
from covey.core.replication.dataspace_calls import DataspaceService
from covey.core.replication.node_scores import NodeScores
from covey.core.replication.placement import DIVERGENCES, ReplicaPlacer
from covey.core.replication.state import SPARE, Copy, Rank, ReplicatedTask, Vote
from covey.core.root.retries import LOSSES
from covey.model import limits
from covey.model.dataspace_calls import CallPosition
from covey.model.id_ranges import RangeMap
from covey.model.journal_records import CopyEnded, CopyPlaced, Record, ReplicaResultChosen
from covey.model.nodes import Node
from covey.model.task_spec import COPIES, Block, CopyOf, Failure, Needs, Span
from covey.model.tree_messages import KILL, LEND, DataspaceReply, DataspaceRequest

LAG = 10.0
"""Seconds that a copy has, at the least, to reach a checkpoint that another has made."""

_PATIENCE = 5.0  # seconds that a copy waits behind other tasks, before another node is tried
_OPEN = 256  # tasks that may wait for more copies, before no further task gets its first
_SERIALS = 1 << 40  # for each incarnation of the root
_CANCELLED = Failure("cancelled")


class Tree(Protocol):
    """The dispatcher."""

    wanted: dict[Needs, int]

    def enqueue(self, block: Block) -> None: ...
    def mark(self, spans: list[Span], mark: int) -> None: ...
    def answer(self, message: DataspaceReply) -> None: ...


class Owner(Protocol):
    """The lifecycle."""

    def started(self, block: Block, first: int, end: int) -> None: ...
    def failed(self, block: Block, first: int, end: int, failure: Failure, mark: int, streak: int) -> None: ...
    def decided(self, block: Block, failure: Failure | None, value: bytes | None) -> None: ...
    def expects_nodes(self) -> bool: ...


class ReplicaCoordinator:
    def __init__(
        self,
        owner: Owner,
        tree: Tree,
        hosts: NodeScores,
        incarnation: int,
        write: Callable[[Record], object],
        notify: Callable[[str], object],
    ) -> None:
        self.hosts = hosts
        self.parties: dict[int, ReplicatedTask] = {}
        self.copies: dict[int, Copy] = {}
        self.waiting: RangeMap[Block] = RangeMap()
        self.now, self.alarm = 0.0, math.inf
        self.stranded = 0  # a task for which too few nodes are left. It keeps its checkpoints for a resumed run.
        self._owner, self._tree, self._era, self._write, self._notify = owner, tree, incarnation, write, notify
        self._serial = COPIES + incarnation * _SERIALS
        self._dying: dict[int, ReplicatedTask] = {}
        self._needy: dict[ReplicatedTask, None] = {}  # those that may have too few copies, or too many
        self._changed = False
        self._doomed: deque[int] = deque()  # copies to be killed

    # From the lifecycle.

    def admit(self, block: Block) -> None:
        self.waiting.put(block.first, block.end, block)
        self._changed = True

    def restore(self, block: Block, pasts: dict[int, ReplayedCopies]) -> list[Block]:
        """Take up what an earlier root had begun. Give the copies that may still be running."""
        self.admit(block)
        suspects = []
        for id, past in pasts.items():
            if block.first <= id < block.end:
                party = self._open(block.part(id, id + 1), past.start, past.space)
                for record in past.copies.values():
                    party.crowded |= record.crowded
                    suspects.append(self._block(self._add(party, record)))
                for copied, retired in past.retired:
                    self._count(party, copied.rank, retired, copied.node)
        return suspects

    def mark(self, spans: list[Span], mark: int) -> None:
        for span in spans:
            for first, end, block in self.waiting.take(*span) if mark != LEND else ():
                self._owner.failed(block, first, end, _CANCELLED, mark, 0)
            for party in [party for id, party in self.parties.items() if span[0] <= id < span[1]]:
                if mark == LEND:
                    self._tree.mark([(copy.id, copy.id + 1) for copy in party.all_copies()], LEND)
                elif mark & KILL or not party.started:
                    party.mark |= mark
                    for copy in party.all_copies():
                        party.dying.add(copy.id)
                        self._dying[copy.id] = party
                        self.dismiss(copy)
                    self._review(party)
        self._changed = True

    def nodes_changed(self, nodes: list[Node]) -> None:
        for node in nodes:
            self.hosts.note(node, self.now)
        self._needy, self._changed = dict.fromkeys(self.parties.values()), True

    def original(self, id: int) -> int | None:
        """The task for which this copy speaks. Only a process's oldest copy on a node that is up does."""
        copy = self.copies.get(id)
        if not copy or copy.rank == SPARE:
            return None
        heard = copy.party.processes[copy.rank].live(self.hosts) or [copy]
        return copy.party.block.first if heard[0] is copy else None

    # From the copies.

    def started(self, id: int) -> None:
        if (copy := self.copies.get(id)) and not copy.started:
            copy.started, copy.due = True, math.inf
            if (party := copy.party).crowded:
                self._tree.mark([(id, id + 1)], LEND)
            if not party.started:
                party.started = True
                self._owner.started(party.block, party.block.first, party.block.end)

    def asked(self, asked: DataspaceRequest) -> None:
        copy = self.copies.get(asked.id)
        if not copy or copy.epoch != asked.epoch or not (exchange := copy.party.exchange):
            return
        self.started(copy.id)
        party, before = copy.party, asked.position
        if before is None and copy.rank == SPARE:
            copy.asked = asked
        elif before is None:
            position = exchange.begin(asked, copy.rank, len(party.processes))
            copy.number = position.number if copy.number is None else copy.number
        elif not self._is_sound(copy, before) or before.number < exchange.space.logs[copy.rank].base:
            self.dismiss(copy)
        else:
            process, log = party.processes[copy.rank], exchange.space.logs[copy.rank]
            copy.number = before.number
            if copy.due < math.inf and log.saved and before.number >= log.saved.position.number:
                copy.due = math.inf
            if asked.call.verb == "checkpoint":
                if exchange.checkpoint(asked, before):
                    process.deaths = 0
                    self._hurry_laggards(process, before.number)
            elif before.number == log.end and process.votes:
                self._diverged(copy, f"it went on with {asked.call} where another copy had ended")
            else:
                process.deaths *= before.number < log.end
                if difference := exchange.call(asked, before, self.now):
                    self._diverged(copy, difference)
            self._trim(party, before.rank)
            self.alarm = min(self.alarm, exchange.alarm)
            self._check_deadlock(party)

    def ended(self, id: int, value: bytes | None, failure: Failure | None) -> None:
        if party := self._dying.pop(id, None):
            party.dying.remove(id)
            self._review(party)
        if not (copy := self.copies.get(id)):
            return
        party, position = copy.party, None
        if value and party.exchange:
            position, value = unseal(value)
        died = failure and failure.cause in ("lost", "cancelled", *["crash"] * bool(party.exchange))
        if copy.rank == SPARE:
            party.spares_lost += not failure or not died or failure.cause == "crash"
            self._retire(copy)
        elif failure and died:
            # A copy that loses its node in steps which another has passed cannot have been the cause of that.
            repeating = party.exchange and copy.number is not None and party.exchange.has_more(copy.rank, copy.number)
            party.processes[copy.rank].deaths += (copy.started and not repeating) or failure.cause == "crash"
            self._retire(copy)
            if party.processes[copy.rank].deaths >= LOSSES * party.copies.replicas:
                detail = f"lost {party.processes[copy.rank].deaths} copies in a row; the last {failure.detail}"
                self._conclude(party, [(id, copy.node)], _of_rank(party, copy.rank, replace(failure, detail=detail)))
        elif position and not self._is_sound(copy, position):
            self._retire(copy)
        elif not failure and party.exchange and party.exchange.has_more(copy.rank, position.number if position else 0):
            self._diverged(copy, "it ended where another copy had gone on")
        else:
            self._count(party, copy.rank, self._retire(copy, value, failure), copy.node)
            self._check_deadlock(party)

    # Judging them.

    def _is_sound(self, copy: Copy, position: CallPosition) -> bool:
        assert copy.party.exchange
        return position.rank == copy.rank and copy.party.exchange.space.logs[copy.rank].leads_to(position)

    def _hurry_laggards(self, process: Rank, number: int) -> None:
        """A copy is too far behind if the leader can do the work between two checkpoints before it gets to one."""
        due = self.now + max(LAG, self.now - process.saved_at)
        process.saved_at = self.now
        for copy in process.copies.values():
            if copy.number is not None and copy.number < number:
                copy.due = min(copy.due, due)
                self.alarm = min(self.alarm, copy.due)

    def _trim(self, party: ReplicatedTask, rank: int) -> None:
        assert party.exchange
        log, copies = party.exchange.space.logs[rank], party.processes[rank].copies
        if log.saved and log.base < (saved := log.saved.position.number):
            if log.weight > limits.LOG_BYTES:
                for copy in [copy for copy in copies.values() if copy.number is not None and copy.number < saved]:
                    self.dismiss(copy)
            log.trim(min((copy.number for copy in copies.values() if copy.number is not None), default=saved))

    def _diverged(self, copy: Copy, how: str) -> None:
        party, process = copy.party, copy.party.processes[copy.rank]
        message = f"rank {copy.rank} diverged on {copy.node}: {how}"
        self._notify(f"task {party.block.first}: {message}")
        process.divergences += 1
        process.avoid.add(copy.node)
        self.dismiss(copy, message)
        if process.divergences >= DIVERGENCES and not process.copies:
            if party.exchange and party.exchange.space.logs[copy.rank].saved:
                message += "; does it go on from `restored` after a checkpoint?"
            self._conclude(party, [(copy.id, copy.node)], Failure("output", message, node=copy.node))

    def _count(self, party: ReplicatedTask, rank: int, record: CopyEnded, node: str) -> None:
        process = party.processes[rank]
        if record.value is not None and not process.winner:
            party.unfinished -= not process.votes
            process.add_vote(Vote(record.copy, node, record.value), party.copies.quorum)
            party.undecided -= process.winner is not None
        elif record.failure:
            process.failures.append((record.copy, record.failure))
            process.avoid.add(node)
            if record.failure.cause == "memory":
                more = replace(party.needs, memory=2 * party.needs.memory)
                fits = any(node.capacity and node.capacity.slots(more) for node in self.hosts.nodes.values())
                party.needs = more if fits else party.needs

    def _check_deadlock(self, party: ReplicatedTask) -> None:
        if party.exchange and party.block.first in self.parties and (text := party.exchange.deadlock(party.unfinished)):
            self._conclude(party, [], Failure("stalled", text))

    def _conclude(self, party: ReplicatedTask, shown: list[tuple[int, str]], failure: Failure | None) -> None:
        if self.parties.pop(party.block.first, None) is None:
            return
        for copy in party.all_copies():
            self.dismiss(copy)
        self._needy.pop(party, None)
        block = party.block
        value = None if failure else party.value()
        self._write(ReplicaResultChosen(block.first, block.epoch, block.attempt, party.start, self.now, shown, value))
        self._owner.decided(block, failure, value if block.template.collect else None)

    # Starting and stopping them.

    def _open(self, block: Block, start: float, space: DataspaceState | None = None) -> ReplicatedTask:
        self.waiting.take(block.first, block.end)
        party = self.parties[block.first] = ReplicatedTask(block, start)
        if party.copies.size:
            party.exchange = DataspaceService(
                block.first, space or DataspaceState(), self._era, self._write, self._tree.answer
            )
        self._review(party)
        return party

    def _add(self, party: ReplicatedTask, record: CopyPlaced) -> Copy:
        copy = self.copies[record.copy] = Copy(record.copy, record.epoch, record.node, party, record.rank)
        (party.spares if copy.rank == SPARE else party.processes[copy.rank].copies)[copy.id] = copy
        self.hosts.book(copy.node, copy.needs, 1)
        return copy

    def _record(self, party: ReplicatedTask, id: int, epoch: int, rank: int, node: str) -> CopyPlaced:
        self._write(record := CopyPlaced(id, epoch, party.block.first, rank, node, self.now, party.crowded))
        return record

    def _block(self, copy: Copy) -> Block:
        party = copy.party
        template = replace(
            party.block.template,
            needs=replace(copy.needs, only=(copy.node,), resources=(), avoid=()),
            collect=True,
            executor="process",
            cautious=False,
            when=None,
            origin=CopyOf(party.block.first, party.crowded),
            plain="try" if party.copies.quorum > 1 else "",
        )
        block = party.block
        return Block(template, copy.id, 1, block.args, block.index, copy.epoch, block.attempt, block.inputs)

    def recruit(self, party: ReplicatedTask, rank: int, node: str) -> None:
        self._serial += 1
        copy = self._add(party, self._record(party, self._serial, party.block.epoch, rank, node))
        copy.due = self.now + _PATIENCE
        self.alarm = min(self.alarm, copy.due)
        self._tree.enqueue(self._block(copy))

    def promote(self, spare: Copy, rank: int) -> None:
        party = spare.party
        spare.rank, party.processes[rank].copies[spare.id] = rank, party.spares.pop(spare.id)
        self._record(party, spare.id, spare.epoch, rank, spare.node)
        if spare.asked:
            self.asked(spare.asked)

    def crowd(self, party: ReplicatedTask) -> None:
        if not party.crowded:
            party.crowded = True
            self._tree.mark([(copy.id, copy.id + 1) for copy in party.all_copies() if copy.started], LEND)

    def _retire(
        self, copy: Copy, value: bytes | None = None, failure: Failure | None = None, note: str = ""
    ) -> CopyEnded:
        party = copy.party
        del self.copies[copy.id], (party.spares if copy.rank == SPARE else party.processes[copy.rank].copies)[copy.id]
        self.hosts.book(copy.node, copy.needs, -1)
        if party.exchange:
            party.exchange.forget(copy.rank, copy.id)
        self._write(record := CopyEnded(copy.id, value, failure, note))
        self._review(party)
        return record

    def dismiss(self, copy: Copy, note: str = "") -> None:
        self._retire(copy, note=note)
        self._doomed.append(copy.id)

    # Deciding.

    def _review(self, party: ReplicatedTask) -> None:
        if party.block.first in self.parties:
            self._needy[party] = None
        self._changed = True

    def advance(self, may_recruit: bool) -> bool:
        """Tell whether there was anything to do. While an audit is on, it is not known which copies are there."""
        if self.now >= self.alarm:
            self._ring(may_recruit)
        if busy := self._changed and may_recruit:
            self._changed, self.stranded = False, 0
            recruiter = ReplicaPlacer(self, self.hosts, self._owner.expects_nodes(), self.now)
            for party in list(self._needy):
                if self._judge(party) and recruiter.serve(party):
                    del self._needy[party]
                elif party in self._needy and (process := recruiter.hopeless(party)):
                    self._fail(party, process)
            self._open_more(recruiter)
            self._tree.wanted = self._demand()
        while self._doomed:
            id = self._doomed.popleft()
            self._tree.mark([(id, id + 1)], KILL)
        return busy

    def _ring(self, may_recruit: bool) -> None:
        for copy in [copy for copy in self.copies.values() if copy.due <= self.now]:
            party = copy.party
            if copy.started:
                party.processes[copy.rank].avoid.add(copy.node)
                self.dismiss(copy)
            elif may_recruit and ReplicaPlacer(self, self.hosts, True, self.now).could_move(copy):
                self.hosts.busy[copy.node] = self.now + 4 * _PATIENCE
                self.dismiss(copy)
            else:
                copy.due = self.now + _PATIENCE
        exchanges = [party.exchange for party in self.parties.values() if party.exchange]
        for exchange in exchanges:
            exchange.expire(self.now)
        alarms = [*(copy.due for copy in self.copies.values()), *(exchange.alarm for exchange in exchanges)]
        self.alarm = min(alarms, default=math.inf)

    def _judge(self, party: ReplicatedTask) -> bool:
        """End it if its fate is known. Tell whether it goes on."""
        block = party.block
        if party.mark:
            if not party.dying:
                del self.parties[block.first], self._needy[party]
                self._owner.failed(block, block.first, block.end, _CANCELLED, party.mark, 0)
        elif not party.undecided:
            self._conclude(party, [(vote.copy, vote.node) for vote in party.winners()], None)
        elif process := next(filter(party.is_hopeless, party.processes), None):
            self._fail(party, process)
        return block.first in self.parties and not party.mark

    def _fail(self, party: ReplicatedTask, process: Rank) -> None:
        if process.votes or process.failures:
            copy, failure = party.why_failed(process)
            failure = _of_rank(party, party.processes.index(process), failure)
            self._conclude(party, [(copy, failure.node)], failure)
        else:
            self.stranded = party.block.first

    def _open_more(self, recruiter: ReplicaPlacer) -> None:
        """In the order of priorities and ids. A group that has to wait keeps what is behind it off its nodes."""
        blocks = sorted((block.part(first, end) for first, end, block in self.waiting), key=_urgency)
        for block in blocks:
            for id in range(block.first, block.end):
                verdict = recruiter.admits(block.template) if len(self._needy) < _OPEN else "full"
                if verdict in ("roomy", "crowded"):
                    party = self._open(block.part(id, id + 1), self.now)
                    party.crowded = verdict == "crowded"
                    if recruiter.serve(party):
                        del self._needy[party]
                elif verdict == "full":
                    return
                elif verdict in ("later", "gone"):
                    self.stranded = id if verdict == "gone" else self.stranded
                    break
                else:
                    self.waiting.take(id, id + 1)
                    self._owner.decided(block.part(id, id + 1), Failure("unfit", verdict), None)

    def _demand(self) -> dict[Needs, int]:
        """The copies that have no node, for the pilots to answer."""
        demand: dict[Needs, int] = {}
        for first, end, block in self.waiting:
            if copies := block.template.copies:
                count = (end - first) * ((copies.size or 1) * copies.replicas + copies.spares)
                demand[block.template.needs] = demand.get(block.template.needs, 0) + count
        for party in self._needy:
            missing = sum(max(0, party.wanted(each) - len(each.copies)) for each in party.processes)
            demand[party.needs] = demand.get(party.needs, 0) + missing
        return demand

    def held(self) -> Iterable[Span]:
        yield from ((first, end) for first, end, _ in self.waiting.get(0, sys.maxsize))
        yield from ((id, id + 1) for id in self.parties)


def _urgency(block: Block) -> tuple[float, int, int]:
    return -block.template.priority, -block.template.level, block.first


def _of_rank(party: ReplicatedTask, rank: int, failure: Failure) -> Failure:
    return replace(failure, detail=f"rank {rank}: {failure.detail}") if party.copies.size else failure
