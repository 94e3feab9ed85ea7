"""A Monte Carlo simulation of the alloy that cools slowly, and asks a model for the energy of every move."""

import math
from itertools import combinations
from random import Random

from alloy import LATTICE, SHELLS, random_ordering

_HOT, _COLD = 0.002, 0.0001  # In eV per atom.
_SITES = range(len(LATTICE))
_SHELL_OF = sum(number * shell for number, shell in enumerate(SHELLS)).tolist()


def count_pairs(gold):
    """Return what `alloy.count_pairs` does, quickly enough for every move."""
    pairs = [0] * len(SHELLS)
    for one, other in combinations(gold, 2):
        pairs[_SHELL_OF[one][other]] += 1
    return pairs


def anneal(energies_of, seed, walkers, steps):
    """Return the predicted energy of every ordering that some walkers have tried, which all move in step."""
    random = Random(seed)
    states = [random_ordering(random) for _ in range(walkers)]
    tried = dict(zip(states, energies_of(map(count_pairs, states)), strict=True))
    for step in range(steps):
        temperature = _HOT * (_COLD / _HOT) ** (step / steps)
        moves = [_moved(gold, random) for gold in states]
        tried.update(zip(moves, energies_of(map(count_pairs, moves)), strict=True))
        for walker, (old, new) in enumerate(zip(states, moves, strict=True)):
            if tried[new] - tried[old] < -temperature * math.log(1 - random.random()):
                states[walker] = new
    return tried


def _moved(gold, random):
    copper = [site for site in _SITES if site not in gold]
    return tuple(sorted([*random.sample(gold, len(gold) - 1), random.choice(copper)]))


def simulate(judge, seed, walkers, steps):
    """Anneal with the handle of a `Judge`. Each walker makes its own calls, and knows nothing of batches."""

    def energies_of(all_pairs):
        calls = [judge.energy(pairs) for pairs in all_pairs]
        return [call.result() for call in calls]

    return anneal(energies_of, seed, walkers, steps)
