"""What it costs to look at a run of a million tasks: `views.py [--tasks N] [--long] [RUN ...]`.

docs/performance.md gives the method.
Each RUN is the directory of another run to look at, in which N tasks succeeded.
"""

import argparse
import heapq
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from statistics import median

import work

import covey
from covey.model.journal_records import Began, Clock, Ended, Finished, RunCounts, Submitted
from covey.model.nodes import Capacity
from covey.model.task_spec import Function, Submission, Template
from covey.store.journal import JournalWriter
from covey.store.run_directory import RunConfig, RunDir

COVEY = [sys.executable, "-m", "covey"]


def submit(dir, count):
    with covey.Ensemble(2, dir=dir) as ensemble:
        start = time.perf_counter()
        futures = [ensemble.submit(work.noop) for _ in range(count)]
        seconds = time.perf_counter() - start
        assert all(future.result() is None for future in futures)
    return seconds


def write_long_tasks(dir, count, nodes=100, cores=100):
    """The journals that tasks of 5 to 15 minutes would leave: three records for each, nearly all in frames apart."""
    run, draw, start, ends = RunDir.create(dir, RunConfig()), random.Random(1), time.time(), []

    def write(name, first, events):
        writer = JournalWriter(run / f"journal/{name}.1")
        writer.append(first)
        for at, record in sorted(events, key=lambda event: event[0]):
            writer.append(Clock(at))
            writer.append(record)
            writer.flush()
        writer.finish_index()

    for node in range(nodes):
        free, events = [start] * cores, []
        for id in range(1 + node * count // nodes, 1 + (node + 1) * count // nodes):
            began, end = free[0], free[0] + draw.uniform(300, 900)
            heapq.heapreplace(free, end)
            finished = Finished(id, 0, 1, began, [end], usage=[(end - began, 10**8)])
            events += [(began, Began(id, 0, 1, began)), (end, finished)]
            ends.append((end, Ended(id, id + 1, 0)))
        write(f"n{node}", Clock(start, Capacity(cores)), events)
    submitted = Submitted(1, 0, [Submission(Template(Function(b"", "long")), count, index=(0, 1))])
    write("root", Clock(start), [(start, submitted), *ends])
    run.publish(0, RunCounts("done", done=count), [])


def run(*arguments):
    start = time.perf_counter()
    printed = subprocess.run([*COVEY, *arguments], capture_output=True, check=True).stdout
    return time.perf_counter() - start, printed


def measure(dir, count, submitting, repeats=3):
    assert json.loads(run("status", "--json", "--dir", dir)[1])["tasks"]["done"] == count
    times = defaultdict(list)
    for _ in range(repeats):
        for arguments in ["report"], ["why", str(count // 2)], ["tasks", "--state", "failed"]:
            times[arguments[0]].append(run(*arguments, "--dir", dir)[0])
        for name in ("ten", dir) * 3:
            times[name].append(run("status", "--dir", name)[0])
    report, status, small = (median(times[key]) for key in ("report", dir, "ten"))
    size, ratio = os.path.getsize(f"{dir}/report.html") / 1e6, status / small
    label = f"{count:,}, {os.path.basename(dir)}"
    rows = [
        ("report, size", f"{size:.3f} MB", "under 5 MB", size < 5),
        ("report, time", f"{report:.2f} s", f"under the {submitting:.2f} s of the `submit` calls", report < submitting),
        ("status", f"{status:.3f} s, {ratio:.2f} times", f"at most 3 times the {small:.3f} s of 10 tasks", ratio <= 3),
    ]
    for view, figure, target, met in rows:
        print(f"| {label} | {view} | {figure} | {target} | {'yes' if met else 'NO'} |")
    for view, key in ("why", "why"), ("tasks --state failed", "tasks"):
        print(f"| {label} | {view} | {median(times[key]):.2f} s | | |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", type=int, default=10**6)
    parser.add_argument("--long", action="store_true", help="also journals that are written to stand for long tasks")
    parser.add_argument("runs", nargs="*", metavar="RUN", type=os.path.abspath)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        submit("ten", 10)
        submitting = submit("functions", options.tasks)
        print("| Run | View | Measured | Target | Met |\n| --- | --- | --- | --- | --- |")
        measure("functions", options.tasks, submitting)
        for dir in options.runs:
            measure(dir, options.tasks, submitting)
        if options.long:
            write_long_tasks("long", options.tasks)
            measure("long", options.tasks, submitting, repeats=1)


if __name__ == "__main__":
    main()
