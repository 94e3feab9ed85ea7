"""Measures what `resume=True` costs on empty tasks, and how quickly a driver that is run again gets through them.

Each figure is from a process of its own, and is the median of several. `calls` is the time until the last call has
returned, and `all` the time from before `Ensemble()` until the program has every result.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time

import covey


def nothing(x):
    return x


FORMS = {
    "submit": lambda ens, n: (future.result() for future in [ens.submit(nothing, x) for x in range(n)]),
    "map over a list": lambda ens, n: ens.map(nothing, list(range(n))),
    "map over a range": lambda ens, n: ens.map(nothing, range(n)),
    "submit with a list": lambda ens, n: (each.result()[0] for each in [ens.submit(nothing, [x]) for x in range(n)]),
}


def measure(form, count, folder, resume):
    start = time.perf_counter()
    with covey.Ensemble(dir=folder, resume=resume) as ens:
        opened = time.perf_counter()
        results = FORMS[form](ens, count)
        called = time.perf_counter()
        assert sum(results) == count * (count - 1) // 2
        return {"calls": called - opened, "all": time.perf_counter() - start}


def measure_apart(*arguments):
    return json.loads(subprocess.check_output([sys.executable, __file__, "--one", json.dumps(arguments)]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--one", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        print(json.dumps(measure(*json.loads(args.one))))
        return
    print("| Form | Plain, all | `resume=True`, all | Rate kept | `resume=True`, calls | Replay, calls | Replay, all |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    for form in FORMS:
        samples = []
        for _ in range(args.repeats):
            with tempfile.TemporaryDirectory() as home:
                ways = (f"{home}/plain", False), (f"{home}/resumed", True), (f"{home}/resumed", True)
                samples.append([measure_apart(form, args.tasks, *way) for way in ways])
        plain, first, again = (
            {key: statistics.median(each[key] for each in way) for key in way[0]} for way in zip(*samples, strict=True)
        )
        cells = [f"{plain['all']:.2f} s", f"{first['all']:.2f} s", f"{plain['all'] / first['all']:.0%}"]
        cells += [f"{seconds:.2f} s" for seconds in (first["calls"], again["calls"], again["all"])]
        print(f"| {form} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
