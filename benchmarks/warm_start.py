"""Measures how soon every worker of a script that imports torch gives its first result, and in how much memory.

Each task waits until all have started, so each has a worker of its own. The time runs from before `Ensemble()`, when
the script has imported torch. The memory is the proportional set size of the run's processes, the script's included.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

SCRIPT = """
import json, os, sys, time
began_script = time.perf_counter()
import psutil, torch
import covey

WORKERS = int(sys.argv[1])

def first_task(number):
    total = torch.ones(3).sum().item()
    open(f"started/{number}", "w").close()
    while len(os.listdir("started")) < WORKERS:
        time.sleep(0.01)
    return os.getpid(), total

os.mkdir("started")
began = time.perf_counter()
with covey.Ensemble(WORKERS) as ens:
    results = [future.result() for future in [ens.submit(first_task, number) for number in range(WORKERS)]]
    ended = time.perf_counter()
    assert len(set(results)) == WORKERS and {total for _, total in results} == {3}
    mark = os.environ["WARM_START_MARK"]
    processes = [each for each in psutil.process_iter(["environ"]) if mark in (each.info["environ"] or {}).values()]
    assert {pid for pid, _ in results} <= {each.pid for each in processes}
    memory = sum(each.memory_full_info().pss for each in processes)
print(json.dumps({"seconds": ended - began, "seconds from the start": ended - began_script, "MB": memory / 1e6}))
"""


def measure(python, workers):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "script.py").write_text(SCRIPT)
        env = os.environ | {"WARM_START_MARK": os.urandom(8).hex()}
        return json.loads(subprocess.check_output([python, "script.py", str(workers)], cwd=folder, env=env))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the interpreter of another installation of covey, which needs torch and psutil")
    parser.add_argument("--workers", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    sides = sys.executable, os.path.abspath(options.python)
    runs = [[measure(python, options.workers) for python in sides] for _ in range(options.repeats)]
    print("| | this checkout | the other | ratio |\n| --- | --- | --- | --- |")
    for figure in runs[0][0]:
        ours, theirs = (statistics.median(run[side][figure] for run in runs) for side in (0, 1))
        print(f"| {figure} | {ours:,.1f} | {theirs:,.1f} | {theirs / ours:.1f} |")


if __name__ == "__main__":
    main()
