"""Simulate the order policies on a bag of multi-node tasks, beside a list scheduler. See docs/performance.md."""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat
from random import Random
from statistics import fmean

from covey.model.nodes import Capacity
from covey.model.task_spec import Needs, Submission, Template
from covey.policies.lookup import resolve
from covey.sim.simulation import Cluster, simulate
from covey.sim.workloads import workload_from_estimates

NODES = 16
TASKS = 100
MEAN = 30.0
ORDERS = ("fifo,strict", "shortest,strict", "longest,strict", "largest,strict", "largest,backfill")

# For each variance, these are the figures of an independent list scheduler with no overhead, one for each order.
# Where covey backfills, that scheduler fills gaps greedily.
REFERENCE = {
    9: (1.094, 1.100, 1.086, 1.051, 1.024),
    225: (1.116, 1.148, 1.072, 1.079, 1.014),
    900: (1.166, 1.237, 1.068, 1.079, 1.008),
    3600: (1.332, 1.441, 1.060, 1.075, 1.009),
}


def draw(variance, seed):
    """Return a bag of tasks, each as its number of nodes and its seconds."""
    rng = Random(seed)
    return [(rng.randint(1, 4), max(rng.gammavariate(MEAN**2 / variance, variance / MEAN), 1e-6)) for _ in range(TASKS)]


def over_bound(bag, order):
    """Return the simulated makespan divided by its lower bound."""
    load = workload_from_estimates(
        [Submission(Template(needs=Needs(nodes=nodes), estimate=seconds), 1) for nodes, seconds in bag]
    )
    outcome = simulate(load, Cluster([Capacity(102)] * NODES), orders=[resolve("order", order)])
    node_seconds = sum(nodes * seconds for nodes, seconds in bag)
    longest = max(seconds for _, seconds in bag)
    return outcome.makespan_s / max(node_seconds / NODES, longest)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=400)
    parser.add_argument("--variance", type=int, action="append", choices=REFERENCE)
    args = parser.parse_args()
    print(f"| variance | {' | '.join(ORDERS)} |\n|{' --- |' * 6}")
    missed = False
    for variance in args.variance or REFERENCE:
        bags = [draw(variance, seed) for seed in range(args.draws)]
        cells = []
        for order, reference in zip(ORDERS, REFERENCE[variance], strict=True):
            with ProcessPoolExecutor() as pool:
                mean = fmean(pool.map(over_bound, bags, repeat(order)))
            met = abs(mean - reference) <= 0.03 if order.endswith("strict") else mean <= 1.05
            cell = f"{mean:.3f} ({reference:.3f})"
            if not met:
                missed = True
                cell += " MISSED"
            cells.append(cell)
        print(f"| {variance:,} | {' | '.join(cells)} |", flush=True)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
