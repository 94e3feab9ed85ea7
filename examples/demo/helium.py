"""Find the ground state of helium with a loop of MPI simulations and a learnt surrogate.

The trial wave function is exp(-a r1 - b r2) + exp(-b r1 - a r2). A simulation estimates its energy at one (a, b)
by Monte Carlo. A Gaussian process learns from the estimates, and its predictions choose the next simulations.
The lowest energy of this family is known exactly, so the outcome can be checked.
"""

import argparse
import socket

import numpy as np

import covey

KNOWN_POINT, KNOWN_ENERGY = (2.1832, 1.1885), -2.87566  # in atomic units
LOW, HIGH = (1.6, 0.7), (2.8, 1.6)
SAMPLES = 800_000
ROUNDS, BATCH, CANDIDATES = 5, 4, 1000


def simulate(point, seed):
    """Runs on every rank. Each draws its share of the electrons' positions, and the ranks pool their sums."""
    comm = covey.current().comm
    a, b = point
    random, count = np.random.default_rng([seed, comm.rank]), SAMPLES // comm.size
    r1, r2 = random.gamma(3, 0.5 / a, count), random.gamma(3, 0.5 / b, count)
    apart = np.sqrt(r1**2 + r2**2 - 2 * r1 * r2 * random.uniform(-1, 1, count))
    swapped = np.exp((a - b) * (r1 - r2))  # the second term of the wave function over the first
    kinetic = (a / r1 + b / r2 + swapped * (b / r1 + a / r2)) / (1 + swapped) - (a * a + b * b) / 2
    energy = kinetic - 2 / r1 - 2 / r2 + 1 / apart
    weight = (1 + swapped) ** 2 / (1 + swapped**2)
    total, norm = comm.allreduce(np.array([weight @ energy, weight.sum()]))
    return {"point": point, "energy": total / norm, "hosts": comm.allgather(socket.gethostname())}


def kernel(points, point):
    return np.exp(-((points - point) ** 2).sum(axis=-1) / 2)


def fit(simulations):
    """A Gaussian process. Each simulation arrives as the list of its ranks' results."""
    points = np.array([ranks[0]["point"] for ranks in simulations])
    energies = np.array([ranks[0]["energy"] for ranks in simulations])
    inverse = np.linalg.inv(kernel(points[:, None], points) + 4e-6 * np.eye(len(points)))
    return points, inverse, inverse @ (energies - energies.mean()), energies.mean()


def predict(model, point):
    """The energy that the surrogate expects here, and how unsure it is."""
    points, inverse, weights, mean = model
    near = kernel(points, point)
    return float(mean + near @ weights), float(0.5 * np.sqrt(max(0, 1 - near @ inverse @ near)))


def most_promising(candidates, scores):
    chosen = []
    for point in candidates[np.argsort(scores)]:
        if len(chosen) < BATCH and all(np.linalg.norm(point - other) > 0.1 for other in chosen):
            chosen.append(point)
    return chosen


def search(ensemble, ranks):
    world, random = ensemble.options(ranks=ranks), np.random.default_rng(1)
    simulations, points = [], random.uniform(LOW, HIGH, (2 * BATCH, 2))
    for turn in range(1, ROUNDS + 1):
        for point in points:
            simulations.append(world.submit(simulate, point, seed=len(simulations)))
        # Futures as arguments are dependencies: the fit waits for the simulations, the predictions for the fit.
        model = ensemble.submit(fit, list(simulations))
        candidates = random.uniform(LOW, HIGH, (CANDIDATES, 2))
        predictions = [ensemble.submit(predict, model, point) for point in candidates]
        energies, doubts = np.transpose([prediction.result() for prediction in predictions])
        points, best = most_promising(candidates, energies - 2 * doubts), candidates[energies.argmin()]
        print(f"round {turn}: {len(simulations)} simulations, best guess {best.round(3)} at {energies.min():.4f}")
    simulations.append(world.submit(simulate, best, seed=len(simulations)))
    return [simulation.result() for simulation in simulations]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2, help="MPI ranks in each simulation")
    parser.add_argument("--hosts", type=int, default=1, help="check that each simulation spans at least this many")
    parser.add_argument("--workers", type=int, help="cores to use; by default the machine's, or the allocation's")
    options = parser.parse_args()

    with covey.Ensemble(options.workers) as ensemble:
        simulations = search(ensemble, options.ranks)

    worlds = [result["hosts"] for ranks in simulations for result in ranks]
    sizes, hosts = {len(world) for world in worlds}, {host for world in worlds for host in world}
    print(f"{len(simulations)} simulations and {ROUNDS * CANDIDATES} predictions")
    print("world sizes:", *sorted(sizes))
    print("hosts:", *sorted(hosts))
    assert sizes == {options.ranks}, "the ranks did not form one world"
    assert all(len(set(world)) >= options.hosts for world in worlds), "a simulation spanned too few hosts"

    point, energy = simulations[-1][0]["point"], simulations[-1][0]["energy"]
    print(f"found: a={point[0]:.3f} b={point[1]:.3f} energy={energy:.4f}")
    print(f"known: a={KNOWN_POINT[0]:.3f} b={KNOWN_POINT[1]:.3f} energy={KNOWN_ENERGY:.4f}")
    assert abs(energy - KNOWN_ENERGY) < 0.005 and np.allclose(point, KNOWN_POINT, atol=0.08), "they differ"
    print("they agree")


if __name__ == "__main__":
    main()
