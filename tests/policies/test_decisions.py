"""These tests check what each policy decides, in the real machines on a virtual clock."""

import math
from collections import Counter
from random import Random

import pytest

from covey.client.policies import resolve_levels
from covey.core.events import StartBatch
from covey.model.errors import RunError
from covey.model.nodes import Capacity
from covey.model.task_spec import Function, Needs, Submission, Template
from covey.policies import Adaptive, Order, Routing, Static, Uniform
from covey.sim.cpu_costs import Costs
from covey.sim.simulation import Cluster, simulate
from covey.sim.timed_launcher import TimedLauncher
from covey.sim.workloads import Workload, workload_from_estimates


def tasks(seconds, count=1, after=(), tags=(), priority=0, **needs):
    template = Template(needs=Needs(**needs), estimate=seconds, tags=tuple(tags), priority=priority)
    return Submission(template, count, index=(0, 1), after=tuple((-id, 1) for id in after))


@pytest.fixture
def run(monkeypatch):
    """Return a function that simulates a workload, and returns its makespan.

    Afterwards `run.node` and `run.start` map each id to its node and its start time, in the order of starting.
    """

    run_batch = TimedLauncher._run_batch

    def note_and_run_batch(launcher, order: StartBatch, time):
        for id in (id for block in order.blocks for id in range(block.first, block.end)):
            run.node[id] = launcher.name
            run.start[id] = round(time, 1)
        run_batch(launcher, order, time)

    def run(load, nodes=1, cores=1, depth=None, routing=(), order=()):
        run.node, run.start = {}, {}
        free = Costs(**dict.fromkeys(Costs.__struct_fields__, 0.0))
        cluster = Cluster([Capacity(cores)] * nodes, depth, costs=free, file_rate=1e12)
        load = load if isinstance(load, Workload) else workload_from_estimates(load)
        return simulate(load, cluster, resolve_levels("routing", routing), resolve_levels("order", order)).makespan_s

    monkeypatch.setattr(TimedLauncher, "_run_batch", note_and_run_batch)
    return run


def about(seconds):
    return pytest.approx(seconds, rel=0.02)


# Orders.


@pytest.mark.parametrize("depth", [0, 1, 3])
@pytest.mark.parametrize(
    ("order", "expected"),
    [
        ("fifo,strict", [1, 2, 3, 4, 5]),
        ("shortest,strict", [4, 3, 1, 2, 5]),
        ("longest,strict", [2, 1, 3, 4, 5]),
        ("largest,strict", [3, 2, 1, 4, 5]),
        ("critical-path,strict", [4, 5, 2, 1, 3]),
    ],
)
def test_tasks_start_in_the_order_of_the_policy(run, order, expected, depth):
    run(
        [tasks(5, cores=3), tasks(6, cores=3), tasks(4, cores=5), tasks(1, cores=3), tasks(99, cores=3, after=[4])],
        1,
        5,
        depth,
        order=order,
    )
    assert [id for id in run.start if id != 5] == [id for id in expected if id != 5]


def test_a_tasks_own_priority_comes_first(run):
    run([tasks(9), tasks(1, priority=1), tasks(5)], order="longest")
    assert list(run.start) == [2, 1, 3]


@pytest.mark.parametrize(("nodes", "cores", "resource"), [(1, 4, "cores"), (4, 1, "nodes")])
def test_backfill_uses_a_gap_and_never_delays_the_task_that_waits(run, nodes, cores, resource):
    load = [tasks(seconds, **{resource: width}) for seconds, width in [(10, 2), (10, 4), (5, 1), (50, 2)]]
    run(load, nodes, cores, order="fifo,strict")
    assert run.start == {1: 0, 2: 10, 3: 20, 4: 20}
    run(load, nodes, cores, order="fifo,backfill")
    assert run.start == {1: 0, 3: 0, 2: 10, 4: 20}


