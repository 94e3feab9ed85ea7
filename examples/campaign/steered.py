"""The search of campaign.py without rounds: it acts on each result as it arrives, so no core waits for the slowest.

The order of arrival cannot be repeated, so the loop saves its state in a checkpoint.
"""

import argparse
import sys
from concurrent.futures import as_completed
from dataclasses import dataclass, field
from random import Random

import alloy
import surrogate

import covey

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=12, help="how often to train the surrogate")
parser.add_argument("--simulations", type=int, default=4, help="after each training")
parser.add_argument("--candidates", type=int, default=500, help="after each training")
args = parser.parse_args()


@dataclass
class Search:
    random: Random
    energies: dict = field(default_factory=dict)
    simulating: dict = field(default_factory=dict)  # The ordering of each future.
    choosing: object = None  # The future of the next orderings to simulate.
    model: object = None
    trainings: int = 0


def simulate(search, orderings):
    for gold in orderings:
        if gold not in search.energies and gold not in search.simulating.values():
            search.simulating[ens.submit(alloy.relax, gold)] = gold


def start():
    search = Search(Random(1))
    simulate(search, [alloy.random_ordering(search.random) for _ in range(2 * args.simulations)])
    return search


def learn(search):
    search.trainings += 1
    search.model = ens.put(ens.submit(surrogate.train, search.energies, search.model))
    candidates = alloy.propose(search.energies, args.candidates, search.random)
    predictions = [ens.submit(surrogate.predict, search.model, gold) for gold in candidates]
    search.choosing = ens.submit(alloy.choose, candidates, predictions, args.simulations)


with covey.Ensemble(dir="cu3au", resume=True) as ens:
    reference = ens.submit(alloy.relax, alloy.D0_22)
    search = ens.restored or start()
    while search.simulating or search.choosing:
        done = next(as_completed(filter(None, [*search.simulating, search.choosing])))
        if done is search.choosing:
            search.choosing = None
            simulate(search, done.result())
        else:
            search.energies[search.simulating.pop(done)] = done.result()
        if len(search.simulating) <= 1 and not search.choosing and search.trainings < args.rounds:
            learn(search)
        ens.checkpoint(search)
    agree = alloy.report(search.energies, reference.result())
sys.exit(0 if agree else 1)
