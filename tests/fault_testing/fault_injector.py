"""This module injects seeded faults: crashes, pauses, power cuts, and a network that delays and loses packets."""

from collections import Counter
from collections.abc import Callable
from random import Random

from covey.core.events import Interrupted
from covey.model import tree_messages as m
from covey.model.nodes import ROOT
from fault_testing.simulated_tree import SimulatedProcess, SimulatedTree

_Fault = Callable[[SimulatedProcess], None]

_TRIGGER_MESSAGES = (
    m.ReleaseCores,
    m.Hello,
    m.Audit,
    m.AuditReply,
    m.Assign,
    m.TakeBack,
    m.Returned,
    m.Cancel,
    m.Started,
    m.Done,
    m.BulkReport,
    m.Await,
    m.Failed,
)
"""Recovery is hardest from a fault that comes while one of these messages is on a link."""

_BRIEF_FAULTS = {"crash", "crash mid turn", "kill manager", "kill root", "interrupt", "reconnect"}

_SLOW_LATENCY = 15.0  # A slowed node's packets take up to this many seconds.
_RECONNECT_SECONDS = 0.2
_CRASH_LOOP_REPEATS = 16
_CRASH_LOOP_SECONDS = 0.25


def draw_fault_count(rng: Random) -> int:
    """Return how many faults a scenario is to have."""
    return rng.choice([1, 2, 4, 7, 12])


