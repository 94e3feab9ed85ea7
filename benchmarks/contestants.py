"""Each way to run functions, behind one face: a context that yields `submit(function, *args)` and `gather(futures)`.

As a script, this is the whole program of the `script` row: start, one task, exit.
"""

import os
import sys
from contextlib import contextmanager
from functools import cache

import work

WORKERS = 2
NETWORKED = ("ray", "parsl", "dask")
_WARM_UP = 200


def results(futures):
    return [future.result() for future in futures]


def warm_up(submit, gather):
    while len(set(gather([submit(work.nap) for _ in range(4 * WORKERS)]))) < WORKERS:
        pass
    gather([submit(work.noop) for _ in range(_WARM_UP)])


@contextmanager
def _covey():
    import covey

    with covey.Ensemble(WORKERS) as ensemble:
        yield ensemble.submit, results


@contextmanager
def _pool():
    from concurrent.futures import ProcessPoolExecutor

    with ProcessPoolExecutor(WORKERS) as pool:
        yield pool.submit, results


@contextmanager
def _ray():
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    ray.init("local", num_cpus=WORKERS, include_dashboard=False, _node_ip_address="127.0.0.1", _temp_dir=os.getcwd())
    remote = cache(ray.remote)
    yield (lambda function, *args: remote(function).remote(*args)), ray.get
    ray.shutdown()


@contextmanager
def _parsl():
    import parsl

    executor = parsl.HighThroughputExecutor(address="127.0.0.1", max_workers_per_node=WORKERS, prefetch_capacity=64)
    with parsl.load(parsl.Config([executor], usage_tracking=0, initialize_logging=False)):
        app = cache(parsl.python_app)
        yield (lambda function, *args: app(function)(*args)), results


@contextmanager
def _dask():
    from distributed import Client

    with Client(n_workers=WORKERS, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as client:
        yield (lambda function, *args: client.submit(function, *args, pure=False)), client.gather


def start(name):
    if name in NETWORKED:
        from isolation import is_isolated

        if not is_isolated():
            sys.exit(f"{name} runs only where loopback is the whole network; start it through engine.py")
    return {"covey": _covey, "pool": _pool, "ray": _ray, "parsl": _parsl, "dask": _dask}[name]()


if __name__ == "__main__":
    with start(sys.argv[1]) as (submit, gather):
        assert gather([submit(work.increment, 1)]) == [2]
