"""This module drives the real machines as the runtime does: in processes, over links, and with journals.

The tree decides nothing. Its `Environment` says how long things take, and which packets arrive.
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
from fault_testing.fake_executor import AttemptPlan, FakeExecutor

_SYNC_SECONDS = 5.0
"""A process syncs its journal to disk this often."""


class Environment(Protocol):
    """Decides all that the machines cannot: the delays, the losses, and the outcomes of tasks."""

    def packet_seconds(self, sender: "SimulatedProcess", receiver: "SimulatedProcess") -> float | None:
        """Return how long a packet takes, or None if it is lost."""

    def wake_seconds(self) -> float:
        """Return the time from an event's arrival at an idle process until the turn that handles it."""

    def startup_seconds(self) -> float:
        """Return how long a new process takes to load."""

    def plan_attempt(self, process: "SimulatedProcess", order: e.StartBatch, block: Block, id: int) -> AttemptPlan:
        """Return how the task that is starting now will go."""


class Observer(Protocol):
    """Sees every turn of every process."""

    def on_turn(self, process: "SimulatedProcess", events: list[e.Event], actions: list[e.Action]) -> None:
        """Take note that a process has handled these events, and is about to perform these actions."""


class SimulatedProcess:
    """Runs one incarnation of the root, a manager or a launcher, and performs its machine's actions."""

    def __init__(self, tree: "SimulatedTree", name: str, incarnation: int, machine: Root | Manager | Launcher) -> None:
        self.tree = tree
        self.name = name
        self.incarnation = incarnation
        self.machine = machine
        self.executor = FakeExecutor(tree.clock, self.post, partial(tree.environment.plan_attempt, self))
        self.alive = True
        self.actions_until_crash: int | None = None
        self._paused = False
        self._sends_heartbeats = True

        self.journal: list[Record] = []
        self.synced = 0  # A power cut would spare this many of the journal's records.
        self._next_sync = tree.clock.now + _SYNC_SECONDS

        self._inbox: list[e.Event] = []
        self._turn_is_scheduled = False
        self._alarm = math.inf

        self.parent: SimulatedProcess | None = None
        self._last_packets: dict[str, Packet] = {}  # The key is the name of the link's child.
        self._last_arrivals: dict[SimulatedProcess, float] = {}  # No packet may overtake the last to that receiver.
        if tree.config.depth:
            tree.clock.after(tree.config.heartbeat_seconds, self._send_heartbeats)

    def __repr__(self) -> str:
        return f"{self.name}.{self.incarnation}"

    # Turns.

    def post(self, event: e.Event) -> None:
        """Queue an event for the next turn."""
        if self.alive:
            self._inbox.append(event)
            self.wake()

    def wake(self) -> None:
        """Schedule a turn, unless one is scheduled already."""
        if not self._turn_is_scheduled:
            self._turn_is_scheduled = True
            self.tree.clock.after(self.tree.environment.wake_seconds(), self._take_turn)

    def _take_turn(self) -> None:
        self._turn_is_scheduled = False
        if self._paused or not self.alive:
            return
        tree = self.tree
        now = tree.clock.now
        events = self._inbox
        self._inbox = []
        events.append(e.TurnEnded())
        handle = self.machine.handle
        actions = [action for event in events for action in handle(event, now)]

        crashes = False
        if self.actions_until_crash is not None:
            allowed = self.actions_until_crash
            self.actions_until_crash -= len(actions)
            crashes = allowed < len(actions)
            actions = actions[:allowed]

        if tree.observer:
            tree.observer.on_turn(self, events, actions)
        if now >= self._next_sync:
            self.sync_journal()
            self._next_sync = now + _SYNC_SECONDS
        for action in actions:
            if self.alive:
                self._perform(action)

        if crashes:
            tree.kill(self)
            return
        alarm = self.machine.alarm
        if alarm < self._alarm:
            self._alarm = alarm
            tree.clock.at(alarm, self._on_alarm, alarm)

    def _on_alarm(self, alarm: float) -> None:
        if alarm == self._alarm:  # Otherwise an earlier alarm has replaced this one.
            self._alarm = math.inf
            self.wake()

    def _perform(self, action: e.Action) -> None:
        tree = self.tree
        match action:
            case e.Write():
                self.journal.append(action.record)
            case e.StartBatch():
                self.executor.start(action)
            case e.SendUp() | e.SendDown():
                self._send(action.packet)
            case e.SendReplies():
                tree.deliver_replies(action)
            case e.KillTask():
                self.executor.kill(action.slot)
            case e.ReadAttempts():
                self.post(e.AttemptsRead(action.audit, tree.read_attempts(self.name, action.claims)))
            case e.SpawnChild():
                tree.spawn(action.name)
            case e.FindParent():
                self.connect_to_parent()
            case e.Exit():
                tree.kill(self)

    # Links.

    def connect_to_parent(self) -> None:
        """Connect to the parent's newest incarnation."""
        self.parent = self.tree.newest(self.tree.parents[self.name])

    def _send(self, packet: Packet) -> None:
        if packet.sequence:
            self._last_packets[packet.node] = packet
        self._transmit(packet)

    def _transmit(self, packet: Packet) -> None:
        tree = self.tree
        goes_up = packet.node == self.name
        receiver = self.parent if goes_up else tree.incarnations[packet.node][packet.incarnation - 1]
        assert receiver
        if not receiver.alive:
            return
        seconds = tree.environment.packet_seconds(self, receiver)
        if seconds is None:
            return
        arrival = max(tree.clock.now + seconds, self._last_arrivals.get(receiver, 0.0))
        self._last_arrivals[receiver] = arrival
        if goes_up:
            tree.clock.at(arrival, receiver.post, e.ChildSent(packet))
        else:
            tree.clock.at(arrival, receiver.receive_from_parent, self, packet)

    def receive_from_parent(self, sender: "SimulatedProcess", packet: Packet) -> None:
        """Take a packet from above, unless this process has connected to another incarnation than its sender."""
        if sender is self.parent:
            self.post(e.ParentSent(packet))

    def _send_heartbeats(self) -> None:
        if not self.alive:
            return
        if self._sends_heartbeats:
            for last in self._last_packets.values():
                self._transmit(Packet(last.node, last.incarnation, last.session, last.sequence, []))
        self.tree.clock.after(self.tree.config.heartbeat_seconds, self._send_heartbeats)

    # Faults.

    def pause(self, *, sends_heartbeats: bool) -> None:
        """Stop taking turns. Heartbeats have a thread of their own, so a process can hang and still send them."""
        self._paused = True
        self._sends_heartbeats = sends_heartbeats

    def unpause(self) -> None:
        self._paused = False
        self._sends_heartbeats = True
        self.wake()

    def crash_after(self, actions: int) -> None:
        """Perform only so many more actions, and then die in the middle of that turn."""
        self.actions_until_crash = actions

    def die(self) -> None:
        """Stop for good, along with the tasks that run here. `SimulatedTree.kill` also tells the parent."""
        self.alive = False
        self.executor.stop()

    def sync_journal(self) -> None:
        self.synced = len(self.journal)

    def truncate_journal(self, length: int) -> None:
        """Lose all but the first records of the journal, as in a power cut."""
        del self.journal[length:]
        self.synced = length


