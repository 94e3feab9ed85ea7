"""Simulate what the order policies gain when durations are known only roughly, or learned. See docs/performance.md."""

import argparse
from array import array
from random import Random
from statistics import fmean

from covey.model.nodes import Capacity
from covey.model.task_spec import Command, Needs, Submission, Template
from covey.policies.lookup import resolve
from covey.sim.simulation import Cluster, simulate
from covey.sim.workloads import Workload, draw_lengths

NODES = 16
TASKS = 100
PROGRAMS = "abcdefghij"
SPREAD = 0.5
ORDERS = ("fifo", "longest", "largest")
KNOWLEDGE = {
    "exact": lambda seconds, mean, error: seconds,
    "rough": lambda seconds, mean, error: seconds * error,
    "each program's mean": lambda seconds, mean, error: mean,
    "none, so learned in the run": lambda seconds, mean, error: None,
}


def draw(seed, estimate_from):
    """Return a bag of tasks of ten programs, each of which has its own size and its own mean length."""
    rng = Random(seed)
    programs = [(name, rng.randint(1, 4), rng.expovariate(1 / 30)) for name in PROGRAMS]
    factors = draw_lengths(TASKS, 1, spread=SPREAD, seed=2 * seed)
    errors = draw_lengths(TASKS, 1, spread=SPREAD, seed=2 * seed + 1)
    submissions = []
    seconds = array("d", [0.0])
    for id in range(1, TASKS + 1):
        name, nodes, mean = rng.choice(programs)
        seconds.append(mean * factors[id])
        estimate = estimate_from(seconds[id], mean, errors[id])
        submissions.append(
            Submission(Template(Command(((name.encode(),),)), needs=Needs(nodes=nodes), estimate=estimate), 1)
        )
    return Workload(submissions, seconds)


def over_bound(load, order):
    outcome = simulate(load, Cluster([Capacity(102)] * NODES), orders=[resolve("order", order)])
    return outcome.makespan_s / outcome.lower_bound_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=100)
    args = parser.parse_args()
    print(f"| Estimates | {' | '.join(f'`{order}`' for order in ORDERS)} |\n|{' --- |' * (1 + len(ORDERS))}")
    for name, estimate_from in KNOWLEDGE.items():
        loads = [draw(seed, estimate_from) for seed in range(args.draws)]
        cells = [f"{fmean(over_bound(load, order) for load in loads):.3f}" for order in ORDERS]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
