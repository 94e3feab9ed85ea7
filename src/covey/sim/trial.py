"""One seed's run: its tree, its clients and its faults, with an operator who resumes the run until it is over."""

from collections.abc import Callable
from random import Random

from covey.core import events as e
from covey.model import client_messages as r
from covey.model.journal_records import RunCounts
from covey.model.task_spec import Block
from covey.sim.checks import Checks
from covey.sim.clock import Clock
from covey.sim.executor import Attempt
from covey.sim.faults import Faults
from covey.sim.gang_checks import GangChecks
from covey.sim.users import Connection
from covey.sim.workload import Workload, draw_policies, draw_settings
from covey.sim.world import Process, World

_BUSY = 12.0  # seconds in which clients act
_DEADLINE = 2000.0
_TURNS = 200_000  # A livelock need not let the clock advance.


class Trial:
    """All that happens follows from the seed. `story`, if given, is told of it line by line."""

    def __init__(self, seed: int, faulty: bool = True, story: Callable[[str], None] | None = None) -> None:
        rng = self._rng = Random(seed)
        self._story = story
        self._clock = Clock()
        self.world = World(self._clock, draw_settings(rng), self, self)
        self.world.policies = draw_policies(rng)
        self.workload = Workload(rng, self.world.settings)
        self.checks = Checks(self.world, self.workload)
        self.teams = GangChecks(self.checks.lenders)
        self.faults = Faults(rng, self.world, self._narrate, self.checks.power_was_cut)
        self.transit = self.faults.transit
        self._lag = rng.choice([0.0, 0.0005, 0.02])
        self._rescue = rng.random() < 0.4
        self._users: list[Connection | None] = [None] * rng.randint(1, 3)
        self._closed: Process | None = None
        self._turns = 0

        moments = [rng.choice([0.0, rng.uniform(0, _BUSY)]) for _ in range(rng.randint(3, 12))]
        for moment in moments:
            self._clock.at(moment, self._act, rng.randrange(len(self._users)))
        self._pending = len(moments)
        for _ in range(rng.choice([1, 2, 4, 7, 12]) if faulty else 0):
            # Most harm is done soon after a submission, or while an earlier fault is being mended.
            moments.append(rng.choice(moments) + rng.choice([0.03, 0.5, 3.0, 12.0]) * rng.random())
            self._clock.at(moments[-1], rng.choice([self.faults.strike, self.faults.lie_in_wait]))
        self._calm = max(moments)

    def run(self) -> None:
        """Raise AssertionError, or whatever the core raises, if a promise is broken."""
        world, clock = self.world, self._clock
        self._narrate(repr(world.settings))
        self._narrate(repr([[(type(each).__name__, vars(each)) for each in kind] for kind in world.policies]))
        world.start()
        while world.root.alive or not self._is_finished():
            assert clock.now < _DEADLINE, "the run does not end"
            if not world.root.alive:
                clock.run(clock.now + self._rng.choice([0.0, 0.5, 0.5, 4.0, 20.0]))
                self._narrate("RESUME")
                self.checks.tally = RunCounts()
                self.checks.check_replay()
                world.start()
            if not self._pending and clock.now >= self._calm and self._closed is not world.root:
                self._closed = world.root
                Connection(self._rng, world, self.workload, self.checks).send(r.Close(when_done=True))
            clock.run(clock.now + 0.5)
        self.faults.cease()
        self.checks.check_replay()
        while any(process.alive for process in world.processes()):
            assert clock.now < _DEADLINE, "a process outlives the run"
            clock.run(clock.now + 1)
        self.checks.check_replay()

    def _is_finished(self) -> bool:
        if self._closed is not self.world.root or self.checks.tally.state not in ("done", "failed"):
            return False
        if self.checks.tally.state == "failed" and self._rescue and not self.workload.mended:
            self.workload.mended = True
            return False
        return True

    def _act(self, user: int) -> None:
        if not self.world.root.alive:
            self._clock.after(1.0, self._act, user)
            return
        connection = self._users[user]
        if connection is None or connection.left or connection.root is not self.world.root:
            connection = self._users[user] = Connection(self._rng, self.world, self.workload, self.checks)
        connection.act()
        self._pending -= 1
        self._calm = max(self._calm, self._clock.now + 0.1)

    def _narrate(self, line: str) -> None:
        if self._story:
            self._story(f"{self._clock.now:10.4f} {line}")

    # For the world.

    def lag(self, process: Process) -> float:
        return self._lag and self._lag * self._rng.random()

    def start_up(self, name: str) -> float:
        return self._rng.uniform(0.01, 0.3)

    def attempt(self, process: Process, order: e.StartBatch, block: Block, id: int) -> Attempt:
        attempt = self.workload.attempt(process.name, block, id)
        self.checks.began(process, order, block, id, attempt)
        return attempt

    def turned(self, process: Process, events: list[e.Event], actions: list[e.Action]) -> None:
        self._turns += 1
        assert self._turns < _TURNS, "the run does not end"
        if self._story:
            for event in events[:-1]:
                if not isinstance(event, e.ChildSent | e.ParentSent) or event.packet.messages:
                    self._narrate(f"{process} <- {event}")
            for action in actions:
                self._narrate(f"{process} -> {action}")
        self.checks.turned(process, events, actions)
        self.teams.turned(process, events, actions, calm=not self.faults.struck)
        for action in actions:
            if isinstance(action, e.SendUp | e.SendDown):
                self.faults.sent(process, action.packet)
