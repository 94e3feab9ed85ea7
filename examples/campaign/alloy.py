"""The physics of the campaign: how 8 gold and 24 copper atoms can share an fcc cell, and what that costs.

There are 10.5 million orderings. Real Cu3Au takes L1_2, with gold on the corners of each cube. In D0_22, every other
layer of cubes is shifted, and the EMT potential puts that 0.4 meV per atom lower. The search is told of neither.
"""

import numpy as np
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.optimize import BFGS

LATTICE = bulk("Cu", a=3.71, cubic=True).repeat(2)
D0_22 = tuple(4 * cube + 3 * (cube % 2) for cube in range(8))
TOLERANCE = 0.0005  # In eV per atom.

_DISTANCES = LATTICE.get_all_distances(mic=True).round(2)
SHELLS = [distance == _DISTANCES for distance in np.unique(_DISTANCES)[1:]]


def relax(gold):
    """Return the energy per atom, in eV, of the ordering with gold on these sites, once its atoms have relaxed."""
    atoms = LATTICE.copy()
    atoms.symbols[list(gold)] = "Au"
    atoms.calc = EMT()
    BFGS(atoms, logfile=None).run(fmax=0.02)
    return float(atoms.get_potential_energy()) / len(atoms)


def count_pairs(gold):
    """Return the number of pairs of gold atoms in each shell of neighbours."""
    return [int(shell[np.ix_(gold, gold)].sum()) // 2 for shell in SHELLS]


def random_ordering(random):
    return tuple(sorted(random.sample(range(len(LATTICE)), len(D0_22))))


def propose(energies, count, random):
    """Return new orderings, each made by moving a few gold atoms of one of the best so far."""
    parents = sorted(energies, key=energies.get)[:4]
    found = {}
    while len(found) < count:
        gold = random.choice(parents)
        moves = random.choice((1, 1, 2, 3))
        copper = [site for site in range(len(LATTICE)) if site not in gold]
        child = tuple(sorted(random.sample(gold, len(gold) - moves) + random.sample(copper, moves)))
        if child not in energies:
            found[child] = None
    return list(found)


def choose(candidates, predictions, count):
    """Return the candidates with the lowest predictions, but no two with the same pairs."""
    ranked = sorted(zip(predictions, candidates, strict=True))
    by_pairs = {}
    for _, gold in ranked:
        by_pairs.setdefault(tuple(count_pairs(gold)), gold)
    return list(by_pairs.values())[:count]


def report(energies, reference):
    """Print the best ordering beside the reference, and return whether it is as good."""
    best = min(energies, key=energies.get)
    print(f"best of {len(energies)} simulated: gold on {best}, {1000 * energies[best]:.4f} meV per atom")
    print(f"reference, D0_22: {1000 * reference:.4f} meV per atom")
    agree = abs(energies[best] - reference) < TOLERANCE
    print("they agree" if agree else "they differ")
    return agree
