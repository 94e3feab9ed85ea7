"""Finds the ground state of Cu3Au by active learning. Kill it whenever you like, and run it again.

Each round trains a surrogate on all simulations so far, lets it judge hundreds of new orderings, and simulates the most
promising. Nothing here recovers from a crash: covey gives each repeated call the task that it had before.
"""

import argparse
import sys
from random import Random

import alloy
import surrogate

import covey

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=8)
parser.add_argument("--simulations", type=int, default=4, help="in each round")
parser.add_argument("--candidates", type=int, default=500, help="in each round")
args = parser.parse_args()

with covey.Ensemble(dir="cu3au", resume=True) as ens:
    reference = ens.submit(alloy.relax, alloy.D0_22)
    random = Random(1)
    chosen = [alloy.random_ordering(random) for _ in range(2 * args.simulations)]
    energies = dict(zip(chosen, ens.map(alloy.relax, chosen), strict=True))
    model = None
    for number in range(1, args.rounds + 1):
        model = ens.put(ens.submit(surrogate.train, energies, model))
        candidates = alloy.propose(energies, args.candidates, random)
        predictions = [ens.submit(surrogate.predict, model, gold) for gold in candidates]
        chosen = alloy.choose(candidates, [each.result() for each in predictions], args.simulations)
        energies.update(zip(chosen, ens.map(alloy.relax, chosen), strict=True))
        print(f"round {number}: {1000 * min(energies.values()):.4f} meV per atom")
    agree = alloy.report(energies, reference.result())
sys.exit(0 if agree else 1)
