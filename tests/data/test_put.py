"""`put` shares a value: each worker loads it once, and drops it when nothing refers to it."""

import os
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from support import hold, holders, lines, wait_for

import covey


class Model:
    """Notes in a file each time that a worker loads it, and each time that one drops it."""

    def __init__(self, size=10):
        self.weights = np.arange(size)
        self.log = None

    def __setstate__(self, state):
        vars(self).update(state)
        if covey.current():
            self.log = os.path.abspath("model.log")
            self._note("loaded")

    def __del__(self):
        if self.log:
            self._note("dropped")

    def _note(self, what):
        with open(self.log, "a") as file:
            file.write(f"{what} {os.getpid()}\n")


def workers_that(what):
    return sorted(line.split()[1] for line in lines("model.log") if line.startswith(what))


def weight(model, index):
    return int(model.weights[index])


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))


@pytest.mark.parametrize("size", [10, 1 << 20])
@pytest.mark.parametrize("made_by_a_task", [False, True])
def test_each_worker_loads_it_once_however_it_is_passed(ens, size, made_by_a_task):
    model = ens.put(ens.submit(Model, size) if made_by_a_task else Model(size))
    assert [ens.submit(weight, model, n).result() for n in range(10)] == list(range(10))
    assert list(ens.map(weight, [model] * 10, range(10))) == list(range(10))
    assert list(ens.map(partial(weight, model), range(10))) == list(range(10))
    assert ens.submit(lambda held: weight(held["model"][0], 3), held={"model": [model]}).result() == 3
    assert ens.submit(lambda: weight(model, 4)).result() == 4
    loaded = workers_that("loaded")
    assert loaded and len(loaded) == len(set(loaded))
    assert weight(model.result(), 5) == 5


def test_workers_drop_it_only_when_no_future_and_no_task_refers_to_it(ens):
    model = ens.put(Model())
    assert ens.submit(weight, model, 1).result() == 1
    gate = ens.submit(hold, "gate")
    late = ens.options(after=gate).submit(weight, model, 2)
    del model
    wait_for(lambda: holders("gate"))
    assert ens.submit(abs, -1).result() == 1 and not workers_that("dropped")
    Path("gate").touch()
    assert late.result() == 2
    wait_for(lambda: workers_that("dropped") == workers_that("loaded"))


def test_it_is_the_value_as_it_was_at_put_and_its_arrays_refuse_changes(ens):
    for size in (10, 1 << 20):
        array = np.zeros(size)
        shared = ens.put(array)
        array += 1
        with pytest.raises(ValueError, match="read-only"):
            ens.submit(lambda array: array.fill(2), shared).result()
        assert ens.submit(np.sum, shared).result() == 0 == shared.result().sum()


def test_a_shared_result_never_visits_the_driver_and_its_failure_is_that_of_its_task(ens):
    class OnlyInWorkers:
        def __reduce__(self):
            return eval, ("__import__('covey').current() and bytes(1 << 20) or open('visited', 'w')",)

    assert ens.submit(len, ens.put(ens.submit(lambda: [OnlyInWorkers(), np.zeros(1 << 18)]))).result() == 2
    assert not os.path.exists("visited")
    failed = ens.put(ens.submit(divmod, 1, 0))
    assert isinstance(failed.exception(), ZeroDivisionError)
    assert ens.submit(len, failed).exception().cause == "dependency"


def test_a_task_passes_it_on_to_its_own_tasks_by_reference(ens):
    def parent(model):
        with covey.connect() as inner:
            own = inner.put(np.ones(100_000))
            children = [inner.submit(lambda model, own, n: weight(model, n) * own[n], model, own, n) for n in range(6)]
            return [child.result() for child in children]

    assert ens.submit(parent, ens.put(Model(1 << 20))).result() == list(range(6))
    loaded = workers_that("loaded")
    assert len(loaded) == len(set(loaded))
    assert sum(path.stat().st_size for path in Path("run/values").glob("*/*")) < 10 << 20


def test_ranks_threads_copies_and_tasks_with_files_take_it(workdir):
    def write(model):
        return Path("out").write_text(str(weight(model, 7))) and 7

    with covey.Ensemble(dir="run", pilots=["local:nodes=2,cores=2"]) as ens:
        for model in (ens.put(Model(1 << 18)), ens.put(ens.options(keep=False).submit(Model, 1 << 18))):
            assert ens.options(ranks=2).submit(weight, model, 7).result() == [7, 7]
            assert ens.options(ranks=4, mpi="none").submit(weight, model, 7).result() == [7] * 4
            assert ens.options(executor="thread").submit(weight, model, 7).result() == 7
            assert ens.options(replicas=2, quorum=2).submit(weight, model, 7).result() == 7
            assert ens.options(outputs=["out"]).submit(write, model).result() == 7


def test_joblib_takes_it(ens):
    import joblib

    model = ens.put(Model(1 << 18))
    with joblib.parallel_config(backend=ens.joblib()):
        assert joblib.Parallel(2)(joblib.delayed(weight)(model, n) for n in range(40)) == list(range(40))
    loaded = workers_that("loaded")
    assert loaded and len(loaded) == len(set(loaded))


def test_what_cannot_be_shared_is_refused_at_once(ens):
    with pytest.raises(TypeError, match="pickle"):
        ens.put(threading.Lock())
    with pytest.raises(TypeError, match="future"):
        ens.put([ens.submit(abs, 1)])
    with pytest.raises(covey.InputError, match="no id"):
        _ = ens.put(1).id
