"""These tests check the simulator that predicts a run's time. `benchmarks/calibrate.py` compares it with real runs."""

from statistics import fmean, median, stdev

import pytest
from msgspec.structs import replace

from covey.model.errors import InputError
from covey.model.nodes import Capacity
from covey.model.task_spec import GPU, Needs, Submission, Template
from covey.sim.cpu_costs import NODE_START_OPERATIONS, Costs
from covey.sim.shared_file_system import SharedFileSystem
from covey.sim.simulation import Cluster, simulate
from covey.sim.workloads import draw_lengths, synthetic_workload, workload_from_estimates

FREE = Costs(**dict.fromkeys(Costs.__struct_fields__, 0.0))


def like_tasks(count, seconds, form="array", spread=0.0):
    return synthetic_workload(draw_lengths(count, seconds, spread=spread), form)


@pytest.mark.parametrize("distinct", [False, True])
@pytest.mark.parametrize(("nodes", "depth"), [(1, 0), (8, 1), (8, 2), (8, 3)])
def test_free_of_costs_every_core_is_always_busy(nodes, depth, distinct):
    load = like_tasks(nodes * 4 * 5, 60, "distinct" if distinct else "array")
    outcome = simulate(load, Cluster([Capacity(4)] * nodes, depth, costs=FREE))
    assert outcome.lower_bound_s == 300 <= outcome.makespan_s < 300.1


def test_the_same_seed_gives_the_same_outcome():
    first, again, other = (
        simulate(synthetic_workload(draw_lengths(200, 1, 1, seed=n)), Cluster([Capacity(4)] * 4)) for n in (1, 1, 2)
    )
    assert first == again != other


def test_an_array_costs_the_root_no_more_messages_for_having_more_tasks():
    def messages(cores, distinct):
        return simulate(
            like_tasks(9 * cores * 4, 1, "distinct" if distinct else "array"), Cluster([Capacity(cores)] * 9, 2)
        ).root_messages

    assert messages(64, distinct=False) < 2 * messages(4, distinct=False)
    assert messages(64, distinct=True) > 9 * 64 * 4


def test_a_flat_tree_saturates_where_a_deeper_one_does_not():
    costs = replace(FREE, packet=1e-3, network=1e-4)
    flat, deep = (simulate(like_tasks(64 * 2 * 20, 0.05), Cluster([Capacity(2)] * 64, n, costs=costs)) for n in (1, 2))
    assert flat.root_busy > 0.9 > deep.root_busy
    assert flat.efficiency < 0.7 * deep.efficiency


def test_shared_cpus_bound_the_rate():
    cluster = Cluster([Capacity(4)] * 8, cpus=1)
    assert simulate(like_tasks(640, 0.001), cluster).makespan_s > 640 * cluster.costs.command
    assert simulate(like_tasks(640, 0.001), replace(cluster, cpus=None)).makespan_s < 64 * cluster.costs.command * 2


def test_a_batch_holds_no_shared_cpu_while_its_tasks_sleep():
    cluster = Cluster([Capacity(2)] * 4, cpus=2, costs=replace(FREE, command=2e-3))
    assert simulate(like_tasks(2000, 0.004), cluster).makespan_s == pytest.approx(2000 * 2e-3 / 2, rel=0.02)


def test_gpus_and_named_resources_limit_what_runs_at_once():
    cluster = Cluster([Capacity(8, 2)] * 2, resources=(("licence", 3),), costs=FREE)
    on_gpus = simulate(workload_from_estimates([Submission(Template(needs=Needs(gpus=GPU), estimate=10), 12)]), cluster)
    assert (on_gpus.makespan_s, on_gpus.gpu_use, on_gpus.efficiency) == pytest.approx((30, 1, 0.25), rel=0.01)
    licensed = simulate(
        workload_from_estimates([Submission(Template(needs=Needs(resources=(("licence", 1),)), estimate=10), 12)]),
        cluster,
    )
    assert licensed.makespan_s == pytest.approx(40, rel=0.01)


def test_a_load_that_the_root_would_refuse_is_refused():
    with pytest.raises(InputError, match="no task 7"):
        simulate(
            workload_from_estimates([Submission(Template(estimate=1), 1, after=((7, 1),))]), Cluster([Capacity(1)])
        )


def test_a_spread_gives_log_normal_lengths_of_that_mean_and_deviation():
    lengths = draw_lengths(20_000, 2, spread=0.5)
    assert (fmean(lengths), stdev(lengths)) == pytest.approx((2, 1), rel=0.03)
    assert median(lengths) == pytest.approx(2 / 1.25**0.5, rel=0.02)


@pytest.mark.parametrize("form", ["array", "table", "map", "distinct"])
def test_one_launcher_that_is_free_of_costs_takes_the_ideal_time(form):
    outcome = simulate(like_tasks(80, 60, form, spread=0.5), Cluster([Capacity(8)], costs=FREE))
    assert outcome.makespan_s == pytest.approx(outcome.ideal_makespan_s, abs=0.2)
    assert outcome.ideal_makespan_s > outcome.lower_bound_s + 10


def test_the_ideal_schedule_minds_sizes_and_dependencies():
    def task(seconds, cores=1, after=()):
        return Submission(Template(needs=Needs(cores=cores), estimate=seconds), 1, after=after)

    # The third task runs beside the first. The second needs both cores, and the last waits for all.
    load = workload_from_estimates([task(10), task(5, 2, ((-1, 1),)), task(7), task(1, after=((-1, 3),))])
    assert simulate(load, Cluster([Capacity(2)], costs=FREE)).ideal_makespan_s == 16


def test_a_slow_file_system_slows_the_start_and_the_reports():
    quick, slow = (simulate(like_tasks(2000, 0.02), Cluster([Capacity(4)] * 16, file_rate=n)) for n in (50_000, 20))
    assert slow.startup_s > 16 * NODE_START_OPERATIONS / 20 > quick.startup_s
    assert slow.makespan_s > 2 * quick.makespan_s


@pytest.mark.parametrize("costs", [replace(FREE, byte=1e-6), replace(FREE, client_result=0.01)])
def test_results_take_time_on_their_way_and_in_the_client(costs):
    load = synthetic_workload(draw_lengths(200, 0.001), "map", result_bytes=10_000)
    assert simulate(load, Cluster([Capacity(4)] * 2, costs=costs)).makespan_s > 2


def test_launchers_that_have_waited_for_the_others_to_start_make_up_for_no_syncs(monkeypatch):
    counts = []
    operate = SharedFileSystem.operate
    monkeypatch.setattr(SharedFileSystem, "operate", lambda *args: counts.append(args[2:]) or operate(*args))
    outcome = simulate(like_tasks(16 * 4 * 8, 0.5), Cluster([Capacity(4)] * 16, file_rate=200))
    assert outcome.startup_s > 100 and outcome.makespan_s < 10
    assert 0 < counts.count((6,)) <= 2 * 16
