"""What it costs to look up one task after very many: `history.py [--tasks N] [--long N] [--keep DIR]`.

docs/performance.md gives the method.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from statistics import median

from views import COVEY, write_long_tasks

import covey
from covey.store.run_directory import RunDir

CHUNK = 100_000
FEW = 1000

# A process begins with its parent's peak memory, so a small one starts each command and reports on it.
METER = """
import os, sys
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet), 0)
print(status, usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""


def peak_of_root(ensemble):
    _, root = RunDir(ensemble.dir).live_root()
    with open(f"/proc/{root.process.pid}/status") as file:
        return next(int(line.split()[1]) for line in file if line.startswith("VmHWM")) / 1024


def make_run(dir, count):
    """Run so many functions, each with an argument and a result. The one in the middle is a command that prints."""
    peaks = []
    with covey.Ensemble(2, dir=dir) as ensemble:
        for size in (count // 2 - 1, None, count - count // 2):
            if size is None:
                ensemble.command("echo here").result()
                continue
            for first in range(0, size, CHUNK):
                numbers = list(range(first, min(size, first + CHUNK)))
                assert sum(ensemble.map(abs, numbers)) == sum(numbers)
                peaks.append(peak_of_root(ensemble))
    tenth = peaks[len(peaks) // 10]
    print(f"The root's peak memory: {tenth:.0f} MB after a tenth of {count:,} tasks, and {peaks[-1]:.0f} MB after all.")


def measure(argv, repeats=5):
    costs = []
    for _ in range(repeats):
        done = subprocess.run([sys.executable, "-S", "-c", METER, *argv], capture_output=True, text=True, check=True)
        status, seconds, kibibytes = done.stdout.split()
        assert status == "0", done.stderr
        costs.append((float(seconds), int(kibibytes) / 1024))
    return f"{median(seconds for seconds, _ in costs):.2f} s, {max(peak for _, peak in costs):.0f} MB"


def look_ups(dir, id):
    result = f"import covey; covey.results({dir!r})[{id - 1}].result()"
    yield "`covey.results(dir)[id]`", [sys.executable, "-c", result]
    for word in ("logs", "why", "tasks"):
        yield f"`covey {word} ID`", [*COVEY, word, str(id), "--dir", dir]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", type=int, default=10**7)
    parser.add_argument("--long", type=int, default=10**6, help="tasks in the journals that stand for long ones")
    parser.add_argument("--keep", metavar="DIR", help="make the runs here, or use those that are here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.makedirs(options.keep or folder, exist_ok=True)
        os.chdir(options.keep or folder)
        runs = {"few": FEW, "many": options.tasks, "long": options.long}
        for dir, count in runs.items():
            if not os.path.exists(dir):
                (write_long_tasks if dir == "long" else make_run)(dir, count)
        print(f"| | {FEW:,} tasks | {options.tasks:,} tasks | {options.long:,} long tasks |\n| --- | --- | --- | --- |")
        for row in zip(*(look_ups(dir, count // 2) for dir, count in runs.items()), strict=True):
            print(f"| {row[0][0]} | {' | '.join(measure(argv) for _, argv in row)} |", flush=True)
        for words in (["tasks", "--state", "failed"], ["report"]):
            costs = (measure([*COVEY, *words, "--dir", dir], repeats=3) for dir in runs)
            print(f"| `covey {' '.join(words)}` | {' | '.join(costs)} |", flush=True)


if __name__ == "__main__":
    main()
