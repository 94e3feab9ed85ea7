"""These tests run whole trees on the virtual clock, with no fault or with one chosen fault."""

from collections import Counter

import pytest
from core.rigs import CONTEXT, tasks, tree
from fault_testing.fake_executor import AttemptPlan
from fault_testing.simulated_tree import SimulatedTree

from covey.core import events as e
from covey.model import client_messages as r
from covey.model.journal_records import RunCounts, TreeConfig
from covey.sim.clock import Clock


class Run:
    """Runs one array on a tree that has started. Task `id` takes `seconds(id)`."""

    def __init__(self, nodes, cores, depth, count, seconds):
        self.seconds = seconds
        self.clock = Clock()
        self.attempts = Counter()
        self.messages = 0
        self.makespan = None
        config = TreeConfig(tree([cores] * nodes, depth), depth, lost_after=10.0)
        self.tree = SimulatedTree(self.clock, config, self, self)
        self.tree.add_client(lambda action: None)
        self.tree.start()
        self.clock.run(1.0)
        self.request(r.DefineContext(CONTEXT), r.Submit([tasks(count)]))

    def request(self, *requests):
        self.tree.root.post(e.ClientSent(0, list(requests)))

    def finish(self):
        self.request(r.Close(when_done=True))
        while self.makespan is None and self.clock.now < 1000:
            self.clock.run(self.clock.now + 1)
        return self.tree.replay().run_counts("done")

    def packet_seconds(self, sender, receiver):
        return 0.0002

    def wake_seconds(self):
        return 0.0001

    def startup_seconds(self):
        return 0.1

    def plan_attempt(self, process, order, block, id):
        self.attempts[id] += 1
        return AttemptPlan(self.seconds(id))

    def on_turn(self, process, events, actions):
        if process is self.tree.root:
            self.messages += sum(len(event.packet.messages) for event in events if isinstance(event, e.ChildSent))
            if e.Exit() in actions:
                self.makespan = self.clock.now - 1.0


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_a_tree_keeps_its_cores_busy(depth):
    run = Run(27, 8, depth, 27 * 8 * 10, lambda id: 1.0)
    assert run.finish() == RunCounts("done", done=2160)
    assert 10 < run.makespan < 10.3


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_slow_tasks_that_all_went_one_way_are_spread_by_take_back(depth):
    run = Run(8, 2, depth, 320, lambda id: 5.0 if 16 < id <= 48 else 0.01)
    assert run.finish() == RunCounts("done", done=320)
    assert run.makespan < 11


def test_quick_tasks_reach_the_root_in_few_messages():
    run = Run(4, 2, 2, 50_000, lambda id: 1e-5)
    assert run.finish() == RunCounts("done", done=50_000)
    assert run.messages < 200


@pytest.mark.parametrize("victim", ["root", "m1", "m1-1"])
def test_tasks_run_on_through_the_death_of_a_process_above_their_launcher(victim):
    run = Run(8, 2, 3, 100, lambda id: 3.0)
    run.clock.run(2.0)
    run.tree.kill(run.tree.incarnations[victim][0])
    run.clock.run(5.0)
    if victim == "root":
        run.tree.start()
    assert run.finish() == RunCounts("done", done=100)
    assert set(run.attempts.values()) == {1}
    assert [name for name, processes in run.tree.incarnations.items() if len(processes) > 1] == [victim]


def test_a_dead_launcher_costs_only_the_tasks_that_it_was_running():
    run = Run(2, 2, 1, 20, lambda id: 3.0)
    run.clock.run(2.0)
    run.tree.kill(run.tree.incarnations["n1"][0])
    assert run.finish() == RunCounts("done", done=20)
    assert [id for id, count in run.attempts.items() if count > 1] == [1, 2]
