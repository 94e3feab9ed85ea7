"""One measurement of an actor, made in this process and directory: `actor_trials.py TRIAL CONTESTANT COUNT`.

Every trial checks its results, and writes its figures to figures.json. docs/performance.md has the methods.
"""

import json
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from random import Random
from statistics import median

import actor_work
import contestants

_WARM_UP = 200
_MB = 10**6 // 8  # numbers in a megabyte


@contextmanager
def _counter(name):
    """Yield the two methods of a warm actor, and the function that gathers the results of their calls."""
    if name == "covey":
        import covey

        with covey.Ensemble(contestants.WORKERS) as ensemble:
            counter = ensemble.actor(actor_work.Counter)
            yield _warm(counter.next, counter.advance, contestants.results)
    else:
        with contestants.start(name) as (_, gather):
            import ray

            counter = ray.remote(actor_work.Counter).remote()
            yield _warm(counter.next.remote, counter.advance.remote, gather)


def _warm(call, advance, gather):
    for _ in range(_WARM_UP):
        gather([call()])
    return call, advance, gather


def round_trip(name, count):
    times = []
    with _counter(name) as (call, _, gather):
        for number in range(1, count + 1):
            begun = time.perf_counter()
            [answer] = gather([call()])
            times.append(time.perf_counter() - begun)
            assert answer == _WARM_UP + number
    return {"seconds": median(times)}


def calls(name, count):
    with _counter(name) as (call, _, gather):
        begun = time.perf_counter()
        answers = gather([call() for _ in range(count)])
        seconds = time.perf_counter() - begun
    assert answers == list(range(_WARM_UP + 1, _WARM_UP + count + 1))
    return {"rate": count / seconds}


def arrays(name, count):
    import numpy

    with _counter(name) as (_, advance, gather):
        gather([advance(numpy.zeros(1))])
        array = numpy.zeros(20 * _MB)
        begun = time.perf_counter()
        for _ in range(count):
            [array] = gather([advance(array)])
        assert (array == count).all()
        return {"seconds": (time.perf_counter() - begun) / count}


def root_share(name, seconds):
    """Measure the root's use of a core while two tasks on other nodes call an actor, and while they only wait."""
    import psutil

    import covey
    from covey.store.run_directory import RunDir

    with covey.Ensemble(pilots=["local:nodes=3,cores=1"], dir="run") as ensemble:
        counter = ensemble.actor(actor_work.Counter)

        def run_tasks(handle, seconds):
            return sum(contestants.results([ensemble.submit(actor_work.call_for, handle, seconds) for _ in range(2)]))

        made = run_tasks(counter, 2)
        [root] = (psutil.Process(node.pid) for node in RunDir("run").nodes() if node.role == "root")
        figures = {}
        for key, handle in (("idle", None), ("share", counter)):
            before = _cpu_seconds(root)
            count = run_tasks(handle, seconds)
            figures[key] = (_cpu_seconds(root) - before) / seconds
        assert counter.next().result() == made + count + 1
    return figures | {"rate": count / seconds}


def _cpu_seconds(process):
    """The scheduler counts in nanoseconds, and `cpu_times` only in ticks."""
    threads = Path(f"/proc/{process.pid}/task").glob("*/schedstat")
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9


def inference(name, steps, is_batched=True):
    import served_model  # It puts the example on the module path.
    from served_model import SIMULATIONS, WALKERS, annealing

    alloy, surrogate, judge = map(__import__, ("alloy", "surrogate", "judge"))
    random = Random(1)
    model = surrogate.train({gold: alloy.relax(gold) for gold in (alloy.random_ordering(random) for _ in range(4))})
    with served_model.start(name, model, is_batched) as run:
        for _ in range(3):
            run(10)
        begun = time.perf_counter()
        walks = run(steps)
        seconds = time.perf_counter() - begun
    energy = judge.Judge(model).energy
    assert walks[0] == annealing.anneal(lambda all_pairs: energy(list(all_pairs)), 0, WALKERS, steps)
    return {"rate": SIMULATIONS * WALKERS * (steps + 1) / seconds}


def inference_unbatched(name, steps):
    return inference(name, steps, is_batched=False)


if __name__ == "__main__":
    trial, name, count = sys.argv[1:]
    Path("figures.json").write_text(json.dumps(globals()[trial](name, int(count))))
