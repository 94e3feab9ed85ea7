"""The launcher: orders one node's queue, books its cores, GPUs and memory, and journals every attempt.

- A task is in the queue or in exactly one slot. A slot holds a booking and a batch of tasks, run one by one.
- A booking is released only when the executor says that the slot is over, so that its processes have gone.
- An outcome is written to the journal before it is reported.
- A batch that turns out slow shrinks to its running task, and the slot then "lingers". Only such a task has
  a clock, is reported as started, and can be killed. Marks on the tasks of a batch wait for that moment.
  A Slurm job that is alone in its slot lingers from the start: scripts ask for it as soon as it shows a sign of life.
- Holds go before the queue. A task with a team starts on its hold's booking, and is stopped if the hold goes.
- When its allocation is about to end, it stops what runs and gives everything back.
- The launcher never retries. That is for the root to decide.
"""

import math
import sys
from collections.abc import Callable
from functools import cached_property
from heapq import heapify, heappop, heappush
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any, Literal

from msgspec.structs import replace

from covey.core.events import (
    Action,
    AttemptsRead,
    BatchProgressed,
    CutOff,
    DataspaceCalled,
    Event,
    Exit,
    Interrupted,
    KillTask,
    OutputWritten,
    ParentSent,
    ReadAttempts,
    ResourceLease,
    ResultStoreFailed,
    SendSignal,
    StartBatch,
    StepLimitReached,
    TurnEnded,
    UsageSampled,
    Write,
)
from covey.core.launcher.allocator import BackfillReservation, NodeAllocator
from covey.core.launcher.batching import Batcher
from covey.core.launcher.gang_reservations import GangReservations
from covey.core.parent_link import ParentLink
from covey.core.task_queue import TaskQueue
from covey.model import tree_messages as m
from covey.model.id_ranges import RangeMap
from covey.model.journal_records import Began, Finished, Output, TreeConfig, Usage
from covey.model.nodes import Hardware, Node
from covey.model.task_spec import Block, Context, Failure, Function, GangMember, Needs
from covey.model.units import show_duration, show_size

_Usages = list[Usage | None] | None
if TYPE_CHECKING:
    from covey.core.launcher.dataspace_proxy import DataspaceProxy
    from covey.core.policy.runner import PolicyRunner

_CANCELLED = Failure("cancelled")
_DISOWN = 8  # a mark of the launcher's own: the parent no longer expects this task from here
_ECHO_BYTES = 8 << 20  # of functions' output, sent on to clients in one second


class _Slot:
    __slots__ = ("active", "blocks", "booking", "due", "lingers", "marks", "number", "since", "verdict", "warned")

    def __init__(self, number: int, blocks: list[Block], booking: ResourceLease, due: float) -> None:
        self.number, self.blocks, self.booking, self.due = number, blocks, booking, due
        self.marks: list[tuple[int, int, int]] = []
        self.lingers = False
        self.since = self.active = math.inf  # when the lingering task began, and last showed progress
        self.verdict: Failure | None = None  # why it is being killed
        self.warned: Literal["", "timeout", "allocation"] = ""  # of which end


