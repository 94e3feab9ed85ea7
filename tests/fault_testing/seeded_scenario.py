"""What all scenarios share: the seed, the tree's timing, the story, and the steps that a user takes in several."""

from collections.abc import Callable
from random import Random

from covey.core import events as e
from covey.model import client_messages as r
from covey.model.task_spec import Context, Submission
from covey.sim.clock import Clock
from fault_testing.fault_injector import FaultInjector, draw_fault_count
from fault_testing.simulated_tree import SimulatedProcess, SimulatedTree

_FAULT_SECONDS = 15.0
_MAX_TURNS = 200_000  # A livelock need not let the clock advance, so a deadline alone would not end it.


class SeededScenario:
    """Is a simulated tree's Environment and Observer. A subclass draws these fields, and checks each turn."""

    tree: SimulatedTree
    faults: FaultInjector
    _max_wake_seconds: float

    def __init__(self, seed: int, log: Callable[[str], object] | None) -> None:
        """`log`, if given, gets a line for every event, action and fault."""
        self._rng = Random(seed)
        self._clock = Clock()
        self._write_log = log
        self._turns = 0

    def _log(self, line: str) -> None:
        if self._write_log:
            self._write_log(f"{self._clock.now:10.4f} {line}")

    # Steps that several scenarios take.

    def _schedule_early_faults(self) -> float:
        """Put faults and triggers on the clock, spread over the first seconds, and return the time of the last."""
        rng = self._rng
        times = [rng.uniform(0, _FAULT_SECONDS) for _ in range(draw_fault_count(rng))]
        for time in times:
            self._clock.at(time, rng.choice([self.faults.inject, self.faults.inject, self.faults.add_trigger]))
        return max(times, default=0.0)

    def _start_with(self, client: int, context: Context, submissions: list[Submission]) -> None:
        """Start or resume the run, submit these unless the journals have them, and ask it to end when they have."""
        self._log("RESUME")
        self.tree.start()
        requests: list[r.Request] = []
        if self.tree.replay().next_id == 1:
            requests += [r.DefineContext(context), r.Submit(submissions)]
        requests.append(r.Close(when_done=True))
        self.tree.root.post(e.ClientSent(client, requests))

    def _wait_for_all_processes(self, deadline: float) -> None:
        while any(process.alive for process in self.tree.processes()):
            assert self._clock.now < deadline, "a process outlives the run"
            self._clock.run(self._clock.now + 1)

    # What the tree asks of its Environment and tells its Observer.

    def packet_seconds(self, sender: SimulatedProcess, receiver: SimulatedProcess) -> float | None:
        return self.faults.packet_seconds(sender, receiver)

    def wake_seconds(self) -> float:
        return self._max_wake_seconds * self._rng.random()

    def startup_seconds(self) -> float:
        return self._rng.uniform(0.01, 0.3)

    def on_turn(self, process: SimulatedProcess, events: list[e.Event], actions: list[e.Action]) -> None:
        self._turns += 1
        assert self._turns < _MAX_TURNS, "the run does not end"
        if self._write_log:
            self._log_turn(process, events, actions)
        self._check_turn(process, events, actions)

    def _log_turn(self, process: SimulatedProcess, events: list[e.Event], actions: list[e.Action]) -> None:
        for event in events:
            is_heartbeat = isinstance(event, e.ChildSent | e.ParentSent) and not event.packet.messages
            if not is_heartbeat and not isinstance(event, e.TurnEnded):
                self._log(f"{process} <- {event}")
        for action in actions:
            self._log(f"{process} -> {action}")

    def _check_turn(self, process: SimulatedProcess, events: list[e.Event], actions: list[e.Action]) -> None:
        """Give `_on_action` each action, and have a process that goes on check itself."""
        for action in actions:
            self._on_action(process, action)
        if actions and not any(isinstance(action, e.Exit) for action in actions):
            process.machine.check()

    def _on_action(self, process: SimulatedProcess, action: e.Action) -> None:
        raise NotImplementedError


def up_to_exit(actions: list[e.Action]) -> list[e.Action]:
    """Return a turn's actions without those that follow an `Exit`, which the process never performs."""
    last = next((number for number, action in enumerate(actions) if isinstance(action, e.Exit)), len(actions))
    return actions[: last + 1]
