"""Run very many sleeping commands at the same moment, on one machine's tree. See docs/performance.md."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import psutil

COVEY = [sys.executable, "-m", "covey"]


def census(owner):
    """The sleepers that are alive, as the kernel lists them, and the memory of all other processes of the run."""
    sleepers = memory = 0
    for process in psutil.Process(owner).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if process.name() != "sleep":
                memory += process.memory_full_info().pss
            elif process.status() != psutil.STATUS_ZOMBIE:
                sleepers += 1
    return sleepers, memory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=16)
    parser.add_argument("--cores", type=int, default=1000, help="of each node; there is a task for each core")
    parser.add_argument("--seconds", type=int, default=90, help="that each task sleeps")
    args = parser.parse_args()
    count, pilot = args.nodes * args.cores, f"local:nodes={args.nodes},cores={args.cores}"

    def ask(folder, verb):
        printed = subprocess.run([*COVEY, verb, "--dir", folder, "--json"], capture_output=True).stdout
        return [json.loads(line) for line in printed.splitlines()]

    with tempfile.TemporaryDirectory() as folder:
        began, words = time.time(), ["--dir", folder, "--pilot", pilot, "--array", f"1-{count}"]
        with subprocess.Popen([*COVEY, "run", *words, "--", "sleep", str(args.seconds)]) as owner:
            alive = memory = 0
            while not alive and owner.poll() is None:
                time.sleep(2)
                if any(status["tasks"]["running"] == count for status in ask(folder, "status")):
                    while alive < count and time.time() < began + args.seconds:
                        alive, memory = census(owner.pid)
        ended, tasks = time.time(), ask(folder, "tasks")

    done = sum(task["state"] == "done" and task["attempts"] == 1 for task in tasks)
    ramp = max(task["start"] for task in tasks) - began
    together = min(task["end"] for task in tasks) - began - ramp
    print(f"{done:,} of {count:,} done at the first attempt; {alive:,} processes were counted alive together")
    print(
        f"the last started after {ramp:.1f} s ({count / ramp:,.0f} a second), {together:.1f} s before the first ended"
    )
    print(f"the run took {ended - began:.1f} s, and its own processes {memory / 2**20:,.0f} MiB")
    return int(not done == alive == count)


if __name__ == "__main__":
    sys.exit(main())
