"""This module simulates the process of the root or of a manager, and what each of its turns costs.

One approximation spares turns: a process that has nothing to do, and few children, sleeps through ever more rounds of
heartbeats.
"""

from collections.abc import Callable
from heapq import heappop

from covey.core import events as e
from covey.core.manager.machine import Manager
from covey.core.root.machine import Root
from covey.model import client_messages as r
from covey.model import tree_messages as m
from covey.sim.timed_process import ARRIVAL, EVENT, TURN_ENDED, Platform, TimedProcess
from covey.system.channel import encode

_IDLE_TURNS_BEFORE_SLEEP = 2
_SLEEP_GROWTH = 4.0  # Each further idle turn makes the sleep this many times longer.
_NEGLIGIBLE_LOAD = 0.01  # Heartbeats may be skipped if they take less than this share of the process's time.


class TimedManager(TimedProcess):
    """Runs the root or a manager. `on_action` gets each action but the sending of a packet, with its time."""

    def __init__(
        self,
        platform: Platform,
        machine: Root | Manager,
        parent: TimedProcess | None,
        heartbeat_seconds: float,
        on_action: Callable[[e.Action, float], None] | None = None,
    ) -> None:
        super().__init__(platform, machine, parent)
        self.message_count = 0  # This counts messages to and from its children, without heartbeats.
        self._on_action = on_action
        self._children: dict[str, TimedProcess] = {}
        self._last_received: dict[str, m.Packet] = {}  # The key is the child's name.
        self._heartbeat_seconds = heartbeat_seconds
        self._next_heartbeats = platform.clock.now + heartbeat_seconds
        self._idle_turns = 0

    def add_child(self, name: str, child: TimedProcess) -> None:
        self._children[name] = child

    def reset_statistics(self) -> None:
        self.message_count = 0
        self.busy_seconds = 0.0

    def _work(self, now: float, time: float) -> float:
        inbox = self._inbox
        handle = self.machine.handle
        time += self._costs.manager_turn + self._costs.child * len(self._children)
        self._idle_turns += 1
        actions: list[e.Action] = []
        while inbox and inbox[0][ARRIVAL] <= now:
            self._idle_turns = 0
            event = heappop(inbox)[EVENT]
            time += self._receive(event)
            actions += handle(event, now)
        if now >= self._next_heartbeats:
            time += self._exchange_heartbeats(now)
        actions += handle(TURN_ENDED, now)
        time = self._perform(actions, time)

        self._alarm_delay = 0.0
        may_sleep = self._idle_turns > _IDLE_TURNS_BEFORE_SLEEP
        if may_sleep and self._heartbeat_cost() < _NEGLIGIBLE_LOAD * self._heartbeat_seconds:
            self._alarm_delay = self._heartbeat_seconds * _SLEEP_GROWTH**self._idle_turns
        return time

    def _receive(self, event: e.ClientSent | e.ParentSent | e.ChildSent) -> float:
        """Take note of an event, and return what it costs to handle."""
        costs = self._costs
        if isinstance(event, e.ClientSent):
            blocks = sum(len(request.submissions) for request in event.requests if isinstance(request, r.Submit))
            return costs.block * blocks + 2 * costs.byte * len(encode(event.requests))  # It is journalled too.
        messages = event.packet.messages
        if isinstance(event, e.ParentSent):
            return self._cost_of(event.packet) + costs.block * len(messages)
        self._last_received[event.packet.node] = event.packet
        self.message_count += len(messages)
        listed_nodes = sum([len(each.nodes) for each in messages if isinstance(each, m.NodesChanged | m.AuditReply)])
        return self._cost_of(event.packet) + costs.child_message * len(messages) + costs.listed_node * listed_nodes

    def _heartbeat_cost(self) -> float:
        """Return what one round of heartbeats costs, with a packet to and a packet from each child."""
        return 2 * self._packet_cost * len(self._last_received)

    def _exchange_heartbeats(self, now: float) -> float:
        """Give the machine a heartbeat from each child, and return what that round costs."""
        cost = self._heartbeat_cost()
        rounds_slept_through = (now - self._next_heartbeats) // self._heartbeat_seconds
        self.busy_seconds += cost * rounds_slept_through
        self._next_heartbeats = now + self._heartbeat_seconds
        handle = self.machine.handle
        for name, last in self._last_received.items():
            if self._children[name].last_packet_up is last:  # A heartbeat cannot pass a packet that is on its way.
                handle(e.ChildSent(m.Packet(name, last.incarnation, last.session, last.sequence, [])), now)
        return cost

    def _perform(self, actions: list[e.Action], time: float) -> float:
        """Perform the actions one after the other from `time` on, and return when the last has been paid for."""
        costs = self._costs
        if self._files and any(type(action) is e.Write for action in actions):
            time = self._files.operate(time)  # The root waits for its journal.
        for action in actions:
            if not isinstance(action, e.FindParent):  # An idle manager orders this, since it gets no heartbeats here.
                self._idle_turns = 0
            if isinstance(action, e.SendDown):
                packet = action.packet
                self.message_count += len(packet.messages)
                time += self._cost_of(packet) + costs.block * len(packet.messages)
                self._send(self._children[packet.node], e.ParentSent(packet), time)
            elif isinstance(action, e.SendUp):
                time += self._cost_of(action.packet)
                self._send_up(action.packet, time)
            else:
                if isinstance(action, e.WriteStatus) and action.nodes:
                    time += costs.listed_node * len(action.nodes)
                elif isinstance(action, e.Write):
                    time += costs.journal_record
                elif isinstance(action, e.SendReplies):
                    time += costs.byte * len(encode(action.replies))
                if self._on_action:
                    self._on_action(action, time)
        return time
