"""Cores, memory, GPUs and named resources, as tasks see them."""

import os
import threading
import time
from pathlib import Path

import pytest
from support import hold, holders, run_script, tasks_of, wait_for

import covey
from covey.core.events import ResourceLease, StartBatch
from covey.executors.environment import ALL_MASKS, NodeEnvironment, task_environment
from covey.model.nodes import Capacity, Hardware
from covey.model.task_spec import Block, Context, Template

CPUS = os.sched_getaffinity(0)


def most_at_once(tasks):
    changes = sorted([(task["start"], 1) for task in tasks] + [(task["end"], -1) for task in tasks])
    return max(sum(step for _, step in changes[: n + 1]) for n in range(len(changes)))


def test_concurrent_tasks_are_pinned_apart(workdir):
    count = min(2, len(CPUS))
    with covey.Ensemble(count) as ens:
        futures = [ens.submit(lambda: hold("release") and os.sched_getaffinity(0)) for _ in range(count)]
        wait_for(lambda: len(holders("release")) == count)
        Path("release").touch()
        masks = [future.result() for future in futures]
        assert all(len(mask) == 1 for mask in masks) and len(set.union(*masks)) == count
        wide = ens.options(cores=count)
        assert wide.submit(os.sched_getaffinity, 0).result() == set.union(*masks)
        assert wide.command("env -u OMP_NUM_THREADS nproc").result().stdout == f"{count}\n"
        assert ens.command("env -u OMP_NUM_THREADS nproc").result().stdout == "1\n"


def test_a_four_core_task_has_four_cores_of_its_own(workdir, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "64")
    with covey.Ensemble(5, dir="run") as ens:
        wide = ens.options(cores=4)
        assert wide.submit(os.getenv, "OMP_NUM_THREADS").result() == "4"
        assert wide.command("echo $OMP_NUM_THREADS").result().stdout == "4\n"
        own = wide.options(env={"OMP_NUM_THREADS": 2})
        assert own.submit(os.getenv, "OMP_NUM_THREADS").result() == "2"
        assert own.command("echo $OMP_NUM_THREADS").result().stdout == "2\n"
        wide.command("sleep 0.3")
        for _ in range(3):
            ens.command("sleep 0.05")
    big, *small = tasks_of("run")[4:]
    assert most_at_once([big, *(task for task in small if task["start"] < big["end"])]) <= 2


def test_only_what_was_granted_is_handed_out(workdir):
    printed = run_script(
        f"""
        import covey, os
        os.sched_setaffinity(0, [{max(CPUS)}])
        with covey.Ensemble() as ens:
            print(ens.submit(os.sched_getaffinity, 0).result(), ens.options(cores=2).submit(int).exception().cause)
            print(ens.options(gpus=2).submit(os.getenv, "CUDA_VISIBLE_DEVICES").result())
            print(ens.options(gpus=3).submit(int).exception().cause)
        """,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "5,3"},
    )
    assert printed == f"{{{max(CPUS)}}} unfit\n5,3\nunfit\n"


def test_each_gpu_task_sees_its_own_device(workdir):
    line = "echo $CUDA_VISIBLE_DEVICES; echo $$ >> release.started; until test -e release; do sleep 0.05; done"
    with covey.Ensemble(pilots=["local:cores=12,gpus=8"]) as ens:
        futures = [ens.options(gpus=1).command(line) for _ in range(10)]
        wait_for(lambda: len(holders("release")) == 8)
        assert ens.options(priority=1).submit(os.getenv, "CUDA_VISIBLE_DEVICES").result() == ""
        assert len(holders("release")) == 8
        Path("release").touch()
        seen = [future.result().stdout.strip() for future in futures]
    assert sorted(seen[:8]) == list("01234567") and set(seen[8:]) <= set("01234567")


def test_fractions_share_a_gpu(workdir):
    with covey.Ensemble(pilots=["local:cores=4,gpus=2"]) as ens:
        look = lambda: hold("release") and os.environ["CUDA_VISIBLE_DEVICES"]  # noqa: E731
        futures = [ens.options(gpus=share).submit(look) for share in (0.5, 0.5, 1)]
        wait_for(lambda: len(holders("release")) == 3)
        Path("release").touch()
        assert [future.result() for future in futures] == ["0", "0", "1"]


@pytest.mark.parametrize(
    ("vendor", "name", "none"),
    [
        ("nvidia", b"CUDA_VISIBLE_DEVICES", b""),
        ("amd", b"ROCR_VISIBLE_DEVICES", b""),
        ("intel", b"ZE_AFFINITY_MASK", b"9999"),
    ],
)
def test_each_vendor_gets_exactly_one_mask(vendor, name, none):
    hardware = Hardware(Capacity(2, 2), (), ("4", "6"), vendor)
    context = Context("key", b"/", dict.fromkeys(ALL_MASKS, b"4,6"))
    for gpus, mask in [((1,), b"6"), ((), none)]:
        order = StartBatch(1, [Block(Template(), 1, 1)], ResourceLease((0,), gpus, 1000, 0), context)
        env = task_environment(order, NodeEnvironment(b"/run", "n1", "host", hardware))
        assert {key: value for key, value in env.items() if key in ALL_MASKS} == {name: mask}


def test_licences_are_counted_over_the_whole_run(workdir):
    with covey.Ensemble(pilots=["local:nodes=2,cores=3"], total_resources={"licence": 2}, dir="run") as ens:
        for _ in range(8):
            ens.options(resources={"licence": 1}).command("sleep 0.05")
    assert most_at_once(tasks_of("run")) <= 2


def test_memory_is_booked(workdir):
    with covey.Ensemble(pilots=["local:cores=4,memory=1G"], dir="run") as ens:
        for _ in range(4):
            ens.options(memory="600M").command("sleep 0.05")
    assert most_at_once(tasks_of("run")) == 1


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"cores": 3}, "cores=3"),
        ({"ranks": 3}, "cores=3 for its 3 ranks"),
        ({"gpus": 900}, "gpus=900"),
        ({"memory": "900T"}, "memory=900T"),
        ({"resources": {"matlab": 1}}, '"matlab"'),
    ],
)
def test_a_task_that_fits_nowhere_fails_at_once_and_names_the_resource(ens, options, named):
    error = ens.options(**options).submit(int).exception()
    assert error.cause == "unfit" and named in str(error)


@pytest.mark.parametrize("pilot", ["local:cores=3", "local:nodes=2,cores=3"])
def test_a_task_that_needs_everything_starts_under_an_endless_stream(workdir, pilot):
    with covey.Ensemble(pilots=[pilot]) as ens:
        stream = ens.map(time.sleep, iter(lambda: 0.003, None), buffersize=50)
        for _ in range(50):
            next(stream)
        started = threading.Event()
        ens.options(cores=3).submit(int).add_done_callback(lambda _: started.set())
        passed = next(count for count, _ in enumerate(stream) if started.is_set() or count > 20_000)
        assert started.is_set(), passed
        stream.close()
