"""Job scripts under Slurm and under `covey sbatch`: `tests/cluster/testbed once python benchmarks/sbatch.py`.

docs/performance.md gives the method.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from statistics import median

COVEY = [sys.executable, "-m", "covey", "sbatch"]
SCRIPT = "#!/bin/sh\n#SBATCH --time=1 --output=%a.out\necho $SLURM_ARRAY_TASK_ID\n"
LOOP = "date +%s.%N; for n in $(seq 200); do sbatch job.sh >/dev/null || exit; done; date +%s.%N"


def output(*words: str) -> str:
    return subprocess.run(words, check=True, capture_output=True, text=True).stdout


def drain() -> None:
    while output("squeue", "--noheader"):
        time.sleep(0.25)


def array(under_covey: bool, count: int = 1000) -> float:
    start = time.monotonic()
    output(*COVEY if under_covey else ["sbatch"], f"--array=1-{count}", "job.sh")
    if not under_covey:
        drain()
    seconds = time.monotonic() - start
    assert all(Path(f"{n}.out").read_text() == f"{n}\n" for n in range(1, count + 1))
    return seconds


def loop(under_covey: bool) -> float:
    start, end = map(float, output(*[*COVEY, "--shell"] if under_covey else ["sh", "-c"], LOOP).split())
    drain()
    return end - start


def afresh(measure: Callable[[], float]) -> float:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        Path("job.sh").write_text(SCRIPT)
        return measure()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    print(f"{os.cpu_count()} cores\n\n| | Slurm | covey | covey / Slurm |\n| --- | --- | --- | --- |")
    for title, measure in ("An array of 1,000", array), ("200 calls of `sbatch`", loop):
        rounds = [[afresh(lambda: measure(side)) for side in (False, True)] for _ in range(repeats)]  # noqa: B023
        slurm, covey = map(median, zip(*rounds, strict=True))
        print(f"| {title} | {slurm:.1f} s | {covey:.2f} s | {covey / slurm:.3f} |", flush=True)
    print(f"| An array of 100,000 | refused | {afresh(lambda: array(True, 100_000)):.0f} s | |")


if __name__ == "__main__":
    main()
