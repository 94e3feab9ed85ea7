"""The search of campaign.py, in which Monte Carlo simulations call the surrogate as they run.

Each round's model lives in an actor, which joins the calls of all simulations into batches.
"""

import argparse
import sys
from random import Random

import alloy
import annealing
import surrogate
from judge import Judge

import covey

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=4)
parser.add_argument("--simulations", type=int, default=4, help="in each round")
parser.add_argument("--walkers", type=int, default=16, help="in each simulation")
parser.add_argument("--steps", type=int, default=100, help="of each walker")
args = parser.parse_args()

with covey.Ensemble(args.simulations + 1, dir="cu3au-served", resume=True) as ens:
    reference = ens.submit(alloy.relax, alloy.D0_22)
    random = Random(1)
    chosen = [alloy.random_ordering(random) for _ in range(2 * args.simulations)]
    energies = dict(zip(chosen, ens.map(alloy.relax, chosen), strict=True))
    model = None
    for number in range(1, args.rounds + 1):
        model = ens.submit(surrogate.train, energies, model)
        judge = ens.actor(Judge, model)  # If it is ever started again, it has the same model.
        seeds = [random.random() for _ in range(args.simulations)]
        walks = [ens.submit(annealing.simulate, judge, seed, args.walkers, args.steps) for seed in seeds]
        tried = {gold: energy for walk in walks for gold, energy in walk.result().items() if gold not in energies}
        ens.cancel(judge)
        best = sorted(tried, key=tried.get)[:500]
        chosen = alloy.choose(best, map(tried.get, best), args.simulations)
        energies.update(zip(chosen, ens.map(alloy.relax, chosen), strict=True))
        print(f"round {number}: {1000 * min(energies.values()):.4f} meV per atom")
    agree = alloy.report(energies, reference.result())
sys.exit(0 if agree else 1)