class SimulatedTree:
    """Starts and kills the processes of one run, and keeps every incarnation that there has been.

    At depth 0, the root and its launcher stand for one real process, so they start and die together.
    """

    def __init__(
        self,
        clock: Clock,
        config: TreeConfig,
        environment: Environment,
        observer: Observer | None = None,
        routings: Sequence[Routing] = (),
        orders: Sequence[Order] = (),
    ) -> None:
        self.clock = clock
        self.config = config
        self.environment = environment
        self.observer = observer
        self.routings = routings
        self.orders = orders
        self.specs = {spec.name: spec for spec in config.tree.walk()}
        self.parents = {child.name: spec.name for spec in self.specs.values() for child in spec.children}
        self.incarnations: dict[str, list[SimulatedProcess]] = {name: [] for name in self.specs}
        self._clients: list[Callable[[e.SendReplies], None]] = []
        self._kill_all_count = 0

    @property
    def root(self) -> SimulatedProcess:
        return self.newest(ROOT)

    @property
    def has_policies(self) -> bool:
        """Whether the run has any policy other than the defaults."""
        return bool(self.routings or self.orders)

    def newest(self, name: str) -> SimulatedProcess:
        """Return a node's newest incarnation, which may be dead."""
        return self.incarnations[name][-1]

    def processes(self) -> Iterator[SimulatedProcess]:
        """Yield every process that there has been, beginning with the roots."""
        for processes in self.incarnations.values():
            yield from processes

    # Clients.

    def add_client(self, on_replies: Callable[[e.SendReplies], None]) -> int:
        """Return the number of a new client, whose replies are to go to `on_replies`."""
        self._clients.append(on_replies)
        return len(self._clients) - 1

    def deliver_replies(self, action: e.SendReplies) -> None:
        self._clients[action.client](action)

    # Journals.

    def records_of(self, name: str) -> Iterator[Record]:
        """Yield what all incarnations of a node have journalled, in order."""
        for process in self.incarnations[name]:
            yield from process.journal

    def replay(self) -> ReplayedState:
        """Return the state that the journals of all processes add up to."""
        replayed = ReplayedState()
        for process in self.processes():
            for record in process.journal:
                replayed.add(record)
        return replayed

    def read_attempts(self, name: str, claims: list[Claim]) -> list[Finished]:
        """Return the outcomes that a node's journals hold for the claimed tasks, in the claimed epochs."""
        claimed_epochs: RangeMap[int] = RangeMap()
        for claim in claims:
            claimed_epochs.put(*claim)
        found = []
        for record in self.records_of(name):
            if isinstance(record, Finished):
                for first, end, epoch in claimed_epochs.get(record.first, record.end):
                    if epoch == record.epoch:
                        found.append(record.part(first, end))
        return found

    # Starting and killing.

    def start(self, complete: Callable[[ReplayedState], None] | None = None) -> None:
        """Start the run, or resume it. `complete` adds to the replayed state what the journals do not tell."""
        earlier_roots = self.incarnations[ROOT]
        for earlier in earlier_roots:  # What the new root writes makes no sense without what it has read.
            earlier.sync_journal()
        node = Node(ROOT, "root", state="up")
        incarnation = len(earlier_roots) + 1
        replayed = self.replay()
        if complete:
            complete(replayed)
        self._add(ROOT, Root(node, incarnation, self.config, replayed, self.clock.now, self._policy_runner(node)))

    def spawn(self, name: str) -> None:
        """Start a new incarnation of a manager or a launcher, once it has had the time to load."""
        if self.config.depth:
            self.clock.after(self.environment.startup_seconds(), self._on_loaded, name, self._kill_all_count)
        else:
            self._create(name)

    def kill(self, process: SimulatedProcess, *, tell_parent: bool = True) -> None:
        """Kill a process. Its parent is not told of the exit if, for example, the whole host has gone."""
        if not process.alive:
            return
        process.die()
        if not self.config.depth:
            self.kill_all()
        elif tell_parent and process.name != ROOT and process is self.newest(process.name):
            for parent in self.incarnations[self.parents[process.name]]:
                parent.post(e.ChildExited(process.name))

    def kill_all(self) -> None:
        """Kill every process, including those that are still loading."""
        self._kill_all_count += 1
        for process in self.processes():
            self.kill(process, tell_parent=False)

    def _on_loaded(self, name: str, kill_all_count_at_spawn: int) -> None:
        if kill_all_count_at_spawn == self._kill_all_count:
            self._create(name)

    def _create(self, name: str) -> None:
        spec = self.specs[name]
        incarnation = len(self.incarnations[name]) + 1
        now = self.clock.now
        machine: Manager | Launcher
        if spec.hardware:
            node = Node(
                name,
                "launcher",
                pid=incarnation,
                parent=self.parents[name],
                state="up",
                capacity=spec.hardware.capacity,
            )
            machine = Launcher(node, incarnation, self.config, now, spec.hardware, self._policy_runner(node))
        else:
            node = Node(name, "manager", parent=self.parents[name], state="up")
            machine = Manager(node, incarnation, spec, self.config, now, self._policy_runner(node))
        self._add(name, machine).connect_to_parent()

    def _policy_runner(self, node: Node) -> PolicyRunner | None:
        if not self.has_policies:
            return None
        return PolicyRunner(node, deepcopy(self.routings), deepcopy(self.orders))

    def _add(self, name: str, machine: Root | Manager | Launcher) -> SimulatedProcess:
        """Give a machine its process, and spawn those of its children that are not running."""
        process = SimulatedProcess(self, name, len(self.incarnations[name]) + 1, machine)
        self.incarnations[name].append(process)
        process.wake()
        for child in self.specs[name].children:
            is_running = self.incarnations[child.name] and self.newest(child.name).alive
            if not is_running:
                self.spawn(child.name)
        return process
