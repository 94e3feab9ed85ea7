"""Measures the rate of empty tasks that have their own software, beside plain ones in the same run.

Each kind has done its first task before the clock starts, and that task's time is shown by itself. The kinds then take
turns, and each ratio is the median over the rounds. It needs Apptainer, which `tests/cluster/testbed install` installs.
"""

import argparse
import statistics
import sys
import tempfile
import time
from concurrent.futures import wait
from contextlib import chdir
from pathlib import Path

import covey

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import software

TARGETS = {"submit": 0.8, "map": 0.8, "command": 0.9}
COUNTS = {"submit": 20_000, "map": 300_000, "command": 1_000}


def nothing(_):
    return None


def run_tasks(view, how, count):
    if how == "map":
        assert list(view.map(nothing, range(count))) == [None] * count
        return
    futures = [view.command(["true"]) if how == "command" else view.submit(nothing, each) for each in range(count)]
    wait(futures)
    assert not any(future.exception() for future in futures)


def seconds_for(view, how, count):
    began = time.perf_counter()
    run_tasks(view, how, count)
    return time.perf_counter() - began


def measure(how, kinds, rounds):
    """Print a row for each kind of software. Every kind has a run of its own, so that none takes another's workers."""
    count = COUNTS[how]
    ensembles = {name: covey.Ensemble() for name in kinds}
    views = {name: ensembles[name].options(**options) for name, options in kinds.items()}
    first = {name: seconds_for(view, how, 1) for name, view in views.items()}
    for view in views.values():
        run_tasks(view, how, count // 10)
    times = {name: [] for name in kinds}
    for number in range(rounds):
        for name in list(kinds)[:: -1 if number % 2 else 1]:
            times[name].append(seconds_for(views[name], how, count))
    for name, ensemble in ensembles.items():
        ensemble.shutdown()
        ratio = statistics.median(plain / own for plain, own in zip(times["plain"], times[name], strict=True))
        rate = count / statistics.median(times[name])
        verdict = "" if name == "plain" else "met" if ratio >= TARGETS[how] else "missed"
        print(f"| `{how}` | {name} | {rate:,.0f} | {ratio:.2f} | {verdict} | {first[name]:.2f} s |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ways", nargs="*", default=list(TARGETS), help="submit, map or command (default: all)")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        print("| Tasks | Software | Tasks a second | Of the plain rate | Target | First task |")
        print("| --- | --- | --- | --- | --- | --- |")
        for how in args.ways:
            kinds = {"plain": {}}
            if how == "command":
                module = [software.make_module("modules", "solver", "SOLVER", "loaded"), "module load solver"]
                kinds["`setup` with a module"] = {"setup": module}
                kinds["`setup` with limits and a umask"] = {"setup": "ulimit -s 16384; ulimit -c 0; umask 027"}
            else:
                kinds["`python`"] = {"python": software.make_venv(how, "1")}
                kinds["`container`"] = {"container": software.image(), "setup": software.apptainer_setup()}
            measure(how, kinds, args.rounds)


if __name__ == "__main__":
    main()
