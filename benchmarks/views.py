"""What it costs to look at a run of a million tasks: `views.py [--tasks N] [--commands]`.

The run is N calls of `submit`, each a no-op, on 2 workers. The calls are timed until the last has returned, which
is before their results are in. With --commands, an array of N `/bin/true` is looked at too. Each of those has journal
records of its own, so it is the slowest kind of run to read, and it takes about 8 minutes to make.
Every view is timed as a whole process, and its figure is the median of several that alternate with the others.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from statistics import median

import work

import covey

COVEY = [sys.executable, "-m", "covey"]
_REPEATS = 3


def submit(dir, count):
    with covey.Ensemble(2, dir=dir) as ensemble:
        start = time.perf_counter()
        futures = [ensemble.submit(work.noop) for _ in range(count)]
        seconds = time.perf_counter() - start
        assert all(future.result() is None for future in futures)
    return seconds


def run(*words):
    start = time.perf_counter()
    printed = subprocess.run([*COVEY, *words], capture_output=True, check=True).stdout
    return time.perf_counter() - start, printed


def measure(dir, count, submitting):
    assert json.loads(run("status", "--json", "--dir", dir)[1])["tasks"]["done"] == count
    times = defaultdict(list)
    for _ in range(_REPEATS):
        for words in ["report"], ["why", str(count // 2)], ["tasks", "--state", "failed"]:
            times[words[0]].append(run(*words, "--dir", dir)[0])
        for name in ("ten", dir) * 3:
            times[name].append(run("status", "--dir", name)[0])
    report, status, small = (median(times[key]) for key in ("report", dir, "ten"))
    size, ratio = os.path.getsize(f"{dir}/report.html") / 1e6, status / small
    rows = [
        ("report, size", f"{size:.3f} MB", "under 5 MB", size < 5),
        ("report, time", f"{report:.2f} s", f"under the {submitting:.2f} s of the `submit` calls", report < submitting),
        ("status", f"{status:.3f} s, {ratio:.2f} times", f"at most 3 times the {small:.3f} s of 10 tasks", ratio <= 3),
    ]
    for view, figure, target, met in rows:
        print(f"| {count:,} {dir} | {view} | {figure} | {target} | {'yes' if met else 'NO'} |")
    for view, key in ("why", "why"), ("tasks --state failed", "tasks"):
        print(f"| {count:,} {dir} | {view} | {median(times[key]):.2f} s | | |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", type=int, default=10**6)
    parser.add_argument("--commands", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        submit("ten", 10)
        submitting = submit("functions", options.tasks)
        print("| Run | View | Measured | Target | Met |\n| --- | --- | --- | --- | --- |")
        measure("functions", options.tasks, submitting)
        if options.commands:
            run("run", "-j2", "--dir", "commands", "--array", f"1-{options.tasks}", "--", "/bin/true")
            measure("commands", options.tasks, submitting)


if __name__ == "__main__":
    main()
