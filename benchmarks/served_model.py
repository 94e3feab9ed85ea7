"""The model of examples/campaign/served.py behind an actor, in covey and in Ray, with batches and without."""

import asyncio
import sys
from contextlib import contextmanager
from pathlib import Path

import contestants

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples/campaign"))

import annealing

SIMULATIONS, WALKERS = 4, 16
_BATCH = 64


class OneByOne:
    """Gives the model each call alone."""

    def __init__(self, model):
        import torch
        from judge import Judge

        torch.set_num_threads(1)
        self._judge = Judge(model)

    def energy(self, pairs):
        return self._judge.energy([pairs])[0]


class RayBatcher(OneByOne):
    """Ray's core has no batching, so this joins the waiting calls as covey does, with no delay for a lone one."""

    def __init__(self, model):
        OneByOne.__init__(self, model)
        self._waiting = []

    async def energy(self, pairs):
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._run_batches)
        self._waiting.append((pairs, answer := loop.create_future()))
        return await answer

    def _run_batches(self):
        while batch := self._waiting[:_BATCH]:
            del self._waiting[:_BATCH]
            all_pairs, answers = zip(*batch, strict=True)
            for answer, energy in zip(answers, self._judge.energy(all_pairs), strict=True):
                answer.set_result(energy)


def simulate_on_ray(judge, seed, walkers, steps):
    import ray

    def energies_of(all_pairs):
        return ray.get([judge.energy.remote(pairs) for pairs in all_pairs])

    return annealing.anneal(energies_of, seed, walkers, steps)


@contextmanager
def start(name, model, is_batched):
    """Yield a function that runs all simulations at once for so many steps, and returns their results."""
    if name == "covey":
        from judge import Judge

        import covey

        with covey.Ensemble(SIMULATIONS + 1) as ens:
            judge = ens.actor(Judge if is_batched else OneByOne, model)
            yield _runner(ens.submit, contestants.results, annealing.simulate, judge)
        return
    with contestants.start(name):
        import ray

        judge = ray.remote(RayBatcher if is_batched else OneByOne).remote(model)
        simulate = ray.remote(num_cpus=contestants.WORKERS / SIMULATIONS)(simulate_on_ray)
        yield _runner(lambda function, *args: function.remote(*args), ray.get, simulate, judge)


def _runner(submit, gather, simulate, judge):
    return lambda steps: gather([submit(simulate, judge, seed, WALKERS, steps) for seed in range(SIMULATIONS)])
