"""What scenarios share that check each action themselves: the tree's timing, the story, and the check of every turn."""

from collections.abc import Callable
from random import Random

from covey.core import events as e
from covey.sim.clock import Clock
from covey.sim.fault_testing.fault_injector import FaultInjector
from covey.sim.fault_testing.simulated_tree import SimulatedProcess

_MAX_TURNS = 200_000


class SeededScenario:
    """Answers a simulated tree's questions from a seed. A subclass sets these fields, and checks the actions."""

    faults: FaultInjector
    _rng: Random
    _clock: Clock
    _write_log: Callable[[str], object] | None
    _max_wake_seconds: float
    _turns: int

    def _log(self, line: str) -> None:
        if self._write_log:
            self._write_log(f"{self._clock.now:10.4f} {line}")

    def packet_seconds(self, sender: SimulatedProcess, receiver: SimulatedProcess) -> float | None:
        return self.faults.packet_seconds(sender, receiver)

    def wake_seconds(self) -> float:
        return self._max_wake_seconds * self._rng.random()

    def startup_seconds(self) -> float:
        return self._rng.uniform(0.01, 0.3)

    def on_turn(self, process: SimulatedProcess, events: list[e.Event], actions: list[e.Action]) -> None:
        self._turns += 1
        assert self._turns < _MAX_TURNS, "the run does not end"
        for each in (*events, *actions) if self._write_log else ():
            if not isinstance(each, e.TurnEnded | e.ChildSent | e.ParentSent):
                self._log(f"{process} {each}")
        for action in actions:
            self._on_action(process, action)
        if actions and not any(isinstance(action, e.Exit) for action in actions):
            process.machine.check()

    def _on_action(self, process: SimulatedProcess, action: e.Action) -> None:
        raise NotImplementedError
