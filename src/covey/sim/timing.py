"""The real machines in fair weather, each in a process that is busy for as long as its work takes.

- A process takes all events that have arrived, and nothing else until it has paid for them and for its actions.
  Each action takes effect at the moment when it has been paid for.
- Nothing fails, so nothing is journalled, and launchers do not listen for heartbeats. Managers hear and pay for them.
- Two approximations spare turns. A launcher may notice a task's end late, by SLACK of the task's length and at most
  by MOST_SLACK. And a manager that has nothing to do, and few children, sleeps through ever more heartbeats.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from heapq import heappop, heappush
from itertools import count
from typing import Any, Literal

from covey.core import events as e
from covey.core.launcher.machine import Launcher
from covey.core.manager.machine import Manager
from covey.core.root.machine import Root
from covey.executors.function.protocol import LINGER
from covey.model import client_messages as r
from covey.model import tree_messages as m
from covey.model.task_spec import Function
from covey.sim.clock import Clock
from covey.sim.costs import COOLING, Costs
from covey.sim.cpus import Cpus

SLACK = 0.002
MOST_SLACK = 0.002
_LIGHT = 0.01  # of a manager's time, that heartbeats take
_DRAINED = e.TurnEnded()
_serial = count()


class Process:
    def __init__(self, clock: Clock, costs: Costs, cpus: Cpus | None, machine: Root | Manager | Launcher) -> None:
        self.machine = machine
        self.parent: Branch | None = None
        self.hop = costs.wire + costs.network
        self.last: m.Packet | None = None  # to the parent
        self.busy = 0.0  # seconds, in all
        self._clock, self._costs, self._cpus = clock, costs, cpus
        self._pending: list[tuple[float, int, float, Any]] = []  # arrival, serial, when to wake for it, event
        self._wake = math.inf
        self._free = self._doze = 0.0
        self.wake(clock.now)

    def post(self, time: float, event: e.Event) -> None:
        heappush(self._pending, (time, next(_serial), time, event))
        self.wake(time)

    def wake(self, time: float) -> None:
        time = max(time, self._free)
        if time < self._wake:
            self._wake = time
            self._clock.at(time, self._turn, time)

    def _turn(self, now: float) -> None:
        if now == self._wake:
            self._wake = -math.inf
            if self._cpus:
                self._cpus.run(self._take_turn, self._costs.cold + self._costs.turn)
            else:
                self._take_turn(now)

    def _take_turn(self, now: float) -> float:
        cold = self._costs.cold * min(1.0, (now - self._free) / COOLING)
        self._free = self._work(now, now + cold)
        self.busy += self._free - now
        self._wake = math.inf
        alarm = self.machine.alarm + self._doze
        self.wake(min(alarm, self._pending[0][2]) if self._pending else alarm)
        return self._free

    def _work(self, now: float, time: float) -> float:
        """Handle what has arrived by `now`, beginning at `time`, and give the moment when that is done."""
        raise NotImplementedError

    def _send(self, receiver: "Process", event: e.Event, time: float) -> None:
        if self._cpus and self.hop:
            self._cpus.spend(time, self._costs.wire, lambda end: receiver.post(end, event))
        else:
            receiver.post(time + self.hop, event)


class Branch(Process):
    """The root or a manager."""

    def __init__(self, clock: Clock, costs: Costs, cpus: Cpus | None, machine: Root | Manager, beat: float) -> None:
        super().__init__(clock, costs, cpus, machine)
        self.children: dict[str, Process] = {}
        self.on_action: Callable[[e.Action, float], None] = lambda action, time: None
        self.messages = 0  # to and from its children, without heartbeats
        self._beat, self._next_beat = beat, clock.now + beat
        self._quiet_turns = 0
        self._heard: dict[str, m.Packet] = {}

    def _work(self, now: float, time: float) -> float:
        costs, pending, handle = self._costs, self._pending, self.machine.handle
        actions: list[e.Action] = []
        time += costs.turn + costs.child * len(self.children)
        self._quiet_turns += 1
        while pending and pending[0][0] <= now:
            self._quiet_turns = 0
            event = heappop(pending)[3]
            time += self._price(event)
            actions += handle(event, now)
        beats = 2 * costs.packet * len(self._heard) * bool(self.hop)
        if now >= self._next_beat:
            self.busy += beats * ((now - self._next_beat) // self._beat)  # those that it slept through
            self._next_beat = now + self._beat
            for name, last in self._heard.items():
                if self.children[name].last is last:  # Otherwise a packet is on its way, and no heartbeat passes that.
                    handle(e.ChildSent(m.Packet(name, last.epoch, last.session, last.sequence, [])), now)
            time += beats
        for action in (*actions, *handle(_DRAINED, now)):
            self._quiet_turns *= isinstance(action, e.FindParent)
            if isinstance(action, e.SendDown):
                messages = action.packet.messages
                self.messages += len(messages)
                time += costs.packet * bool(self.hop) + costs.block * len(messages)
                self._send(self.children[action.packet.node], e.ParentSent(action.packet), time)
            elif isinstance(action, e.SendUp):
                assert self.parent
                self.last = action.packet
                time += costs.packet
                self._send(self.parent, e.ChildSent(action.packet), time)
            else:
                if isinstance(action, e.WriteStatus) and action.nodes:
                    time += costs.listed * len(action.nodes)
                self.on_action(action, time)
        dozing = self._quiet_turns > 2 and beats < _LIGHT * self._beat
        self._doze = self._beat * 4.0**self._quiet_turns if dozing else 0.0
        return time

    def _price(self, event: e.Event) -> float:
        costs = self._costs
        if isinstance(event, e.ClientSent):
            return costs.block * sum(len(each.tasks) for each in event.requests if isinstance(each, r.Submit))
        assert isinstance(event, e.ChildSent | e.ParentSent)
        messages, price = event.packet.messages, costs.packet * bool(self.hop)
        if isinstance(event, e.ParentSent):
            return price + costs.block * len(messages)
        self._heard[event.packet.node] = event.packet
        self.messages += len(messages)
        listed = sum([len(each.nodes) for each in messages if isinstance(each, m.NodesChanged | m.AuditReply)])
        return price + costs.report * len(messages) + costs.listed * listed


class Leaf(Process):
    """A launcher with its executors. Task `id` lasts `seconds[id]`, over the node's speed, and then the delay."""

    def __init__(
        self,
        clock: Clock,
        costs: Costs,
        cpus: Cpus | None,
        machine: Launcher,
        seconds: Sequence[float],
        speed: float,
        delay: float,
    ) -> None:
        super().__init__(clock, costs, cpus, machine)
        self._seconds, self._speed, self._delay = seconds, speed, delay

    def _work(self, now: float, time: float) -> float:
        costs, pending, handle = self._costs, self._pending, self.machine.handle
        time += costs.launcher_turn
        actions: list[e.Action] = []
        while pending and pending[0][0] <= now:
            event = heappop(pending)[3]
            if type(event) is e.BatchProgressed:
                time += costs.ran
            else:
                time += costs.packet * bool(self.hop) + costs.block * len(event.packet.messages)
            actions += handle(event, now)
        for action in (*actions, *handle(_DRAINED, now)):
            if type(action) is e.StartBatch:
                time += costs.start
                self._run(action, time) if self._cpus is None else self._share(self._cpus, action, time)
            elif type(action) is e.SendUp:
                assert self.parent
                self.last = action.packet
                time += costs.packet * bool(self.hop)
                self._send(self.parent, e.ChildSent(action.packet), time)
        return time

    def _terms(self, order: e.StartBatch) -> tuple[float, float]:
        """The overhead of a batch's first task, and of each later one."""
        costs = self._costs
        if isinstance(order.blocks[0].template.work, Function):
            return costs.function + costs.call, costs.function
        return costs.command, costs.command

    def _run(self, order: e.StartBatch, time: float) -> None:
        """Go through a batch as a worker does, which stops at the task that is running when it lingers."""
        pending, slot = self._pending, order.slot
        overhead, each = self._terms(order)
        start, linger = time, time + LINGER
        ends: list[float] = []
        for block in order.blocks:
            for id in range(block.first, block.first + block.count):
                seconds = self._seconds[id] / self._speed + self._delay
                time = time + overhead + seconds
                overhead = each
                if time > linger:
                    slack = min(SLACK * seconds, MOST_SLACK)
                    running = e.BatchProgressed(slot, start, ends, [b""] * len(ends), None, "running")
                    over = e.BatchProgressed(slot, ends[-1] if ends else start, [time], [b""], None, "over")
                    heappush(pending, (linger, next(_serial), min(linger + 8 * slack, time), running))
                    heappush(pending, (time, next(_serial), time + slack, over))
                    return
                ends.append(time)
        heappush(
            pending, (time, next(_serial), time, e.BatchProgressed(slot, start, ends, [b""] * len(ends), None, "over"))
        )

    def _share(self, cpus: Cpus, order: e.StartBatch, start: float) -> None:
        """The same, where each task must first wait for a CPU."""
        first, each = self._terms(order)
        ids: Iterator[int] = (id for block in order.blocks for id in range(block.first, block.end))
        ends: list[float] = []
        id, lingers, over = next(ids), False, False

        def report(time: float, then: Literal["running", "over"]) -> None:
            nonlocal start, ends
            self.post(time, e.BatchProgressed(order.slot, start, ends, [b""] * len(ends), None, then))
            start, ends = ends[-1] if ends else start, []

        def begin(time: float) -> None:
            self._clock.at(time + self._seconds[id] / self._speed + self._delay, end)

        def end() -> None:
            nonlocal id, over
            ends.append(now := self._clock.now)
            id = 0 if lingers else next(ids, 0)
            if id:
                cpus.spend(now, each, begin)
            else:
                over = True
                report(now, "over")

        def linger() -> None:
            nonlocal lingers
            if not over:
                lingers = True
                report(self._clock.now, "running")

        cpus.spend(start, first, begin)
        self._clock.at(start + LINGER, linger)
