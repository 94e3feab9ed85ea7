"""Each tool's best documented way to move data, behind one face.

- `submit(function, *args)` takes futures among its arguments, and `gather(futures)` brings results to the caller.
- `upload(values)` returns what to pass to `submit` for values that one call each will take.
- `share(function, value, calls)` returns the results of `function(value, *args)` for each `args` in `calls`.
"""

from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import cycle

import contestants
import data_work
from contestants import WORKERS


class Covey:
    def __init__(self, stack, keep=True):
        import covey

        self._ensemble = stack.enter_context(covey.Ensemble(WORKERS))
        self.submit = self._ensemble.submit if keep else self._ensemble.options(keep=False).submit
        self.gather = contestants.results

    def upload(self, values):
        return values

    def share(self, function, value, calls):
        shared = self._ensemble.put(value)
        return self.gather([self.submit(function, shared, *args) for args in calls])


class Ray:
    def __init__(self, stack):
        self.submit, self.gather = stack.enter_context(contestants.start("ray"))

    def upload(self, values):
        return values

    def share(self, function, value, calls):
        import ray

        shared = ray.put(value)
        return self.gather([self.submit(function, shared, *args) for args in calls])


class RayActors:
    """A Ray task unpickles its arguments in every call. That copies a model, so Ray serves models from actors."""

    def __init__(self, stack, module):
        import ray

        _, self.gather = stack.enter_context(contestants.start("ray"))
        holder = ray.remote(num_cpus=1)(data_work.Holder)
        self._actors = [holder.remote() for _ in range(WORKERS)]
        self.gather([actor.load.remote(module) for actor in self._actors])

    def share(self, function, value, calls):
        import ray

        shared = ray.put(value)
        for actor in self._actors:
            actor.keep.remote(shared)
        turns = zip(cycle(self._actors), calls, strict=False)
        return self.gather([actor.call.remote(function.__name__, *args) for actor, args in turns])


class Dask:
    def __init__(self, stack):
        from distributed import get_client

        self.submit, self.gather = stack.enter_context(contestants.start("dask"))
        self._client = get_client()

    def upload(self, values):
        return self._client.scatter(values, direct=True, hash=False)

    def share(self, function, value, calls):
        [shared] = self._client.scatter([value], broadcast=True, direct=True, hash=False)
        return self.gather(self._client.map(function, [shared] * len(calls), *zip(*calls, strict=True), pure=False))


class Pool:
    def __init__(self, stack):
        from threadpoolctl import threadpool_limits

        self._stack = stack
        # The other tools give each worker one BLAS thread by themselves.
        self._pool = stack.enter_context(ProcessPoolExecutor(WORKERS, initializer=threadpool_limits, initargs=(1,)))
        self.gather = contestants.results

    def submit(self, function, *args):
        """The pool knows no dependencies, so the caller waits for each input."""
        return self._pool.submit(function, *(arg.result() if isinstance(arg, Future) else arg for arg in args))

    def upload(self, values):
        return values

    def share(self, function, value, calls):
        """Only a new pool can be given a value once. Its workers are forked, so they inherit it with no copy."""
        pool = self._stack.enter_context(ProcessPoolExecutor(WORKERS, initializer=data_work.inherit, initargs=(value,)))
        return self.gather([pool.submit(data_work.call_on_inherited, function, *args) for args in calls])


@contextmanager
def start(name, module="numpy", **options):
    """Yield a contestant whose workers are warm, and have imported `module`."""
    with ExitStack() as stack:
        tool = {"covey": Covey, "ray": Ray, "dask": Dask, "pool": Pool}[name](stack, **options)
        loaded = set()
        while len(loaded) < WORKERS:
            loaded.update(tool.gather([tool.submit(data_work.load, module) for _ in range(4 * WORKERS)]))
        contestants.warm_up(tool.submit, tool.gather)
        yield tool


@contextmanager
def start_ray_actors(module):
    with ExitStack() as stack:
        yield RayActors(stack, module)
