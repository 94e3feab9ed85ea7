"""What must hold in every run, whatever goes wrong. A broken promise is an AssertionError.

The checks keep their own books, task by task, from what processes do. They share no code with the core's.
"""

from collections import Counter

import msgspec
from msgspec import Struct

from covey.core import events as e
from covey.model import client_messages as r
from covey.model import tree_messages as m
from covey.model.commands import params_of
from covey.model.journal_records import Ended, Finished, Record, Requeued, RunCounts, Submitted, state_of
from covey.model.nodes import LOSSES, ROOT
from covey.model.task_spec import GPU, Block, Needs, Span
from covey.model.value_refs import result_of
from covey.sim.executor import Attempt
from covey.sim.workload import SimTask, Workload, value_of
from covey.sim.world import Process, World

_encode = msgspec.msgpack.Encoder().encode
_decode_packet = msgspec.msgpack.Decoder(m.Packet).decode
_decode_record = msgspec.msgpack.Decoder(Record).decode


class _Execution(Struct):
    process: Process
    order: e.StartBatch
    needs: Needs
    attempt: Attempt


class Checks:
    def __init__(self, world: World, workload: Workload) -> None:
        self._world, self._workload = world, workload
        self.tally = RunCounts()  # as last published
        self.ended: dict[int, Ended] = {}
        self.executions: dict[tuple[int, int], _Execution] = {}  # by id and epoch
        self._jobs: dict[int, SimTask] = {}
        self._epochs: dict[int, int] = {}
        self._enders: dict[int, Process] = {}  # the root that ended each
        self._accepted: set[bytes] = set()  # every value that a root ever accepted
        self._cancels: set[int] = set()
        self.lenders: set[int] = set()
        self._killed: set[tuple[Process, int]] = set()
        self._slots: dict[Process, dict[int, e.StartBatch]] = {}
        self._rationed: dict[tuple[Process, int], tuple[int, int]] = {}  # the id and epoch that a slot is running

    # What processes do.

    def turned(self, process: Process, events: list[e.Event], actions: list[e.Action]) -> None:
        for event in events:
            if isinstance(event, e.BatchProgressed) and event.then == "over":
                del self._slots[process][event.slot]
        for action in actions:
            match action:
                case e.SendUp() | e.SendDown():
                    assert _decode_packet(_encode(action.packet)) == action.packet
                case e.Write():
                    assert _decode_record(_encode(action.record)) == action.record
                    if process.name == ROOT:
                        self._judge(action.record, process)
                        self._note(action.record, process)
                case e.StartBatch():
                    self._book(process, action)
                case e.KillTask():
                    self._killed.add((process, action.slot))
                case e.WriteStatus():
                    self.tally = action.tally
                    self._check_tally()
                case e.Exit():
                    assert "policy" not in action.reason, action.reason
                    return
        if actions:
            process.machine.check()

    def _book(self, process: Process, order: e.StartBatch) -> None:
        slots = self._slots.setdefault(process, {})
        slots[order.slot] = order
        hardware, booking = self._world.plans[process.name].hardware, order.booking
        assert hardware
        granted = len(booking.cores), len(booking.gpus) * booking.share, booking.memory
        for block in order.blocks:
            needs = block.template.needs
            if block.team:
                members = block.team.members
                assert members[0].node == process.name and len({each.node for each in members}) == len(members)
                assert needs.nodes in (0, len(members)) and sum(each.ranks for each in members) == needs.ranks
                needs = msgspec.structs.replace(needs, ranks=members[0].ranks)
            assert granted == hardware.capacity.demand(needs), "a booking is wrong"
        lent = [any(id in self.lenders for b in o.blocks for id in range(b.first, b.end)) for o in slots.values()]
        cores = [core for o, free in zip(slots.values(), lent, strict=True) if not free for core in o.booking.cores]
        assert len(cores) == len(set(cores)), f"a core of {process} is booked twice"
        shares = Counter[int]()
        for other in slots.values():
            for device in other.booking.gpus:
                shares[device] += other.booking.share
        assert max(shares.values(), default=0) <= GPU, f"a GPU of {process} is booked twice"
        assert sum(o.booking.memory for o in slots.values()) <= hardware.capacity.memory, "memory is booked twice"

    def began(self, process: Process, order: e.StartBatch, block: Block, id: int, attempt: Attempt) -> None:
        job = self._workload.jobs[block.template.name]
        assert params_of(block, id - block.first) == [b"%d" % (id - job.first)], f"task {id} got another's argument"
        assert order.context.key == job.template.context, f"task {id} got another's context"
        assert (id, block.epoch) not in self.executions, f"task {id} started twice in epoch {block.epoch}"
        self.executions[id, block.epoch] = _Execution(process, order, block.template.needs, attempt)
        for other, skip, count in job.after:
            for needed in range(other.first + skip, other.first + skip + count):
                assert self._succeeded(needed), f"task {id} started before task {needed} had succeeded"
        for (other, skip), value in zip(job.inputs, block.inputs or [], strict=True):
            needed = other.first + skip
            if value == result_of(needed):
                assert self._succeeded(needed) and self._holds_result(needed), f"task {id} cannot read its input"
            else:
                assert value in self._accepted and value.startswith(b"%d@" % needed), f"task {id} got a wrong input"
        if block.template.needs.resources:
            self._rationed[process, order.slot] = id, block.epoch
            self._check_rations()

    def _check_rations(self) -> None:
        """An execution that the root has given up for lost cannot be counted, by the root or here."""
        used = Counter[str]()
        for (process, slot), (id, epoch) in list(self._rationed.items()):
            if slot not in process.executor.batches:
                del self._rationed[process, slot]
            elif self._epochs.get(id) == epoch and id not in self.ended:
                used.update(dict(self.executions[id, epoch].needs.resources))
        totals = dict(self._world.settings.resources)
        for name, amount in used.items():
            assert amount <= (totals.get(name) or int(name[1])), f"more of {name} is in use than there is"

    # What the root decides.

    def _judge(self, record: Record, root: Process) -> None:
        if isinstance(record, Ended):
            for id in range(record.first, record.end):
                assert id not in self.ended, f"task {id} ended twice"
                assert record.epoch == self._epochs[id], f"task {id} ended in a stale epoch"
                assert self._is_justified(id, record), f"nothing justifies {record} for task {id}"
        elif isinstance(record, Requeued):
            for id in range(record.first, record.end):
                assert record.epoch > self._epochs[id], f"task {id} was handed out again in an old epoch"
                if ended := self.ended.get(id):
                    rescue = ended.failure.cause != "cancelled" if ended.failure else not self._holds_result(id)
                    assert rescue and self._enders[id] is not root, f"task {id} had ended, and was handed out again"

    def _is_justified(self, id: int, record: Ended) -> bool:
        job, failure = self._jobs[id], record.failure
        if failure is None:
            execution = self.executions.get((id, record.epoch))
            return execution is not None and execution.attempt.failure is None and self._holds_result(id, record.epoch)
        match failure.cause:
            case "cancelled":
                return id in self._cancels
            case "halted":
                return job.max_failures > 0
            case "dependency":
                spans = [*job.after, *((other, skip, 1) for other, skip in job.inputs)]
                needed = (other.first + skip + n for other, skip, count in spans for n in range(count))
                return any(each in self.ended and not self._succeeded(each) for each in needed)
            case "unfit":
                needs, settings = job.template.needs, self._world.settings
                rank = Needs(needs.cores, needs.gpus, needs.memory)
                rooms = sorted(p.hardware.capacity.slots(rank) for p in settings.plan.walk() if p.hardware)
                rooms = [room for room in rooms if room][-needs.nodes :]
                fits = len(rooms) >= needs.nodes and sum(rooms) >= (needs.ranks or 1)
                return not fits or any(n > dict(settings.resources).get(name, n) for name, n in needs.resources)
        own = [execution for (each, _), execution in self.executions.items() if each == id]
        if failure.cause == "lost":
            return len(own) >= LOSSES
        failed = sum(bool(each.attempt.failure) or (each.process, each.order.slot) in self._killed for each in own)
        return (id, record.epoch) in self.executions and failed > job.template.retries

    def _note(self, record: Record, root: Process) -> None:
        if isinstance(record, Submitted):
            first = record.first
            assert first == len(self._jobs) + 1, "ids are not consecutive"
            for tasks in record.tasks:
                job = self._workload.jobs[tasks.template.name]
                job.first, first = first, first + tasks.count
                self._jobs.update(dict.fromkeys(range(job.first, first), job))
                self._epochs.update(dict.fromkeys(range(job.first, first), record.epoch))
        elif isinstance(record, Requeued):
            for id in range(record.first, record.end):
                self._epochs[id] = record.epoch
                self.ended.pop(id, None)
        elif isinstance(record, Ended):
            for id in range(record.first, record.end):
                self.ended[id], self._enders[id] = record, root
                if record.failure is None:
                    self._accepted.add(value_of(id, record.epoch))

    def _check_tally(self) -> None:
        tally, counts = self.tally, Counter(state_of(record.failure) for record in self.ended.values())
        assert (tally.done, tally.failed, tally.cancelled) == (counts["done"], counts["failed"], counts["cancelled"])
        assert tally.waiting >= 0 and tally.waiting + tally.running == len(self._jobs) - len(self.ended)

    def _succeeded(self, id: int) -> bool:
        return id in self.ended and self.ended[id].failure is None

    def _holds_result(self, id: int, epoch: int | None = None) -> bool:
        epoch = self.ended[id].epoch if epoch is None else epoch
        journal = reversed(self.executions[id, epoch].process.journal)
        return any(isinstance(f, Finished) and f.epoch == epoch and f.first <= id < f.end for f in journal)

    # What clients ask, and are told.

    def marked(self, span: Span, request: m.Cancel | m.ReleaseCores) -> None:
        marked = self.lenders if isinstance(request, m.ReleaseCores) else self._cancels
        marked.update(range(*span))

    def told(self, reply: r.Results | r.Failures) -> None:
        for id in range(reply.first, reply.end):
            if id not in self.ended and not self._world.root.alive:
                continue  # A power cut has undone it.
            ended = self.ended[id]
            if isinstance(reply, r.Failures):
                assert ended.failure == reply.failure, f"a client was told a wrong failure of task {id}"
            elif self._jobs[id].template.collect:
                assert ended.failure is None and reply.values, f"a client was told no result of task {id}"
                assert reply.values[id - reply.first] == value_of(id, ended.epoch), f"task {id} has a wrong result"

    def answered(self, span: Span, succeeded: bool) -> None:
        if self._world.root.alive:
            assert all(id in self.ended for id in range(*span)), f"the wait for {span} ended early"
            assert succeeded == all(self._succeeded(id) for id in range(*span)), f"the wait for {span} was misinformed"

    # The journals.

    def power_was_cut(self) -> None:
        """What the root's journals have lost never happened. Even a run that had just ended has to be resumed."""
        self.tally = RunCounts()
        for job in self._jobs.values():
            job.first = 0
        self._jobs, self._epochs, self.ended = {}, {}, {}
        for root in self._world.incarnations[ROOT]:
            for record in root.journal:
                self._note(record, root)

    def check_replay(self) -> None:
        """The journals give the live state, and beyond it only successes that are on their way to the root."""
        history = self._world.history()
        early = {id for record in history.adopted for id in range(record.first, record.end)}
        replayed = {id: record for first, end, record in history.ended for id in range(first, end) if id not in early}
        assert replayed == self.ended, "the journals give other outcomes than the root had"
        epochs = {id: b.epoch for b, _ in history.blocks(1, history.next_id) for id in range(b.first, b.end)}
        assert epochs == self._epochs, "the journals give other epochs than the root had"
        if self.tally.state in ("done", "failed"):
            assert len(self.ended) == len(self._jobs), "the run is over, and a task has not ended"
            assert history.tally(self.tally.state) == self.tally, "the journals give other counts than the root had"
