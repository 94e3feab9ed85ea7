"""The real machines, driven as the runtime drives them: in processes, over links, with journals.

The world decides nothing. How long things take, and which packets arrive, is up to its Conditions.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from functools import partial
from typing import Protocol

from covey.core import events as e
from covey.core.launcher.machine import Launcher
from covey.core.manager.machine import Manager
from covey.core.policy.runner import PolicyRunner
from covey.core.replay import ReplayedState
from covey.core.root.machine import Root
from covey.model.id_ranges import RangeMap
from covey.model.journal_records import Finished, Record, TreeConfig
from covey.model.nodes import ROOT, Node
from covey.model.task_spec import Block
from covey.model.tree_messages import Claim, Packet
from covey.policies import Order, Routing
from covey.sim.clock import Clock
from covey.sim.executor import Attempt, Executor

SYNC_SECONDS = 5.0


class Conditions(Protocol):
    def transit(self, sender: "Process", receiver: "Process") -> float | None:
        """Seconds that a packet takes, or None if it is lost."""

    def lag(self, process: "Process") -> float:
        """Seconds from an event's arrival at an idle process until the turn that handles it."""

    def start_up(self, name: str) -> float:
        """Seconds that a new process takes to load."""

    def attempt(self, process: "Process", order: e.StartBatch, block: Block, id: int) -> Attempt:
        """Asked as the task starts."""


class Observer(Protocol):
    def turned(self, process: "Process", events: list[e.Event], actions: list[e.Action]) -> None:
        """A process has handled these events, and is about to perform these actions."""


class Process:
    """One incarnation of a node."""

    def __init__(self, world: "World", name: str, epoch: int, machine: Root | Manager | Launcher) -> None:
        self.world, self.name, self.epoch, self.machine = world, name, epoch, machine
        self.alive = True
        self.paused = self.mute = False  # Heartbeats have a thread of their own, so a process can hang and beat.
        self.fuse: int | None = None  # it dies after this many more actions
        self.journal: list[Record] = []
        self.synced = 0  # how many of those records a power cut would spare
        self.parent: Process | None = None
        self.executor = Executor(world.clock, self.post, partial(world.conditions.attempt, self))
        self._inbox: list[e.Event] = []
        self._busy = False  # a turn is on the clock
        self._alarm = math.inf
        self._last: dict[str, Packet] = {}  # on each link, by the name of the link's child
        self._arrival: dict[Process, float] = {}  # of the last packet on each link, which no later one may pass
        self._next_sync = world.clock.now + SYNC_SECONDS
        if world.settings.depth:
            world.clock.after(world.settings.beat, self._beat)

    def __repr__(self) -> str:
        return f"{self.name}.{self.epoch}"

    def post(self, event: e.Event) -> None:
        if self.alive:
            self._inbox.append(event)
            self.wake()

    def wake(self) -> None:
        if not self._busy:
            self._busy = True
            self.world.clock.after(self.world.conditions.lag(self), self._turn)

    def _turn(self) -> None:
        self._busy = False
        if self.paused or not self.alive:
            return
        world, handle = self.world, self.machine.handle
        now = world.clock.now
        events, self._inbox = self._inbox, []
        events.append(e.TurnEnded())
        actions = [action for event in events for action in handle(event, now)]
        doomed = self.fuse is not None and self.fuse < len(actions)
        if self.fuse is not None:
            actions, self.fuse = actions[: self.fuse], self.fuse - len(actions)
        if world.observer:
            world.observer.turned(self, events, actions)
        if now >= self._next_sync:
            self.synced, self._next_sync = len(self.journal), now + SYNC_SECONDS
        for action in actions:
            if self.alive:
                self._perform(action)
        if doomed:
            world.kill(self)
        elif (alarm := self.machine.alarm) < self._alarm:
            self._alarm = alarm
            world.clock.at(alarm, self._ring, alarm)

    def _ring(self, alarm: float) -> None:
        if alarm == self._alarm:
            self._alarm = math.inf
            self.wake()

    def _perform(self, action: e.Action) -> None:
        world = self.world
        match action:
            case e.Write():
                self.journal.append(action.record)
            case e.StartBatch():
                self.executor.start(action)
            case e.SendUp() | e.SendDown():
                if action.packet.sequence:
                    self._last[action.packet.node] = action.packet
                self._send(action.packet)
            case e.SendReplies():
                world.clients[action.client](action)
            case e.KillTask():
                self.executor.kill(action.slot)
            case e.ReadAttempts():
                self.post(e.AttemptsRead(action.audit, world.recall(self.name, action.claims)))
            case e.SpawnChild():
                world.spawn(action.name)
            case e.FindParent():
                self.seek()
            case e.Exit():
                world.kill(self)

    def seek(self) -> None:
        """Connect to the parent's newest incarnation."""
        self.parent = self.world.incarnations[self.world.parents[self.name]][-1]

    def _send(self, packet: Packet) -> None:
        world = self.world
        receiver = self.parent if packet.node == self.name else world.incarnations[packet.node][packet.epoch - 1]
        assert receiver
        if receiver.alive and (seconds := world.conditions.transit(self, receiver)) is not None:
            arrival = self._arrival[receiver] = max(world.clock.now + seconds, self._arrival.get(receiver, 0.0))
            if receiver is self.parent:
                world.clock.at(arrival, receiver.post, e.ChildSent(packet))
            else:
                world.clock.at(arrival, receiver._hear_from, self, packet)

    def _hear_from(self, parent: "Process", packet: Packet) -> None:
        if parent is self.parent:
            self.post(e.ParentSent(packet))

    def _beat(self) -> None:
        if not self.alive:
            return
        if not self.mute:
            for last in self._last.values():
                self._send(Packet(last.node, last.epoch, last.session, last.sequence, []))
        self.world.clock.after(self.world.settings.beat, self._beat)


