"""The campaign that soak.py disturbs, and the serial computation that says what it must find.

Some walkers take steps until the time is up. A step is a handful of tasks, on sites that take turns. Their results make
the number from which the next step starts, so one wrong result spoils all that follow. The tasks mostly sleep.
"""

import hashlib
import os
import socket
import sys
import time
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import dataclass
from pathlib import Path

import numpy

import covey

WALKERS = 3
PAUSE = 3.0  # Most tasks sleep for so many seconds, so that kills find them running.
CELLS = 1 << 17  # A grid has 1 MiB.
ITEMS = 40  # A step has a map over so many.
KEEP_EVERY, PUT_EVERY, RANKS_EVERY, CHECKPOINT_EVERY = 8, 5, 6, 7
RETRIES = 50  # A killed worker is a crash, which costs a retry.
LONG_LIVED = 4  # These are the instances of the actors, and the service.

OWN_SITES = ("local", "slurm", "ssh", "sge")
TICKET_SITES = ("volunteer", "condor")
FILE_SITES = ("local", "volunteer", "slurm", "condor", "sge")  # The SSH host lacks the working directory.
RANKS = (
    {"site": "slurm", "ranks": 3, "cores": 2},  # No one node holds these.
    {"site": "local", "ranks": 2},
    {"site": "sge", "ranks": 2, "mpi": "none"},
)
FLAVOURS = (5, 1, 1, 3)  # This is what each kind of software in `Campaign` gives its task.


def in_turn(choices, number):
    return choices[number % len(choices)]


def mix(*numbers):
    return int.from_bytes(hashlib.sha256(repr(numbers).encode()).digest()[:4])


def weights_of(seed):
    return numpy.arange(CELLS, dtype=numpy.uint64) * numpy.uint64(seed) | numpy.uint64(1)


