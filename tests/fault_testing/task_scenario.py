"""This module runs one seed's tree, clients and faults, and resumes the run as a user would until it is over."""

from collections.abc import Callable
from unittest.mock import patch

from covey.core import events as e
from covey.core.manager import held_reports
from covey.model import client_messages as r
from covey.model import id_masks
from covey.model.task_spec import Block
from fault_testing.delay_checker import DelayChecker
from fault_testing.fake_executor import AttemptPlan
from fault_testing.fault_injector import FaultInjector, draw_fault_count
from fault_testing.gang_checker import GangChecker
from fault_testing.random_client import RandomClient
from fault_testing.random_tasks import RandomTasks
from fault_testing.random_trees import draw_policies, draw_tree_config
from fault_testing.seeded_scenario import SeededScenario
from fault_testing.simulated_tree import SimulatedProcess, SimulatedTree
from fault_testing.task_checker import TaskChecker

_CLIENT_SECONDS = 12.0  # Clients take their steps within this time from the start.
_POLL_SECONDS = 0.5
_DEADLINE = 2000.0


class TaskScenario(SeededScenario):
    """Tests the core on the ordinary tasks and the faults of one seed."""

    def __init__(self, seed: int, with_faults: bool = True, log: Callable[[str], None] | None = None) -> None:
        super().__init__(seed, log)
        rng = self._rng
        config = draw_tree_config(rng)
        routings, orders = draw_policies(rng)
        self.tree = SimulatedTree(self._clock, config, self, self, routings, orders)
        self.tasks = RandomTasks(rng, config)
        self.checker = TaskChecker(self.tree, self.tasks, lambda: self.faults.has_spared_launchers)
        self.gang_checker = GangChecker(self.checker.released)
        self.faults: FaultInjector = FaultInjector(rng, self.tree, self._log, self.checker.on_power_cut)
        self._max_wake_seconds = rng.choice([0.0, 0.0005, 0.02])
        self.delay_checker = DelayChecker((2 * config.depth + 3) * (self.faults.latency + self._max_wake_seconds))
        self._page_ids = rng.choice([8, 32, id_masks.PAGE_IDS])  # With small pages, few tasks reach across several.
        self._repairs_failures = rng.random() < 0.4
        self._clients: list[RandomClient | None] = [None] * rng.randint(1, 3)
        self._root_asked_to_close: SimulatedProcess | None = None

        step_times = self._schedule_client_steps()
        fault_times = self._schedule_faults(step_times) if with_faults else []
        self._steps_left = len(step_times)
        self._earliest_close = max(step_times + fault_times)

    def _schedule_client_steps(self) -> list[float]:
        """Put the clients' steps on the clock, about half of them at the very start, and return their times."""
        rng = self._rng
        times = [rng.choice([0.0, rng.uniform(0, _CLIENT_SECONDS)]) for _ in range(rng.randint(3, 12))]
        for time in times:
            self._clock.at(time, self._take_client_step, rng.randrange(len(self._clients)))
        return times

    def _schedule_faults(self, step_times: list[float]) -> list[float]:
        """Put the faults on the clock, and return their times."""
        rng = self._rng
        times: list[float] = []
        for _ in range(draw_fault_count(rng)):
            # Most harm is done soon after a submission, or while an earlier fault is being mended.
            earlier = rng.choice(step_times + times)
            time = earlier + rng.choice([0.03, 0.5, 3.0, 12.0]) * rng.random()
            self._clock.at(time, rng.choice([self.faults.inject, self.faults.add_trigger]))
            times.append(time)
        return times

    def run(self) -> None:
        """Run to the end. A failed check raises AssertionError, and whatever the core raises is let through."""
        with (
            patch.object(id_masks, "PAGE_IDS", self._page_ids),
            patch.object(held_reports, "LONG_SPAN", self._page_ids // 4),
        ):
            self._run()

    def _run(self) -> None:
        tree = self.tree
        clock = self._clock
        self._log(repr(tree.config))
        self._log(repr([(type(policy).__name__, vars(policy)) for policy in (*tree.routings, *tree.orders)]))
        tree.start()
        while tree.root.alive or not self._has_ended():
            assert clock.now < _DEADLINE, "the run does not end"
            if not tree.root.alive:
                self._resume()
            self._close_if_due()
            clock.run(clock.now + _POLL_SECONDS)
        self.faults.clear_triggers()
        self.checker.check_replay()
        self._wait_for_all_processes(_DEADLINE)
        self.checker.check_replay()

    # What the user does.

    def _has_ended(self) -> bool:
        """Return whether the root that has exited needs no successor."""
        return self._closed_normally() and not self._wants_repair()

    def _closed_normally(self) -> bool:
        return self._root_asked_to_close is self.tree.root and self.checker.run_is_over

    def _wants_repair(self) -> bool:
        return self.checker.counts.state == "failed" and self._repairs_failures and not self.tasks.repaired

    def _resume(self) -> None:
        """Start a new root, after a wait in which the old one's children may or may not give up."""
        if self._closed_normally() and self._wants_repair():
            self.tasks.repair()
        self._clock.run(self._clock.now + self._rng.choice([0.0, 0.5, 0.5, 4.0, 20.0]))
        self._log("RESUME")
        self.checker.forget_counts()
        self.checker.check_replay()
        self.tree.start()

    def _close_if_due(self) -> None:
        """Ask the newest root to end once its tasks have, if no more steps or faults are to come."""
        if self._steps_left or self._clock.now < self._earliest_close or self._root_asked_to_close is self.tree.root:
            return
        self._root_asked_to_close = self.tree.root
        self._connect().send(r.Close(when_done=True))

    def _take_client_step(self, index: int) -> None:
        if not self.tree.root.alive:
            self._clock.after(1.0, self._take_client_step, index)
            return
        client = self._clients[index]
        if client is None or not client.is_connected:
            client = self._clients[index] = self._connect()
        client.act()
        self._steps_left -= 1
        # The request to close must not overtake this one.
        self._earliest_close = max(self._earliest_close, self._clock.now + 0.1)

    def _connect(self) -> RandomClient:
        return RandomClient(self._rng, self.tree, self.tasks, self.checker)

    # What the tree asks of its Environment and tells its Observer.

    def wake_seconds(self) -> float:
        return super().wake_seconds() if self._max_wake_seconds else 0.0  # A draw would change what each seed tests.

    def plan_attempt(self, process: SimulatedProcess, order: e.StartBatch, block: Block, id: int) -> AttemptPlan:
        plan = self.tasks.draw_attempt(process.name, block, id)
        self.checker.on_task_started(process, order, block, id, plan)
        return plan

    def _check_turn(self, process: SimulatedProcess, events: list[e.Event], actions: list[e.Action]) -> None:
        self.checker.on_turn(process, events, actions)
        self.gang_checker.on_turn(process, events, actions, after_fault=bool(self.faults.injected))
        if not self.faults.injected and self.tree.root.incarnation == 1:
            self.delay_checker.on_turn(process, events, actions)
        for action in actions:
            if isinstance(action, e.SendUp | e.SendDown):
                self.faults.on_packet_sent(process, action.packet)
