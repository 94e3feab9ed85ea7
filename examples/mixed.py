"""A small campaign of unlike tasks on four pretend nodes, to try `covey status --watch`, `why` and `report` on.

The tasks mostly sleep, so it takes about 40 seconds on any machine. Some of them fail on purpose.
"""

import argparse
import random
import time

import numpy as np

import covey


def prepare(seconds):
    time.sleep(seconds)
    return np.random.default_rng(0).normal(size=(200, 8))


def simulate(table, seconds):
    time.sleep(seconds)
    return covey.current().comm.allreduce(float(table.sum()))


def train(results, seconds):
    time.sleep(seconds)
    return np.ones((3000, 3000)).mean() * len(results)


def score(model, number, seconds):
    time.sleep(seconds)
    if number % 150 == 77:
        raise ValueError(f"candidate {number} has a negative mass")
    return model * number


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dir", default="campaign")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every duration")
    options = parser.parse_args()
    draw = random.Random(1)

    def about(seconds, spread=0.3):
        return round(options.scale * seconds * draw.lognormvariate(0, spread), 3)

    with covey.Ensemble(dir=options.dir, pilots=["local:nodes=4,cores=4,gpus=1"]) as ens:
        table = ens.submit(prepare, about(1))
        simulations = [ens.options(ranks=2).submit(simulate, table, about(3)) for _ in range(16)]
        for number in range(40):
            line = f"sleep {about(1)}; test {number} != 31 || {{ echo 'frame-{number}.xyz: cut short' >&2; exit 3; }}"
            ens.options(name="convert", retries=1, after=[table]).command(line)
        models = [ens.options(gpus=1, cores=4, memory="2G").submit(train, simulations, about(4)) for _ in range(4)]
        for number in range(400):
            ens.submit(score, models[number % 4], number, about(0.2, 0.6))
        for number in range(30):
            ens.options(name="relax", after=models).command(["sleep", about(12 if number > 26 else 1.5, 0.1)])


if __name__ == "__main__":
    main()