class FaultInjector:
    """Injects a random fault when it is asked to, and is the network that the tree's packets cross."""

    def __init__(
        self, rng: Random, tree: SimulatedTree, log: Callable[[str], None], on_power_cut: Callable[[], None]
    ) -> None:
        self.injected: Counter[str] = Counter()  # The key is the kind of fault.
        self._rng = rng
        self._tree = tree
        self._log = log
        self._on_power_cut = on_power_cut
        self.latency = rng.choice([0.0002, 0.0002, 0.01, 0.2])  # No packet takes longer, until there is a fault.
        self._loss_rate = 0.0
        self._unreachable_until: dict[tuple[str, str], float] = {}  # The key is the sender and the receiver.
        self._slow_until: dict[str, float] = {}  # The key is the sender.
        self._faults = self._draw_kinds_of_fault()
        self._triggers: list[type[m.Message]] = []

    def _draw_kinds_of_fault(self) -> list[_Fault]:
        """Return the faults that this scenario chooses from. One that is listed twice is twice as likely."""
        faults: list[_Fault] = [self._crash, self._crash, self._crash_mid_turn]
        faults += [self._interrupt, self._kill_all, self._cut_power]
        if self._tree.config.depth:
            faults += [self._crash, self._lose_host, self._crash_loop, self._kill_root, self._lose_packets]
            faults += [self._partition, self._partition, self._delay_packets, self._reconnect, self._pause]
        faults.append(self._pause)
        if self._tree.config.depth and self._rng.random() < 0.15:  # These must never make a success run again.
            return [self._kill_manager]
        if self._rng.random() < 0.5:  # A few kinds, often, reach states that a mix of all seldom does.
            return self._rng.sample(faults, 2)
        return faults

    def packet_seconds(self, sender: SimulatedProcess, receiver: SimulatedProcess) -> float | None:
        """Return how long a packet takes, or None if it is lost."""
        if not self._tree.config.depth:
            return 0.0
        now = self._tree.clock.now
        if self._unreachable_until.get((sender.name, receiver.name), 0.0) > now:
            return None
        if self._loss_rate and self._rng.random() < self._loss_rate:
            return None
        is_slow = self._slow_until.get(sender.name, 0.0) > now
        latency = _SLOW_LATENCY if is_slow else self.latency
        return self._rng.random() * latency

    @property
    def has_spared_launchers(self) -> bool:
        """Whether nothing has happened but that managers or the root have died, or links have broken for a moment."""
        launchers = (process for process in self._tree.processes() if self._tree.specs[process.name].hardware)
        # A new manager starts another launcher in place of one that is still loading, and so replaces that.
        are_the_first = all(process.alive and process.incarnation == 1 for process in launchers)
        return self.injected.keys() <= _BRIEF_FAULTS and are_the_first

    # When faults come.

    def inject(self, victim: SimulatedProcess | None = None) -> None:
        """Inject a random fault now. It hits `victim` if that is alive, and otherwise a random process."""
        alive = [process for process in self._tree.processes() if process.alive]
        if not alive:
            return
        fault = self._rng.choice(self._faults)
        if victim is None or not victim.alive:
            victim = self._rng.choice(alive)
        name = fault.__name__.removeprefix("_").replace("_", " ")
        self.injected[name] += 1
        self._log(f"FAULT: {name} ({victim})")
        fault(victim)

    def add_trigger(self) -> None:
        """Arrange for a fault at one end of a link, just as the next message of a random kind is on that link."""
        self._triggers.append(self._rng.choice(_TRIGGER_MESSAGES))

    def clear_triggers(self) -> None:
        self._triggers.clear()

    def on_packet_sent(self, sender: SimulatedProcess, packet: m.Packet) -> None:
        """Fire the first trigger that waits for one of this packet's messages."""
        for kind in self._triggers:
            if any(isinstance(message, kind) for message in packet.messages):
                self._triggers.remove(kind)
                receiver = sender.parent if packet.node == sender.name else self._tree.newest(packet.node)
                delay = self._rng.choice([0.0, 2 * self.latency * self._rng.random()])
                self._tree.clock.after(delay, self.inject, self._rng.choice([sender, receiver]))
                return

    def _draw_outage_seconds(self) -> float:
        """Return a time too short to be noticed, or long enough that a node is quiet, or lost, or its successor too."""
        return self._rng.choice([0.3, 5.0, 16.0, 16.0, 60.0]) * self._rng.uniform(0.6, 1.0)

    # Faults of processes.

    def _crash(self, victim: SimulatedProcess) -> None:
        self._tree.kill(victim)

    def _crash_mid_turn(self, victim: SimulatedProcess) -> None:
        victim.crash_after(actions=self._rng.randrange(12))

    def _lose_host(self, victim: SimulatedProcess) -> None:
        self._tree.kill(victim, tell_parent=False)

    def _crash_loop(self, victim: SimulatedProcess, repeats: int = _CRASH_LOOP_REPEATS) -> None:
        """Kill the victim and each of its successors, for long enough that its parent may give up."""
        self._tree.kill(self._tree.newest(victim.name))
        if repeats:
            self._tree.clock.after(_CRASH_LOOP_SECONDS, self._crash_loop, victim, repeats - 1)

    def _kill_root(self, victim: SimulatedProcess) -> None:
        self._tree.kill(self._tree.root)

    def _kill_manager(self, victim: SimulatedProcess) -> None:
        """Kill the victim, or its parent if it is a launcher. That may be the root."""
        is_launcher = self._tree.specs[victim.name].hardware
        self._tree.kill(self._tree.newest(self._tree.parents[victim.name]) if is_launcher else victim)

    def _interrupt(self, victim: SimulatedProcess) -> None:
        victim.post(Interrupted("interrupted"))

    def _kill_all(self, victim: SimulatedProcess) -> None:
        self._tree.kill_all()

    def _cut_power(self, victim: SimulatedProcess) -> None:
        """Kill every process, and let each journal lose all, none or some of the records that were not synced."""
        self._tree.kill_all()
        for process in self._tree.processes():
            written = len(process.journal)
            between = self._rng.randint(process.synced, written)
            process.truncate_journal(self._rng.choice([process.synced, written, between]))
        self._on_power_cut()

    def _pause(self, victim: SimulatedProcess) -> None:
        # At depth 0, the root and its launcher are one real process.
        paused = [victim] if self._tree.config.depth else list(self._tree.processes())
        sends_heartbeats = self._rng.random() >= 0.8
        for process in paused:
            process.pause(sends_heartbeats=sends_heartbeats)
        self._tree.clock.after(self._draw_outage_seconds(), self._unpause, paused)

    def _unpause(self, processes: list[SimulatedProcess]) -> None:
        for process in processes:
            process.unpause()

    # Faults of the network.

    def _choose_link(self, victim: SimulatedProcess) -> tuple[str, str]:
        """Return the child and the parent of the victim's link upwards, or for the root of a random link downwards."""
        child = victim.name
        if child == ROOT:
            child = self._rng.choice(self._tree.specs[ROOT].children).name
        return child, self._tree.parents[child]

    def _partition(self, victim: SimulatedProcess) -> None:
        """Cut a link for a while, in one direction or in both."""
        child, parent = self._choose_link(victim)
        up = (child, parent)
        down = (parent, child)
        directions = self._rng.choice([[up], [down], [up, down]])
        until = self._tree.clock.now + self._draw_outage_seconds()
        for direction in directions:
            self._unreachable_until[direction] = until

    def _reconnect(self, victim: SimulatedProcess) -> None:
        """Break a link that is made again in a moment."""
        child, parent = self._choose_link(victim)
        until = self._tree.clock.now + _RECONNECT_SECONDS
        for direction in (child, parent), (parent, child):
            self._unreachable_until[direction] = max(self._unreachable_until.get(direction, 0.0), until)

    def _delay_packets(self, victim: SimulatedProcess) -> None:
        self._slow_until[victim.name] = self._tree.clock.now + self._rng.uniform(0, 3)

    def _lose_packets(self, victim: SimulatedProcess) -> None:
        self._loss_rate = self._rng.choice([0.03, 0.2])
        self._tree.clock.after(self._rng.uniform(1, 10), self._stop_losing_packets)

    def _stop_losing_packets(self) -> None:
        self._loss_rate = 0.0
