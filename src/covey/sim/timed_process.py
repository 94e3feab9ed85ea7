"""This module holds the base of the simulated processes, each of which is busy for as long as its work takes.

- A process takes all events that have arrived, and nothing else until it has paid for them and for its actions.
- Each action takes effect at the moment when it has been paid for.
- Nothing fails, so no journal is kept, although each write is paid for.
- Launchers do not listen for heartbeats. Managers hear and pay for them.

A large simulation takes millions of turns, so the methods of a turn make few calls, and queue plain tuples.
"""

import math
from collections import deque
from heapq import heappush
from itertools import count
from typing import Any, Final

from msgspec import Struct

from covey.core import events as e
from covey.model.tree_messages import Packet
from covey.sim.clock import Clock
from covey.sim.cpu_costs import CACHE_COOLING_SECONDS, Costs
from covey.sim.shared_cpus import SharedCpus
from covey.sim.shared_file_system import SharedFileSystem
from covey.system.channel import encode

TURN_ENDED = e.TurnEnded()

_QueuedEvent = tuple[float, int, float, Any]
"""The time of an event's arrival, a serial number that breaks ties, the time to wake up for it, and the event."""

# These are positions in such a tuple.
ARRIVAL: Final = 0
_WAKE_TIME: Final = 2
EVENT: Final = 3

_IN_TURN = -math.inf
"""This stands for the time of the next turn while a turn is under way, so that nothing schedules another."""


class Platform(Struct, frozen=True):
    """Holds what all processes of one simulation share."""

    clock: Clock
    costs: Costs
    cpus: SharedCpus | None  # With None, each process has a CPU of its own.
    link_seconds: float  # A packet takes this long. It is 0 if the whole tree is one real process, with no links.
    files: SharedFileSystem | None  # With None, the journals are on a local disk, and cost only CPU time.


class TimedProcess:
    """Schedules the turns of one machine. A subclass says in `_work` what a turn does, and what that costs."""

    def __init__(self, platform: Platform, machine: e.Machine, parent: "TimedProcess | None") -> None:
        self.machine = machine
        self.busy_seconds = 0.0
        self.last_packet_up: Packet | None = None
        self._parent = parent
        self._clock = platform.clock
        self._costs = platform.costs
        self._cpus = platform.cpus
        self._link_seconds = platform.link_seconds
        self._files = platform.files
        self._packet_cost = platform.costs.packet if platform.link_seconds else 0.0
        self._unsent: deque[tuple[TimedProcess, e.Event]] = deque()  # These wait for a shared CPU.
        self._inbox: list[_QueuedEvent] = []  # This is a heap, and has events that are yet to arrive.
        self._serials = count()
        self._next_turn = math.inf
        self._busy_until = 0.0
        self._alarm_delay = 0.0  # The process sleeps this long past its machine's alarm.
        self._wake_at(self._clock.now)

    def post(self, time: float, event: e.Event) -> None:
        """Let an event arrive at this time."""
        heappush(self._inbox, (time, next(self._serials), time, event))
        self._wake_at(time)

    def _wake_at(self, time: float) -> None:
        """Schedule a turn for this time, or for when the process is next free, unless one is due sooner."""
        if time < self._busy_until:
            time = self._busy_until
        if time < self._next_turn:
            self._next_turn = time
            self._clock.at(time, self._on_woken, time)

    def _on_woken(self, now: float) -> None:
        if now != self._next_turn:
            return  # An earlier turn has replaced this one.
        self._next_turn = _IN_TURN
        if self._cpus:
            self._cpus.run(self._take_turn, self._costs.cold_turn + self._costs.manager_turn)
        else:
            self._take_turn(now)

    def _take_turn(self, now: float) -> float:
        """Take a turn, schedule the next one, and return the time at which this one ends."""
        coldness = min(1.0, (now - self._busy_until) / CACHE_COOLING_SECONDS)
        self._busy_until = self._work(now, now + self._costs.cold_turn * coldness)
        self.busy_seconds += self._busy_until - now
        self._next_turn = math.inf
        wake_time = self.machine.alarm + self._alarm_delay
        if self._inbox:
            wake_time = min(wake_time, self._inbox[0][_WAKE_TIME])
        self._wake_at(wake_time)
        return self._busy_until

    def _work(self, now: float, time: float) -> float:
        """Handle what has arrived by `now`. Add the cost of each step to `time`, and return that."""
        raise NotImplementedError

    def _cost_of(self, packet: Packet) -> float:
        """Return what a packet costs at one end of its link."""
        return self._packet_cost + self._costs.byte * len(encode(packet)) if self._link_seconds else 0.0

    def _send_up(self, packet: Packet, time: float) -> None:
        assert self._parent
        self.last_packet_up = packet
        self._send(self._parent, e.ChildSent(packet), time)

    def _send(self, receiver: "TimedProcess", event: e.Event, time: float) -> None:
        if self._cpus and self._link_seconds:
            # Both ends are on one host, where ZeroMQ's threads need a CPU too.
            self._unsent.append((receiver, event))
            self._cpus.spend(time, self._costs.zeromq, self._deliver_oldest)
        else:
            receiver.post(time + self._link_seconds, event)

    def _deliver_oldest(self, arrival: float) -> None:
        receiver, event = self._unsent.popleft()
        receiver.post(arrival, event)