def test_the_critical_path_goes_first_across_nodes(run):
    load = [tasks(10, 12), tasks(10), tasks(10, after=[13]), tasks(10, after=[14]), tasks(10, after=[15])]
    assert run(load, 2, 2) == about(60)
    assert run(load, 2, 2, order="critical-path") == about(40)


def test_an_order_can_tell_the_tasks_of_an_array_apart(run):
    run([tasks(1, 6)], order=lambda task, node: task.id % 3)
    assert list(run.start) == [2, 5, 1, 4, 3, 6]


def test_an_array_is_ranked_once_if_the_order_reads_nothing_in_which_its_tasks_differ(run):
    asked = []
    run([tasks(1, 5000)], cores=50, order=lambda task, node: asked.append(task.count) or 0)
    assert asked[0] == 5000 and len(asked) < 500


def test_an_order_that_reads_the_nodes_state_is_asked_again_when_that_changes(run):
    def wide_when_there_is_room(task, node):
        return task.cores if node.free_cores == node.cores else -task.cores

    run([tasks(1, cores=1), tasks(2, cores=2), tasks(9, cores=3)], cores=3, order=["fifo", wide_when_there_is_room])
    assert list(run.start) == [3, 2, 1]


def test_each_level_has_its_own_order(run):
    load = [tasks(seconds, cores=cores) for seconds, cores in [(1, 3), (3, 4), (2, 5)]]
    run(load, cores=5, depth=1, order=["longest", "shortest"])
    assert list(run.start) == [1, 3, 2]


@pytest.mark.parametrize(("nodes", "cores"), [(1, 4), (4, 1)])
def test_durations_are_learned_as_the_run_goes(run, nodes, cores):
    kinds = ["slow", *["quick"] * 120, "slow", "slow"]
    submissions = [Submission(Template(Function(b"", kind)), 1) for kind in kinds]
    load = Workload(submissions, [0, *(10 if kind == "slow" else 1 for kind in kinds)])
    assert run(load, nodes, cores) > 42
    assert run(load, nodes, cores, order="longest") == pytest.approx(38, abs=0.5)


@pytest.mark.parametrize("order", ["fifo", "shortest", "longest", "largest"])
def test_a_strict_order_is_a_list_scheduler(run, order):
    rng = Random(1)
    bag = [(rng.randint(1, 4), rng.gammavariate(1, 30)) for _ in range(40)]
    key = {
        "fifo": lambda n, s: 0,
        "shortest": lambda n, s: s,
        "longest": lambda n, s: -s,
        "largest": lambda n, s: -n * s,
    }
    free = [0.0] * 8
    for width, seconds in sorted(bag, key=lambda task: key[order](*task)):
        start = free[width - 1]
        free = sorted([start + seconds] * width + [max(start, time) for time in free[width:]])
    assert run([tasks(s, nodes=n) for n, s in bag], 8, order=f"{order},strict") == pytest.approx(free[-1], rel=0.005)


# Routing.


@pytest.mark.parametrize("depth", [1, 2])
def test_uniform_deals_equal_shares_and_adaptive_evens_out_the_time(run, depth):
    load = [tasks(100), tasks(1, 299)]
    assert run(load, 4, depth=depth, routing="uniform") == about(174)
    assert set(Counter(run.node.values()).values()) == {75}
    assert run(load, 4, depth=depth) == about(100)


def test_pull_lets_a_policy_that_takes_nothing_back_avoid_a_slow_child(run):
    assert run([tasks(100), tasks(1, 299)], 4, routing="uniform,pull") < 110
    assert run([tasks(100), tasks(100), tasks(1, 200)], 4, depth=2, routing="uniform,pull") < 115


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_static_keeps_each_tag_on_its_own_nodes(run, depth):
    run(
        [tasks(1, 30, tags=["a"]), tasks(1, 30, tags=["x", "b"]), tasks(1, 40)],
        4,
        depth=depth,
        routing="static,a=3,b=1",
    )
    a, b, others = ({run.node[id] for id in ids} for ids in (range(1, 31), range(31, 61), range(61, 101)))
    assert (a, b, others) == ({"n1", "n2", "n3"}, {"n4"}, {"n1", "n2", "n3", "n4"})


