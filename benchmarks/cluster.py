"""Measure covey on a Slurm cluster with four nodes, from its login node. See docs/performance.md.

On the test bed: python tests/cluster/testbed once python benchmarks/cluster.py
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

COVEY = [sys.executable, "-m", "covey"]
COMMANDS = 2000


def output_of(*words):
    return subprocess.run(words, stdout=subprocess.PIPE, text=True, check=True).stdout


def seconds_in_job(line):
    """The line's own time, without the wait for its allocation."""
    timed = f'began=$(date +%s.%N); {line} && echo "$began $(date +%s.%N)"'
    began, ended = output_of("salloc", "--quiet", "-N4", "--exclusive", "bash", "-c", timed).split()
    return float(ended) - float(began)


def steps():
    """Short commands, start-up and exit included, against a step for each on the same 16 CPUs."""
    ours = [seconds_in_job(f"{' '.join(COVEY)} run --array 1-{COMMANDS} -- /bin/true {{i}}") for _ in range(3)]
    step = "srun --quiet --exact --gres=none -N1 -n1 /bin/true"
    theirs, median = seconds_in_job(f"seq {COMMANDS} | xargs -P16 -n1 {step}"), sorted(ours)[1]
    print(f"{COMMANDS:,} commands: covey {median:.2f} s, a step each {theirs:.1f} s: {theirs / median:.1f}x")
    return theirs / median >= 10


def _walltime(flag):
    """Three minutes of work for four cores, in jobs of one minute."""
    folder, began = flag.strip("-"), time.monotonic()
    task = f"sleep 10; echo {{i}} $SLURM_JOB_ID >> {folder}.ends"
    spec = "slurm:nodes=2,cores=2,walltime=1m"
    output_of(*COVEY, "run", "--dir", folder, flag, spec, "--array", "1-72", "--shell", task)
    output_of(*COVEY, "wait", "--dir", folder)
    took = time.monotonic() - began
    tasks = [json.loads(line) for line in output_of(*COVEY, "tasks", "--dir", folder, "--json").splitlines()]
    ends = [line.split() for line in Path(f"{folder}.ends").read_text().splitlines()]
    once = sum(count == 1 for count in Counter(number for number, _ in ends).values())
    done, jobs = sum(task["state"] == "done" for task in tasks), {job for _, job in ends}
    deadline = time.monotonic() + 30
    while (left := output_of("squeue", "--me", "--noheader").splitlines()) and time.monotonic() < deadline:
        time.sleep(0.5)
    print(
        f"{flag}: {done} of 72 done and {once} ended once, in {len(jobs)} jobs and {took:.0f} s; {len(left)} jobs left"
    )
    return done == once == 72 and not left


ROWS = {"steps": steps, "pilots": lambda: _walltime("--pilot"), "chain": lambda: _walltime("--batch")}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)} (default: all)")
    names = parser.parse_args().rows or list(ROWS)
    if unknown := set(names) - set(ROWS):
        parser.error(f"no row is named {unknown.pop()}")
    with tempfile.TemporaryDirectory(dir=".") as folder:  # The nodes must see it.
        home = os.getcwd()
        os.chdir(folder)
        met = [ROWS[name]() for name in names]
        os.chdir(home)
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