class World:
    def __init__(
        self, clock: Clock, settings: TreeConfig, conditions: Conditions, observer: Observer | None = None
    ) -> None:
        self.clock, self.settings, self.conditions, self.observer = clock, settings, conditions, observer
        self.plans = {plan.name: plan for plan in settings.plan.walk()}
        self.parents = {child.name: plan.name for plan in self.plans.values() for child in plan.children}
        self.incarnations: dict[str, list[Process]] = {name: [] for name in self.plans}
        self.clients: list[Callable[[e.SendReplies], None]] = []  # by number
        self.policies: tuple[Sequence[Routing], Sequence[Order]] = (), ()
        self._era = 0  # A process that is still loading when all are killed dies too.

    @property
    def root(self) -> Process:
        return self.incarnations[ROOT][-1]

    def processes(self) -> Iterator[Process]:
        """Every process that there has been, the root's first."""
        return (process for processes in self.incarnations.values() for process in processes)

    def history(self) -> ReplayedState:
        history = ReplayedState()
        for process in self.processes():
            for record in process.journal:
                history.add(record)
        return history

    def recall(self, name: str, claims: list[Claim]) -> list[Finished]:
        wanted: RangeMap[int] = RangeMap()
        for claim in claims:
            wanted.put(*claim)
        records = (r for process in self.incarnations[name] for r in process.journal if isinstance(r, Finished))
        return [r.part(a, b) for r in records for a, b, epoch in wanted.get(r.first, r.end) if epoch == r.epoch]

    def start(self) -> None:
        """Start the run, or resume it."""
        roots = self.incarnations[ROOT]
        for earlier in roots:  # What the new root writes makes no sense without what it has read.
            earlier.synced = len(earlier.journal)
        node = Node(ROOT, "root", state="up")
        self._add(ROOT, Root(node, len(roots) + 1, self.settings, self.history(), self.clock.now, self._steer(node)))

    def spawn(self, name: str) -> None:
        if self.settings.depth:
            self.clock.after(self.conditions.start_up(name), self._loaded, name, self._era)
        else:
            self._create(name)

    def kill(self, process: Process, noticed: bool = True) -> None:
        """If its host has gone with it, nobody is told that it has exited."""
        if not process.alive:
            return
        process.alive = False
        process.executor.stop()
        if not self.settings.depth:
            self.kill_all()
        elif noticed and process.name != ROOT and process is self.incarnations[process.name][-1]:
            for parent in self.incarnations[self.parents[process.name]]:
                parent.post(e.ChildExited(process.name))

    def kill_all(self) -> None:
        self._era += 1
        for process in self.processes():
            self.kill(process, noticed=False)

    def _loaded(self, name: str, era: int) -> None:
        if era == self._era:
            self._create(name)

    def _create(self, name: str) -> None:
        plan, epoch, now = self.plans[name], len(self.incarnations[name]) + 1, self.clock.now
        if plan.hardware:
            node = Node(name, "launcher", parent=self.parents[name], state="up", capacity=plan.hardware.capacity)
            self._add(name, Launcher(node, epoch, self.settings, now, plan.hardware, self._steer(node))).seek()
        else:
            node = Node(name, "manager", parent=self.parents[name], state="up")
            self._add(name, Manager(node, epoch, plan, self.settings, now, self._steer(node))).seek()

    def _steer(self, node: Node) -> PolicyRunner | None:
        return PolicyRunner(node, *deepcopy(self.policies)) if any(self.policies) else None

    def _add(self, name: str, machine: Root | Manager | Launcher) -> Process:
        process = Process(self, name, len(self.incarnations[name]) + 1, machine)
        self.incarnations[name].append(process)
        process.wake()
        for child in self.plans[name].children:
            if not any(latest.alive for latest in self.incarnations[child.name][-1:]):
                self.spawn(child.name)
        return process