def test_static_without_shares_deals_out_tags_as_they_appear(run):
    run([tasks(1, 3, tags=[tag]) for tag in "aba"], 2, routing=Static())
    assert [run.node[id] for id in range(1, 10)] == ["n1"] * 3 + ["n2"] * 3 + ["n1"] * 3


def test_bin_packing_keeps_a_node_free_for_a_wide_task(run):
    load = [tasks(100, 4), tasks(1), tasks(100, cores=8, after=[5])]
    assert run(load, 2, 8) == about(200)
    assert run(load, 2, 8, routing="bin-packing") == about(101)


@pytest.mark.parametrize("routing", ["adaptive", "uniform", "static,a=1,b=1", "bin-packing", "adaptive,pull"])
def test_a_task_wider_than_any_child_runs_under_every_routing(run, routing):
    assert run([tasks(5, nodes=4, tags=["a"]), tasks(1, 8, tags=["b"])], 4, depth=2, routing=routing) < 10
    assert len(run.start) == 9


def test_a_routing_splits_the_nodes_and_each_level_has_its_own(run):
    class LastGroup(Routing):
        def split(self, nodes, depth):
            return [nodes[:1], nodes[1:]]

        def route(self, task, children):
            assert [(child.nodes, child.cores, child.depth) for child in children] == [(1, 2, 1), (3, 6, 1)]
            return children[-1]

    run([tasks(1, 30)], 4, 2, depth=2, routing=[LastGroup(), Uniform()])
    assert Counter(run.node.values()) == {"n2": 10, "n3": 10, "n4": 10}


def test_a_routing_keeps_state_and_is_told_when_tasks_end(run):
    class TwoAtATime(Routing):
        out = 0

        def route(self, task, children):
            count = min(task.count, 2 - self.out)
            self.out += count
            return {children[0]: count}

        def ended(self, task, child, succeeded):
            self.out -= task.count * succeeded

    assert run([tasks(10, 10)], 2, 8, routing=TwoAtATime(push=True)) == about(50)


# Faulty policies.


class SplitsWithOverlap(Adaptive):
    def split(self, nodes, depth):
        return [nodes[:1], nodes[:2]]


class ExitsWhenTasksEnd(Adaptive):
    def ended(self, task, child, succeeded):
        raise SystemExit("no more")


def writes(task, node):
    node.cores = 1


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ({"order": lambda task, node: None}, "gave None as the priority of <Task 1"),
        ({"order": lambda task, node: "1"}, "expected a number"),
        ({"order": lambda task, node: math.nan}, "gave nan"),
        ({"order": writes}, "(?s)in writes.*AttributeError"),
        ({"order": [Order(), lambda task, node: 1 / 0]}, r"(?s)order policy in [mn]\d failed.*ZeroDivisionError"),
        ({"routing": lambda task, children: None}, "answered None"),
        ({"routing": lambda task, children: 0}, "expected a child"),
        ({"routing": lambda task, children: {"m1": 1}}, "expected a child and a whole number"),
        ({"routing": lambda task, children: {children[0]: -1}}, "whole number"),
        ({"routing": lambda task, children: {children[0]: 1.5}}, "whole number"),
        ({"routing": lambda task, children: {children[0]: 99}}, "handed out 99 tasks"),
        ({"routing": lambda task, children: {}}, "to no child that can take it for 60 s"),
        ({"routing": Routing()}, "has no method route"),
        ({"routing": SplitsWithOverlap()}, "expected each node once"),
        ({"routing": ExitsWhenTasksEnd()}, "SystemExit: no more"),
    ],
)
def test_a_faulty_policy_stops_the_run_and_says_why(run, policy, message):
    with pytest.raises(RunError, match=message):
        run([tasks(1, 40)], 4, depth=2, **policy)