class Launcher:
    def __init__(
        self,
        node: Node,
        epoch: int,
        settings: TreeConfig,
        now: float,
        hardware: Hardware | None = None,
        steering: "PolicyRunner | None" = None,
    ) -> None:
        assert node.capacity
        self._began, self._ends = now, node.ends or math.inf
        self._node = node
        self._uplink = ParentLink(node.name, epoch, settings, 1, now)
        self._pool = NodeAllocator(node.capacity)
        self._held = GangReservations(node, hardware or Hardware(node.capacity), self._pool)
        self._steering = steering
        self._queue = steering.new_queue() if steering else TaskQueue()
        if steering:
            steering.watch_node(lambda: (1, self._pool.capacity.amounts), lambda: self._pool.free)
        self._batcher = Batcher()
        self._slots: dict[int, _Slot] = {}
        self._serial = 0
        self._contexts: dict[str, Context] = {}
        self._deadlines: list[tuple[float, int]] = []
        self._paused = self._cut_off = False
        self._unjudged: set[int] = set()  # cautious tasks whose failure the root has yet to answer
        self._audit = 0
        self._has_callers = False
        self._low_water = 0
        self._streak = 0
        self._echo = (now, 0)
        self._actions: list[Action] = []
        self._handlers: dict[type, Callable[[Any, float], None]] = {
            TurnEnded: self._on_drained,
            ParentSent: self._on_parent_sent,
            BatchProgressed: self._on_ran,
            OutputWritten: self._on_wrote,
            UsageSampled: self._on_sampled,
            DataspaceCalled: lambda event, _: self._callers.call(event.id, event.call),
            m.DataspaceReply: lambda message, _: self._callers.answered(message),
            AttemptsRead: self._on_recalled,
            ResultStoreFailed: lambda event, _: self._uplink.send(m.Aborted(event.reason)),
            StepLimitReached: self._on_exhausted,
            CutOff: self._on_cut_off,
            Interrupted: lambda event, _: self._actions.append(Exit(event.reason, alone=True)),
            m.Audit: self._on_audit,
            m.Assign: self._on_assign,
            m.TakeBack: self._on_take_back,
            m.GangRequests: self._on_holds,
            m.Cancel: lambda message, now: self._on_mark(
                m.Mark(message.spans, m.KILL if message.mode == "kill" else m.WITHDRAW), now
            ),
            m.ReleaseCores: lambda message, now: self._on_mark(m.Mark(message.spans, m.LEND), now),
            m.Signal: self._on_signal,
            m.FailureHandled: lambda message, _: self._unjudged.discard(message.id),
            m.Quarantine: self._on_set_aside,
            m.Pause: self._on_pause,
            m.Stop: lambda *_: self._actions.append(Exit()),
            m.Dismiss: lambda *_: self._actions.append(Exit("replaced by a newer incarnation", alone=True)),
        }

    @property
    def alarm(self) -> float:
        alarm = self._uplink.alarm if self._node.state == "stopped" else min(self._uplink.alarm, self._ends)
        return min(alarm, self._deadlines[0][0]) if self._deadlines else alarm

    @cached_property
    def _callers(self) -> "DataspaceProxy":
        from covey.core.launcher.dataspace_proxy import DataspaceProxy

        self._has_callers = True
        return DataspaceProxy(self._node.name, self._uplink.send, lambda action: self._actions.append(action))

    def handle(self, event: Event, now: float) -> list[Action]:
        self._handlers[type(event)](event, now)
        actions, self._actions = self._actions, []
        return actions

    def check(self) -> None:
        bookings = [*(slot.booking for slot in self._slots.values()), *self._held.bookings.values()]
        cores = [core for booking in bookings for core in booking.cores]
        assert len(cores) == len(set(cores)), "a core is booked twice"
        booked = len(cores), sum(len(b.gpus) * b.share for b in bookings), sum(b.memory for b in bookings)
        for used, free, total in zip(booked, self._pool.free, self._pool.capacity.amounts, strict=True):
            assert free >= 0 and used + free == total, "resources have leaked"

    # From the parent.

    def _on_parent_sent(self, event: ParentSent, now: float) -> None:
        self._cut_off = False
        for message in self._uplink.receive(event.packet, now):
            self._handlers[type(message)](message, now)

    def _on_assign(self, message: m.Assign, now: float) -> None:
        if message.context:
            self._contexts[message.context.key] = message.context
        block = message.block
        if self._node.ends and not self._in_time([block], now):
            return
        if block.team is None:
            self._queue.push(block)
            self._low_water = len(self._queue) // 2
        elif booking := self._held.bookings.pop((block.first, block.epoch), None):
            self._launch([block], booking, now)
        else:
            self._give_back(block)

    def _give_back(self, block: Block) -> None:
        self._uplink.send(m.Failed(block.first, block.end, block.epoch, _CANCELLED))

    def _in_time(self, blocks: list[Block], now: float) -> list[Block]:
        """Give back those that would not end before the allocation does."""
        for block in blocks:
            if now + block.template.least_seconds >= self._ends:
                self._give_back(block)
        return [block for block in blocks if now + block.template.least_seconds < self._ends]

    def _on_holds(self, message: m.GangRequests, now: float) -> None:
        if gone := self._held.replace(message.requests):
            for slot in self._slots.values():
                if slot.blocks[0].team and (slot.blocks[0].first, slot.blocks[0].epoch) in gone:
                    self._interrupt(slot)

    def _interrupt(self, slot: _Slot) -> None:
        slot.marks += [(block.first, block.end, m.KILL) for block in slot.blocks]
        if slot.lingers:
            self._apply_marks(slot)

    def _on_signal(self, message: m.Signal, now: float) -> None:
        for slot in self._slots.values():
            block = slot.blocks[0]
            named = any(first <= block.first < end for first, end in message.spans)
            if named and slot.lingers and not isinstance(block.template.work, Function):
                if message.number == m.INTERRUPT:
                    self._interrupt(slot)
                else:
                    self._actions.append(SendSignal(slot.number, -message.number if message.group else message.number))

    def _on_take_back(self, message: m.TakeBack, now: float) -> None:
        self._uplink.send(m.Returned(self._queue.pop_blocks(message.needs, message.count)))

    def _on_set_aside(self, message: m.Quarantine, now: float) -> None:
        self._node = replace(self._node, state="sick")
        self._uplink.send(m.NodesChanged([self._node]))

    def _on_pause(self, message: m.Pause, now: float) -> None:
        self._paused = message.paused

    def _on_mark(self, message: m.Mark, now: float) -> None:
        marked: RangeMap[None] = RangeMap()
        for first, end in message.spans:
            marked.assign(first, end, None)
            if message.mark != m.LEND:
                for block in self._queue.remove(first, end):
                    self._give_back(block)
        for slot in self._slots.values():
            hit = [(low, high, message.mark) for b in slot.blocks for low, high, _ in marked.get(b.first, b.end)]
            slot.marks += hit
            if hit and slot.lingers:
                self._apply_marks(slot)

    def _on_audit(self, message: m.Audit, now: float) -> None:
        self._audit, self._paused = message.number, message.paused
        self._unjudged.clear()
        if self._steering:
            self._steering.report_again()
        self._contexts.update((context.key, context) for context in message.contexts)
        claims: RangeMap[int] = RangeMap()
        for claim in message.claims:
            claims.put(*claim)

        def unclaimed(block: Block) -> list[tuple[int, int]]:
            """Also strikes off the claims that this block answers."""
            stale = claims.gaps(block.first, block.end)
            for first, end, epoch in claims.get(block.first, block.end):
                if epoch == block.epoch:
                    claims.take(first, end)
                else:
                    stale.append((first, end))
            return stale

        for block in list(self._queue):
            for span in unclaimed(block):
                self._queue.remove(*span)
        for slot in self._slots.values():
            slot.marks += [(*span, m.KILL | _DISOWN) for block in slot.blocks for span in unclaimed(block)]
            if slot.lingers:
                self._apply_marks(slot)
        if claims:
            self._actions.append(ReadAttempts(message.number, list(claims)))
        else:
            self._on_recalled(AttemptsRead(message.number, []), now)

    def _on_recalled(self, event: AttemptsRead, now: float) -> None:
        if event.audit != self._audit:
            return
        for record in event.records:
            if record.failure:
                self._uplink.send(m.Failed(record.first, record.end, record.epoch, record.failure))
            else:
                self._uplink.send(m.Done(record.first, record.end, record.epoch, record.values))
        held = list(self._queue)
        for slot in self._slots.values():
            held += [part for part, mark in _split(slot.blocks, slot.marks) if not mark & _DISOWN]
            if slot.lingers:
                self._uplink.note(m.Started, slot.blocks[0].first, slot.blocks[0].end, slot.blocks[0].epoch)
        bare = [replace(block, args=None, inputs=None) for block in held]
        holds, grants = tuple(self._held.holds.values()), tuple(self._held.grants.values())
        self._uplink.send(m.AuditReply(event.audit, bare, [self._node], holds, grants))
        if self._has_callers:
            self._callers.ask_again()

    # From the executors.

    def _on_ran(self, event: BatchProgressed, now: float) -> None:
        slot = self._slots[event.slot]
        if event.ends:
            self._batcher.learn(slot.blocks, len(event.ends), event.ends[-1] - event.start, now)
            self._finish(slot, event)
        rest = slot.blocks
        if event.then == "over":
            del self._slots[slot.number]
            self._pool.release(slot.booking)
        else:
            head = rest[0]
            slot.blocks = [head.part(head.first, head.first + 1)]
            rest = [head.part(head.first + 1, head.end), *rest[1:]] if head.count > 1 else rest[1:]
            self._linger(slot, event, now)
        for block, mark in _split(rest, slot.marks):
            if self._has_callers:
                self._callers.remove(block.first)
            if mark & (m.KILL | m.WITHDRAW) or block.team:
                self._give_back(block)
            else:
                self._queue.push(block)
        if rest and slot.lingers:
            self._uplink.hurry(at_once=True)  # an idle sibling may want them

    def _finish(self, slot: _Slot, event: BatchProgressed) -> None:
        """Journal and report the tasks that have ended, and take them off the front of the slot."""
        failure = event.failure
        if slot.verdict or slot.warned == "allocation":  # Whatever its exit status, it may have left work undone.
            failure = replace(slot.verdict or _CANCELLED, stderr=failure.stderr if failure else b"")
        good = len(event.ends) - (failure is not None)
        start, at, used = event.start, 0, 0
        while at < len(event.ends):
            block = slot.blocks[used]
            count = min(block.count, good - at) if at < good else 1
            ends, usage = event.ends[at : at + count], event.usage and event.usage[at : at + count]
            if failure and at == good:
                self._fail(block, start, ends, replace(failure, node=self._node.name), usage)
            else:
                self._succeed(block, start, ends, event.values and event.values[at : at + count], usage)
            start, at = ends[-1], at + count
            if count < block.count:
                slot.blocks[used] = block.part(block.first + count, block.end)
            else:
                used += 1
        del slot.blocks[:used]

    def _succeed(
        self, block: Block, start: float, ends: list[float], values: list[bytes] | None, usage: _Usages
    ) -> None:
        self._streak = 0
        if self._steering:
            self._steering.learn(block, start, ends)
        first, end = block.first, block.first + len(ends)
        if block.template.collect:
            if block.template.origin and values and _is_member(block):
                values = [self._callers.seal(first, values[0])]
            self._uplink.send(m.Done(first, end, block.epoch, values))
        else:
            values = None
            self._uplink.note(m.Done, first, end, block.epoch)
        self._actions.append(Write(_finished(block, start, ends, values, None, usage)))

    def _fail(self, block: Block, start: float, ends: list[float], failure: Failure, usage: _Usages) -> None:
        if self._has_callers:
            self._callers.remove(block.first)
        self._streak += failure.cause != "cancelled"
        if block.template.cautious and self._uplink.is_attached:
            self._unjudged.add(block.first)
        self._actions.append(Write(_finished(block, start, ends, None, failure, usage)))
        self._uplink.send(m.Failed(block.first, block.first + 1, block.epoch, failure, self._streak))

    def _linger(self, slot: _Slot, event: BatchProgressed, now: float) -> None:
        block = slot.blocks[0]
        if not slot.lingers:
            slot.lingers = True
            start = event.ends[-1] if event.ends else event.start
            self._actions.append(Write(Began(block.first, block.epoch, block.attempt, start, _members(block))))
            if block.template.collect:
                self._uplink.send(m.Started(block.first, block.end, block.epoch))
            else:
                self._uplink.note(m.Started, block.first, block.end, block.epoch)
            self._apply_marks(slot)
        if event.then == "running":
            slot.since = slot.active = now
            self._check_clock(slot, now)

    def _apply_marks(self, slot: _Slot) -> None:
        block, mark = _split(slot.blocks, slot.marks)[0]
        if mark & m.KILL:
            self._kill(slot, _CANCELLED)
        elif mark & m.WITHDRAW:
            self._uplink.send(m.Started(block.first, block.end, block.epoch))
        if mark & m.LEND:
            self._pool.release(ResourceLease(slot.booking.cores, (), 0, 0))
            slot.booking = replace(slot.booking, cores=())

    def _on_wrote(self, event: OutputWritten, now: float) -> None:
        slot = self._slots[event.slot]
        slot.active = now
        block = next(block for block in slot.blocks if block.first <= event.id < block.end)
        self._actions.append(Write(Output(event.id, block.epoch, event.stream, event.data)))
        if isinstance(block.template.work, Function):
            since, spent = self._echo if now - self._echo[0] < 1 else (now, 0)
            self._echo = since, spent + len(event.data)
            if spent + len(event.data) <= _ECHO_BYTES:
                self._uplink.send(m.Printed(event.id, event.stream, event.data))
            elif spent <= _ECHO_BYTES:
                notice = f"\ncovey: too much output to show here; `covey logs {event.id}` has it all\n"
                self._uplink.send(m.Printed(event.id, 2, notice.encode()))

    def _on_sampled(self, event: UsageSampled, now: float) -> None:
        slot = self._slots[event.slot]
        if event.progressed:
            slot.active = now
        needs = slot.blocks[0].template.needs
        if needs.memory and event.memory > (limit := needs.memory * (needs.ranks or 1)):
            self._kill(slot, Failure("memory", f"used {show_size(event.memory)} of {show_size(limit)}"))

    def _on_cut_off(self, event: CutOff, now: float) -> None:
        self._cut_off = True

    def _on_exhausted(self, event: StepLimitReached, now: float) -> None:
        self._ends = min(self._ends, now)

    def _check_clock(self, slot: _Slot, now: float) -> None:
        template = slot.blocks[0].template
        timeout, stall = template.timeout or math.inf, template.stall or math.inf
        warning = math.inf
        if template.signal and not slot.warned:
            warning = min(slot.since + timeout, self._ends) - template.signal[1]
            if now >= warning:
                slot.warned, warning = "timeout" if slot.since + timeout <= self._ends else "allocation", math.inf
                self._actions.append(SendSignal(slot.number, template.signal[0]))
        if now >= slot.since + timeout:
            self._kill(slot, Failure("timeout", f"ran for more than {show_duration(timeout)}"))
        elif now >= slot.active + stall:
            self._kill(slot, Failure("stalled", f"showed no progress for {show_duration(stall)}"))
        elif template.timeout or template.stall or warning < math.inf:
            if len(self._deadlines) > 2 * len(self._slots) + 64:
                self._deadlines = [entry for entry in self._deadlines if entry[1] in self._slots]
                heapify(self._deadlines)
            heappush(self._deadlines, (min(slot.since + timeout, slot.active + stall, warning), slot.number))

    def _kill(self, slot: _Slot, verdict: Failure) -> None:
        if slot.verdict is None:
            slot.verdict = verdict
            self._actions.append(KillTask(slot.number))

    # Deciding.

    def _on_drained(self, event: TurnEnded, now: float) -> None:
        while self._deadlines and self._deadlines[0][0] <= now:
            if slot := self._slots.get(heappop(self._deadlines)[1]):
                self._check_clock(slot, now)
        if now >= self._ends and self._node.state != "stopped":
            self._node = replace(self._node, state="stopped", ends=self._ends)
            self._uplink.send(m.NodesChanged([self._node]))
            for slot in self._slots.values():
                self._give_up_if_too_long(slot, now)
                self._interrupt(slot)
        if self._node.state in ("sick", "stopped"):
            for block in self._queue.remove(0, sys.maxsize):
                self._give_back(block)
        elif self._steering:
            self._fill_steered(self._steering, now)
        elif not (self._paused or self._unjudged or self._cut_off):
            self._fill(now)
        if self._held.changed:
            self._held.changed = False
            self._uplink.send(m.GangGrants(list(self._held.grants.values())))
        if len(self._queue) <= self._low_water or self._pool.cores:
            self._uplink.hurry(at_once=not self._slots)
        if self._uplink.flush(now, self._batcher.appetite, self._actions):
            self._low_water = len(self._queue) // 2

    def _give_up_if_too_long(self, slot: _Slot, now: float) -> None:
        """At the allocation's end. Such a task would otherwise use up one allocation after another."""
        block, ran = slot.blocks[0], now - slot.since
        if slot.lingers and not block.template.signal and block.attempt >= 2 and ran > 0.8 * (now - self._began):
            way_out = "ask for a longer walltime, or give it a signal if it can go on from a checkpoint"
            self._kill(slot, Failure("unfit", f"did not end in a whole allocation of {show_duration(ran)}; {way_out}"))

    def _fill_steered(self, steering: "PolicyRunner", now: float) -> None:
        steering.revise_ranks(now)
        if not (self._paused or self._unjudged or self._cut_off or steering.fault):
            self._fill(now)
        for message in steering.take_news():
            self._uplink.send(message)

    def _fill(self, now: float) -> None:
        """Start tasks in order until one does not fit, and then those that cannot delay it."""
        queue, pool = self._queue, self._pool
        if self._held.holds and (waiting := self._held.grant()):
            self._backfill(waiting, queue.shapes(), now)
            return
        while pool.cores and len(queue):
            needs = queue.front()
            booking = pool.book(needs)
            if booking is None:
                self._backfill(needs, queue.shapes()[1:], now)
                return
            self._start(needs, booking, now, batch=True)

    def _backfill(self, blocked: Needs, shapes: list[Needs], now: float) -> None:
        if self._steering and not self._steering.backfill:
            return
        reservation = None
        for needs in shapes:
            while self._queue.count(needs) and not any(self._pool.lacks(needs)):
                held = ((now, booking) for booking in self._held.bookings.values())
                running = chain(((slot.due, slot.booking) for slot in self._slots.values()), held)
                reservation = reservation or BackfillReservation(self._pool, blocked, running, now)
                template = self._queue.head(needs).template
                spare = reservation.spares(needs)
                if not spare and not reservation.outlasts(template.expected or template.timeout):
                    break
                booking = self._pool.book(needs)
                assert booking
                self._start(needs, booking, now, batch=spare)

    def _start(self, needs: Needs, booking: ResourceLease, now: float, batch: bool) -> None:
        most = -(-self._queue.count(needs) // self._pool.capacity.slots(needs)) if batch else 1
        blocks = self._batcher.draw(self._queue, needs, most)
        if self._node.ends and not (blocks := self._in_time(blocks, now)):
            self._pool.release(booking)
        else:
            self._launch(blocks, booking, now)

    def _launch(self, blocks: list[Block], booking: ResourceLease, now: float) -> None:
        template = blocks[0].template
        if template.origin and _is_member(blocks[0]):
            self._callers.add(blocks[0])
        self._serial += 1
        slot = self._slots[self._serial] = _Slot(self._serial, blocks.copy(), booking, now + (template.expected or 0))
        if template.reports_start_at_once and len(blocks) == blocks[0].count == 1:
            self._linger(slot, BatchProgressed(slot.number, now, [], None, None, "starting"), now)
        self._actions.append(StartBatch(self._serial, blocks, booking, self._contexts[template.context]))


def _is_member(block: Block) -> bool:
    return bool(block.template.copies and block.template.copies.size)


def _members(block: Block) -> tuple[GangMember, ...]:
    return block.team.members if block.team else ()


def _finished(
    block: Block, start: float, ends: list[float], values: list[bytes] | None, failure: Failure | None, usage: _Usages
) -> Finished:
    team = _members(block)
    usage = usage if len(team) < 2 else None  # Only this node's processes were counted.
    return Finished(block.first, block.epoch, block.attempt, start, ends, values, failure, usage, team)


def _split(blocks: list[Block], marks: list[tuple[int, int, int]]) -> list[tuple[Block, int]]:
    """Cut blocks into parts whose tasks all bear the same marks."""
    if not marks:
        return [(block, 0) for block in blocks]
    parts = []
    for block in blocks:
        cuts = sorted({block.first, block.end, *(id for e in marks for id in e[:2] if block.first < id < block.end)})
        for first, end in pairwise(cuts):
            mark = 0
            for low, high, bits in marks:
                mark |= bits if low <= first < high else 0
            parts.append((block.part(first, end), mark))
    return parts
