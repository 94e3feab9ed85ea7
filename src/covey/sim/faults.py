"""Seeded bad luck: an unreliable network, and a schedule of crashes, pauses, partitions and power cuts."""

from collections import Counter
from collections.abc import Callable
from random import Random

from covey.core.events import Interrupted
from covey.model import tree_messages as m
from covey.model.nodes import ROOT
from covey.model.tree_messages import Packet
from covey.sim.world import Process, World

_DELICATE = (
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
    m.Failed,
)


class Faults:
    def __init__(
        self, rng: Random, world: World, narrate: Callable[[str], None], power_was_cut: Callable[[], None]
    ) -> None:
        self._rng, self._world, self._narrate, self._power_was_cut = rng, world, narrate, power_was_cut
        self.struck: Counter[str] = Counter()
        self._latency = rng.choice([0.0002, 0.0002, 0.01, 0.2])
        self._loss = 0.0
        self._cuts: dict[tuple[str, str], float] = {}  # until when one node cannot reach another
        self._slow: dict[str, float] = {}  # until when a node's packets take seconds
        self._kinds = [self._crash, self._crash, self._crash_mid_turn, self._interrupt, self._kill_all, self._cut_power]
        if world.settings.depth:
            self._kinds += [self._crash, self._vanish, self._crash_loop, self._kill_root, self._lose_packets]
            self._kinds += [self._partition, self._partition, self._delay, self._reconnect, self._pause]
        self._kinds.append(self._pause)
        if rng.random() < 0.5:  # A few kinds, often, reach states that a mix of all seldom does.
            self._kinds = rng.sample(self._kinds, 2)
        self._ambushes: list[type] = []

    def transit(self, sender: Process, receiver: Process) -> float | None:
        now, random = self._world.clock.now, self._rng.random
        if not self._world.settings.depth:
            return 0.0
        if self._cuts.get((sender.name, receiver.name), 0.0) > now or (self._loss and random() < self._loss):
            return None
        return random() * (15.0 if self._slow.get(sender.name, 0.0) > now else self._latency)

    def lie_in_wait(self) -> None:
        """Strike at one end of a link just as a message of some kind is on it."""
        self._ambushes.append(self._rng.choice(_DELICATE))

    def cease(self) -> None:
        self._ambushes.clear()

    def sent(self, sender: Process, packet: Packet) -> None:
        for kind in self._ambushes:
            if any(isinstance(message, kind) for message in packet.messages):
                self._ambushes.remove(kind)
                peer = sender.parent if packet.node == sender.name else self._world.incarnations[packet.node][-1]
                delay = self._rng.choice([0.0, 2 * self._latency * self._rng.random()])
                self._world.clock.after(delay, self.strike, self._rng.choice([sender, peer]))
                return

    def strike(self, victim: Process | None = None) -> None:
        """Something goes wrong, now."""
        if alive := [process for process in self._world.processes() if process.alive]:
            kind, victim = self._rng.choice(self._kinds), victim if victim in alive else self._rng.choice(alive)
            name = kind.__name__[1:].replace("_", " ")
            self.struck[name] += 1
            self._narrate(f"FAULT: {name} ({victim})")
            kind(victim)

    def _span(self) -> float:
        """Too short to be noticed, or long enough to be quiet, to be lost, or to lose the successor too."""
        return self._rng.choice([0.3, 5.0, 16.0, 16.0, 60.0]) * self._rng.uniform(0.6, 1.0)

    def _crash(self, victim: Process) -> None:
        self._world.kill(victim)

    def _crash_mid_turn(self, victim: Process) -> None:
        victim.fuse = self._rng.randrange(12)

    def _vanish(self, victim: Process) -> None:
        self._world.kill(victim, noticed=False)

    def _crash_loop(self, victim: Process, left: int = 16) -> None:
        """Each successor dies too, for long enough that its parent may give up."""
        self._world.kill(self._world.incarnations[victim.name][-1])
        if left:
            self._world.clock.after(0.25, self._crash_loop, victim, left - 1)

    def _kill_root(self, _: Process) -> None:
        self._world.kill(self._world.root)

    def _interrupt(self, victim: Process) -> None:
        victim.post(Interrupted("interrupted"))

    def _kill_all(self, _: Process) -> None:
        self._world.kill_all()

    def _cut_power(self, _: Process) -> None:
        self._world.kill_all()
        for process in self._world.processes():
            whole = len(process.journal)
            process.synced = self._rng.choice([process.synced, whole, self._rng.randint(process.synced, whole)])
            del process.journal[process.synced :]
        self._power_was_cut()

    def _pause(self, victim: Process) -> None:
        together = [victim] if self._world.settings.depth else list(self._world.processes())
        mute = self._rng.random() < 0.8
        for process in together:
            process.paused, process.mute = True, mute
        self._world.clock.after(self._span(), self._wake, together)

    def _wake(self, processes: list[Process]) -> None:
        for process in processes:
            process.paused = process.mute = False
            process.wake()

    def _link(self, victim: Process) -> tuple[str, str]:
        child = self._rng.choice(self._world.plans[ROOT].children).name if victim.name == ROOT else victim.name
        return child, self._world.parents[child]

    def _partition(self, victim: Process) -> None:
        child, parent = self._link(victim)
        ways = self._rng.choice([[(child, parent)], [(parent, child)], [(child, parent), (parent, child)]])
        self._cuts.update(dict.fromkeys(ways, self._world.clock.now + self._span()))

    def _reconnect(self, victim: Process) -> None:
        """A connection breaks, and is made again in a moment."""
        child, parent = self._link(victim)
        for way in (child, parent), (parent, child):
            self._cuts[way] = max(self._cuts.get(way, 0.0), self._world.clock.now + 0.2)

    def _delay(self, victim: Process) -> None:
        self._slow[victim.name] = self._world.clock.now + self._rng.uniform(0, 3)

    def _lose_packets(self, _: Process) -> None:
        self._loss = self._rng.choice([0.03, 0.2])
        self._world.clock.after(self._rng.uniform(1, 10), setattr, self, "_loss", 0.0)
