"""The real machines in fair weather, each in a process that is busy for as long as its work takes.

- A process takes all events that have arrived, and nothing else until it has paid for them and for its actions.
  Each action takes effect at the moment when it has been paid for.
- Nothing fails, so nothing is journalled, and launchers do not listen for heartbeats. Managers hear and pay for them.
- Two approximations spare turns. A launcher may notice a task's end late, by SLACK of the task's length and at most
  by MOST_SLACK. And a manager that has nothing to do, and few children, sleeps through ever more heartbeats.
"""

import math
from collections.abc import Callable, Sequence
from heapq import heappop, heappush, heapreplace
from itertools import count
from typing import Any

from covey.core import events as e
from covey.core.launcher import Launcher
from covey.core.manager import Manager
from covey.core.root import Root
from covey.executors.slate import LINGER
from covey.model import messages as m
from covey.model import requests as r
from covey.model.tasks import Function
from covey.sim.clock import Clock
from covey.sim.costs import COOLING, Costs

SLACK = 0.002
MOST_SLACK = 0.002
_LIGHT = 0.01  # of a manager's time, that heartbeats take
_DRAINED = e.Drained()
_serial = count()


class Cpus:
    """A few CPUs that all processes share, as those of a `local` pilot do. First come, first served."""

    def __init__(self, count: int) -> None:
        self._free = [0.0] * count

    def next_free(self, time: float) -> float:
        return max(time, self._free[0])

    def spend(self, time: float, seconds: float) -> float:
        """Give the moment when work that could begin at `time` is done."""
        end = max(time, self._free[0]) + seconds
        heapreplace(self._free, end)
        return end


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
        if now != self._wake:
            return
        self._wake = -math.inf
        begin = self._cpus.next_free(now) if self._cpus else now
        later: list[Callable[[], object]] = []
        cold = self._costs.cold * min(1.0, (begin - self._free) / COOLING)
        self._free = self._work(begin, begin + cold, later)  # It also finds what came while it waited for a CPU.
        self.busy += self._free - begin
        if self._cpus:
            self._cpus.spend(now, self._free - begin)
            for step in later:
                step()
        self._wake = math.inf
        alarm = self.machine.alarm + self._doze
        self.wake(min(alarm, self._pending[0][2]) if self._pending else alarm)

    def _work(self, now: float, time: float, later: list[Callable[[], object]]) -> float:
        """Handle what has arrived by `now`, beginning at `time`, and give the moment when that is done.

        Work that this causes for other threads goes to `later` if CPUs are shared, since this turn has one already.
        """
        raise NotImplementedError

    def _send(self, receiver: "Process", event: e.Event, time: float, later: list[Callable[[], object]]) -> None:
        cpus = self._cpus
        if cpus and self.hop:
            later.append(lambda: receiver.post(cpus.spend(time, self._costs.wire), event))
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

    def _work(self, now: float, time: float, later: list[Callable[[], object]]) -> float:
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
            self._quiet_turns *= isinstance(action, e.Seek)
            if isinstance(action, e.SendDown):
                messages = action.packet.messages
                self.messages += len(messages)
                time += costs.packet * bool(self.hop) + costs.block * len(messages)
                self._send(self.children[action.packet.node], e.ParentSent(action.packet), time, later)
            elif isinstance(action, e.SendUp):
                assert self.parent
                self.last = action.packet
                time += costs.packet
                self._send(self.parent, e.ChildSent(action.packet), time, later)
            else:
                if isinstance(action, e.Publish) and action.nodes:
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
        listed = sum([len(each.nodes) for each in messages if isinstance(each, m.Changed | m.Holding)])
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

    def _work(self, now: float, time: float, later: list[Callable[[], object]]) -> float:
        costs, pending, handle = self._costs, self._pending, self.machine.handle
        time += costs.launcher_turn
        actions: list[e.Action] = []
        while pending and pending[0][0] <= now:
            event = heappop(pending)[3]
            if type(event) is e.Ran:
                time += costs.ran
            else:
                time += costs.packet * bool(self.hop) + costs.block * len(event.packet.messages)
            actions += handle(event, now)
        for action in (*actions, *handle(_DRAINED, now)):
            if type(action) is e.Start:
                time += costs.start
                if self._cpus:
                    later.append(lambda order=action, time=time: self._run(order, time))  # type: ignore[misc]
                else:
                    self._run(action, time)
            elif type(action) is e.SendUp:
                assert self.parent
                self.last = action.packet
                time += costs.packet * bool(self.hop)
                self._send(self.parent, e.ChildSent(action.packet), time, later)
        return time

    def _run(self, order: e.Start, time: float) -> None:
        """Go through a batch as a worker does, which stops at the task that is running after LINGER."""
        costs, cpus, pending, slot = self._costs, self._cpus, self._pending, order.slot
        template = order.blocks[0].template
        each = costs.function if type(template.work) is Function else costs.command
        overhead = each + costs.call if type(template.work) is Function else each
        start, linger = time, time + LINGER
        ends: list[float] = []
        for block in order.blocks:
            for id in range(block.first, block.first + block.count):
                seconds = self._seconds[id] / self._speed + self._delay
                time = (cpus.spend(time, overhead) if cpus else time + overhead) + seconds
                overhead = each
                if time > linger:
                    slack = min(SLACK * seconds, MOST_SLACK)
                    running = e.Ran(slot, start, ends, [b""] * len(ends), None, "running")
                    over = e.Ran(slot, ends[-1] if ends else start, [time], [b""], None, "over")
                    heappush(pending, (linger, next(_serial), min(linger + 8 * slack, time), running))
                    heappush(pending, (time, next(_serial), time + slack, over))
                    return
                ends.append(time)
        heappush(pending, (time, next(_serial), time, e.Ran(slot, start, ends, [b""] * len(ends), None, "over")))