def serial_walk(walker):
    """Yield the result of each of a walker's steps, and its number of tasks. No task's code is used."""
    seed, grid, text = walker, weights_of(walker), f"{walker}\n"
    for step in range(sys.maxsize):
        turn = walker + step
        if step % PUT_EVERY == 0:
            weights = weights_of(seed)
        grid = numpy.roll(grid, 1) * weights + numpy.uint64(seed)
        text = hashlib.sha256(text.encode()).hexdigest() + "  -\n"
        has_ranks = turn % RANKS_EVERY == 0
        parts = [
            (int(grid.sum()), [mix(seed, item) for item in range(16)]),
            seed * 3,
            seed * in_turn(FLAVOURS, turn),
            int(grid.max()),
            mix(seed, "copies"),
            sum(mix(seed, item) for item in range(ITEMS)),
            [seed + rank for rank in range(in_turn(RANKS, turn // RANKS_EVERY)["ranks"])] if has_ranks else None,
        ]
        seed = mix(mix(text, *parts), -1)
        yield seed, 8 + ITEMS + has_ranks + (step % (2 * PUT_EVERY) == PUT_EVERY)


class Scorer:
    def __init__(self):
        Path("/proc/self/comm").write_text("soak-actor")  # By this, soak.py tells it from the other workers.

    @covey.batched(size=8)
    def score(self, pairs):
        time.sleep(0.02)
        return [mix(*pair) for pair in pairs]


class Adder:
    def __init__(self):
        Path("/proc/self/comm").write_text("soak-actor")

    def add_up(self, grid):
        return int(grid.sum())


def advance(grid, weights, seed):
    time.sleep(PAUSE)
    return numpy.roll(grid, 1) * weights + numpy.uint64(seed)


def consult(adder, scorer, grid, seed):
    total = adder.add_up(grid)
    scores = [scorer.score((seed, item)) for item in range(16)]
    time.sleep(PAUSE)
    return total.result(), [score.result() for score in scores]


def ask_redis(address, seed):
    host, port = address.split(":")
    with socket.create_connection((host, int(port)), timeout=5) as line, line.makefile() as answers:
        time.sleep(PAUSE)
        line.sendall(f"SET {seed} {seed}\r\nINCRBY {seed} {2 * seed}\r\nDEL {seed}\r\n".encode())
        answers.readline()
        return int(answers.readline().removeprefix(":"))


def season(seed):
    time.sleep(PAUSE)
    if "FLAVOUR" in os.environ:
        return seed * int(os.environ["FLAVOUR"])
    import flavour

    return seed * int(flavour.VERSION)


def largest(grid):
    time.sleep(PAUSE)
    return int(grid.max())


def slow_mix(*numbers):
    time.sleep(PAUSE)
    return mix(*numbers)


def meet(seed):
    time.sleep(PAUSE)
    world = covey.current().comm
    if world is None:
        return seed + int(os.environ["RANK"])
    return world.bcast(seed if world.rank == 0 else None) + world.rank


def combine(submitted_at, command, *parts):
    """Only the task's key can match this call after a restart, since its first argument differs."""
    return mix(command.stdout, *parts)


@dataclass
class Walker:
    number: int
    seed: int
    grid: object
    step: int = 0
    weights: object = None
    outcome: object = None


class Campaign:
    def __init__(self, ens, environment, image, apptainer_setup):
        self._ens = ens
        self._tasks = tasks = ens.options(retries=RETRIES)
        self._scorer = tasks.options(site="sge").actor(Scorer, count=2)
        self._adder = tasks.options(site="slurm").actor(Adder)
        self._redis = tasks.options(site="ssh").service("exec redis-server --port {port} --protected-mode no --save ''")
        self._software = (
            (tasks.options(setup="export FLAVOUR=5"), (*OWN_SITES, *TICKET_SITES)),
            # Batch jobs run as a user who may be unable to read the Python behind these two.
            (tasks.options(python=environment), ("local", "ssh")),
            (tasks.options(conda=environment), ("ssh", "local")),
            (tasks.options(container=image, setup=apptainer_setup), OWN_SITES),
        )

    def run(self, end):
        """Step each walker as soon as its last step has ended, and return them all once the time is up."""
        walkers = self._ens.restored or [self._new_walker(number) for number in range(WALKERS)]
        while active := {walker.outcome: walker for walker in walkers if walker.outcome}:
            for outcome in wait(active, return_when=FIRST_COMPLETED).done:
                walker = active[outcome]
                self._finish_step(walker)
                # A step that an earlier driver has begun must be asked for again, or its tasks would be cancelled.
                begun = Path(f"files/{walker.number}-{walker.step}.begun")
                if time.time() < end or begun.exists():
                    begun.touch()
                    self._start_step(walker)
                if sum(each.step for each in walkers) % CHECKPOINT_EVERY == 0:
                    self._ens.checkpoint(walkers)
        return walkers

    def _new_walker(self, number):
        Path(f"files/{number}-0").write_text(f"{number}\n")
        walker = Walker(number, number, weights_of(number))
        self._start_step(walker)
        return walker

    def _finish_step(self, walker):
        walker.seed = self._scorer.score((walker.outcome.result(), -1)).result()
        with open("answers", "a") as file:
            print(walker.number, walker.step, walker.seed, file=file)
        walker.step += 1
        walker.outcome = None

    def _start_step(self, walker):
        tasks, seed, step = self._tasks, walker.seed, walker.step
        turn = walker.number + step

        def on(sites, shift=0, **options):
            return tasks.options(site=in_turn(sites, turn + shift), **options)

        if step % (2 * PUT_EVERY) == 0:
            walker.weights = tasks.put(weights_of(seed))
        elif step % PUT_EVERY == 0:
            walker.weights = tasks.put(on(OWN_SITES, 3, keep=False).submit(weights_of, seed))
        grid = on(OWN_SITES, keep=turn % KEEP_EVERY == step // KEEP_EVERY % KEEP_EVERY)
        walker.grid = grid.submit(advance, walker.grid, walker.weights, seed)

        source, target = (f"files/{walker.number}-{each}" for each in (step, step + 1))
        line = f"sleep {PAUSE}; sha256sum <{source} | tee {target}"
        software, sites = in_turn(self._software, turn)
        ranks = tasks.options(**in_turn(RANKS, turn // RANKS_EVERY))
        parts = [
            on(FILE_SITES, inputs=[source], outputs=[target]).command(line),
            on(OWN_SITES, step // 4).submit(consult, self._adder, self._scorer, walker.grid, seed),
            on(OWN_SITES, 2).submit(ask_redis, self._redis, seed),
            software.options(site=in_turn(sites, turn // len(FLAVOURS))).submit(season, seed),
            on(TICKET_SITES, step // 2).submit(largest, walker.grid),
            tasks.options(replicas=3, quorum=2).submit(slow_mix, seed, "copies"),
            sum(tasks.map(mix, [seed] * ITEMS, range(ITEMS))),
            ranks.submit(meet, seed) if turn % RANKS_EVERY == 0 else None,
        ]
        keyed = on(OWN_SITES, 1, key=f"step-{walker.number}-{step}")
        walker.outcome = keyed.submit(combine, time.time(), *parts)


def main():
    end, environment, image, *apptainer_setup = sys.argv[1:]
    with covey.Ensemble() as ens:
        for walker in Campaign(ens, environment, image, apptainer_setup).run(float(end)):
            print(walker.number, walker.step, walker.seed)


if __name__ == "__main__":
    main()
