"""Groups on real processes. docs/groups.md has the methods and figures.

sieve   examples/groups/sieve.py with 1, 2 and 3 replicas, while its hosts are killed and paused at random
calls   a put and a get, against a task's round trip
spare   how soon work goes on after a loss, with a hot spare and without
"""

import argparse
import os
import random
import runpy
import signal
import tempfile
import time
from collections import Counter
from concurrent.futures import wait
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

import covey
from covey.model.journal_records import CopyPlaced
from covey.store.journal import JournalReader
from covey.store.run_directory import RunDir

EXAMPLES = Path(__file__).parents[1] / "examples/groups"
PRIMES = 5_761_455
HOSTS, BLOWS = 8, 8


def strike(run, rng, number):
    """Signal a launcher and all that it runs, and give those processes."""
    launcher = psutil.Process(run.latest(f"n{rng.randint(1, HOSTS)}")[1].process.pid)
    family = [launcher, *launcher.children(recursive=True)]
    send(family, number)
    return family


def send(family, number):
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def count_copies(run):
    return len(
        {
            r.copy
            for _, records in JournalReader(run / "journal/root.1").advance()
            for r in records
            if type(r) is CopyPlaced
        }
    )


def sieve(replicas, seed):
    function, rng, dealt = runpy.run_path(EXAMPLES / "sieve.py")["sieve"], random.Random(seed), Counter()
    with covey.Ensemble(pilots=[f"local:nodes={HOSTS},cores=12"], dir=f"sieve{replicas}") as ens:
        run, began = RunDir(ens.dir), time.monotonic()
        future = ens.options(replicas=replicas).group(function, 32, 10**8)
        while not future.running() or b"saved" not in Path(run / "journal/root.1").read_bytes():
            time.sleep(0.02)
        while dealt.total() < BLOWS and not future.done():
            with suppress(psutil.NoSuchProcess):
                number = signal.SIGSTOP if dealt.total() % 3 == 1 else signal.SIGKILL
                family = strike(run, rng, number)
                dealt[number] += 1
                wait([future], rng.uniform(0.1, 0.5) if number == signal.SIGKILL else rng.uniform(0.3, 1.5))
                send(family, signal.SIGCONT)
        count = future.result()[0]
    assert count == PRIMES, count
    print(
        f"{replicas} replicas: {count:,} primes in {time.monotonic() - began:.1f} s, with "
        f"{dealt[signal.SIGKILL]} hosts killed and {dealt[signal.SIGSTOP]} paused; {count_copies(run)} copies in all"
    )


def timed(action, count):
    seconds = []
    for _ in range(count):
        began = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - began)
    return median(seconds)


def calls():
    def pairs(space):
        return timed(lambda: (space.put("tag", 1), space.get("tag")), 2000)

    for depth in (0, 1):
        with covey.Ensemble(2, depth=depth) as ens:
            rounds = [(timed(lambda: ens.submit(int).result(), 2000), *ens.group(pairs, 1).result()) for _ in range(5)]
        trip, pair = map(median, zip(*rounds, strict=True))
        print(
            f"depth {depth}: put and get {pair * 1e3:.3f} ms, round trip {trip * 1e3:.3f} ms, {pair / trip:.2f} trips"
        )


def replacement(spares, folder):
    """From the moment that a worker has died, which its launcher sees at once, to the successor's first step."""

    def work(space):
        import openmm.app  # noqa: F401  (the set-up of a real program)

        (folder / f"warm{os.getpid()}").touch()
        if space.restored:
            return time.monotonic()
        space.checkpoint(True)
        (folder / f"saved{os.getpid()}").touch()
        signal.pause()

    folder.mkdir()
    with covey.Ensemble(pilots=["local:nodes=2,cores=1"]) as ens:
        future = ens.options(spares=spares).group(work, 1)
        while len(os.listdir(folder)) < 2 + spares:
            time.sleep(0.01)
        time.sleep(0.5)
        victim = psutil.Process(int(next(folder.glob("saved*")).name[5:]))
        victim.kill()
        died = time.monotonic()
        return future.result()[0] - died


def spare():
    rounds = [[replacement(spares, Path(f"{n}-{spares}").absolute()) for spares in (1, 0)] for n in range(5)]
    hot, cold = map(median, zip(*rounds, strict=True))
    print(f"hot spare {hot * 1e3:.0f} ms, cold replacement {cold * 1e3:.0f} ms, ratio {hot / cold:.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["sieve", "calls", "spare"])
    parser.add_argument("--replicas", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="covey-groups-") as folder:
        os.chdir(folder)
        for replicas in args.replicas if args.what == "sieve" else ():
            sieve(replicas, args.seed + replicas)
        if args.what != "sieve":
            globals()[args.what]()


if __name__ == "__main__":
    main()
