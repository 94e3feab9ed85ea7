"""Count with strace the file-system calls of a node of one core and of one of 64. See docs/performance.md."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

TARGET = 1.5
_CALLS = "%file,%fstat,read,pread64,write,pwrite64,getdents64,fsync,fdatasync"
_NODES_OWN = ("/proc", "/dev", "/sys", "/memfd:", "/etc/", "/run/")  # No cluster shares these.
_PATH = re.compile(r'\((?:AT_FDCWD<[^>]*>, )?(?:\d+<(/[^>]*)>|"([^"]*)")')

_MODULE = """\
import time
{imports}

def nap(seconds):
    time.sleep(seconds)
"""

_PROGRAM = """\
import sys, covey, science
cores = int(sys.argv[1])
with covey.Ensemble(dir="run", pilots=[f"local:cores={{cores}}"], depth=1) as ensemble:
    for future in [{task} for _ in range(cores)]:
        future.result()
"""

CASES = {
    "functions of the user's module": ("", "ensemble.submit(science.nap, {seconds})"),
    "the same, with NumPy": ("import numpy", "ensemble.submit(science.nap, {seconds})"),
    "commands": ("", "ensemble.command(['/bin/sleep', '{seconds}'])"),
}


def calls_by_process(folder):
    """Return the traced lines of each process or thread, and the ids of those that each has started."""
    lines = {int(path.suffix[1:]): path.read_text().splitlines() for path in folder.glob("trace.*")}
    started = re.compile(r"^(?:clone3?|v?fork)\(.* = (\d+)$")
    return lines, {pid: [int(m[1]) for m in map(started.match, own) if m] for pid, own in lines.items()}


def count(imports, task, cores, seconds):
    """Return how often the launcher and all that it starts touch each path. A task's own program is left out."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "science.py").write_text(_MODULE.format(imports=imports))
        (folder / "main.py").write_text(_PROGRAM.format(task=task.format(seconds=seconds)))
        trace = ["strace", "-ffy", "--seccomp-bpf", "-s", "200", "-o", "trace", "-e", f"trace={_CALLS},%process"]
        env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
        subprocess.run([*trace, sys.executable, "main.py", str(cores)], cwd=folder, env=env, check=True)
        lines, children = calls_by_process(folder)
    family = [pid for pid, own in lines.items() if any("execve(" in each and "node.main" in each for each in own)]
    paths = Counter()
    for pid in family:  # The list grows while it is walked.
        family += children[pid]
        for line in lines[pid]:
            if line.startswith('execve("/bin/sleep"'):
                break
            if found := _PATH.match(line, line.find("(")):
                paths[found[1] or found[2]] += 1
    return Counter({path: calls for path, calls in paths.items() if path and not path.startswith(_NODES_OWN)})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cores", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=4, help="of each task; long enough for all workers to start")
    parser.add_argument("--paths", action="store_true", help="also list the paths whose calls grow most")
    args = parser.parse_args()
    print(f"| Tasks | 1 core | {args.cores} cores | Ratio | Distinct paths |\n|{' --- |' * 5}")
    worst = 0
    for name, case in CASES.items():
        one, many = (count(*case, cores, args.seconds) for cores in (1, args.cores))
        worst = max(worst, many.total() / one.total())
        print(
            f"| {name} | {one.total():,} | {many.total():,} | {many.total() / one.total():.2f} | {len(many)} |",
            flush=True,
        )
        if args.paths:
            print(*(f"{calls:6} {path}" for path, calls in (many - one).most_common(25)), sep="\n")
    return 0 if worst <= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
