"""Times the same job scripts under Slurm and under `covey sbatch`.

Run it on the test bed: `tests/cluster/testbed once python benchmarks/sbatch.py`.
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


def output(*argv: str) -> str:
    return subprocess.run(argv, check=True, capture_output=True, text=True).stdout


def wait_for_empty_queue() -> None:
    while output("squeue", "--noheader"):
        time.sleep(0.25)


def time_array(under_covey: bool, count: int = 1000) -> float:
    """Return the seconds from submitting a job array until its last element has ended."""
    sbatch = COVEY if under_covey else ["sbatch"]
    start = time.monotonic()
    output(*sbatch, f"--array=1-{count}", "job.sh")
    if not under_covey:
        wait_for_empty_queue()
    seconds = time.monotonic() - start
    assert all(Path(f"{n}.out").read_text() == f"{n}\n" for n in range(1, count + 1))
    return seconds


def time_loop(under_covey: bool) -> float:
    """Return the seconds that 200 calls of sbatch take in a shell loop."""
    shell = [*COVEY, "--shell"] if under_covey else ["sh", "-c"]
    start, end = map(float, output(*shell, LOOP).split())
    wait_for_empty_queue()
    return end - start


def in_new_directory(measure: Callable[..., float], **arguments: int) -> float:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        Path("job.sh").write_text(SCRIPT)
        return measure(**arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    print(f"{os.cpu_count()} cores\n\n| | Slurm | covey | covey / Slurm |\n| --- | --- | --- | --- |")
    for title, measure in ("An array of 1,000", time_array), ("200 calls of `sbatch`", time_loop):
        slurm_seconds, covey_seconds = [], []
        for _ in range(repeats):
            slurm_seconds.append(in_new_directory(measure, under_covey=False))
            covey_seconds.append(in_new_directory(measure, under_covey=True))
        slurm, covey = median(slurm_seconds), median(covey_seconds)
        print(f"| {title} | {slurm:.1f} s | {covey:.2f} s | {covey / slurm:.3f} |", flush=True)
    seconds = in_new_directory(time_array, under_covey=True, count=100_000)
    print(f"| An array of 100,000 | refused | {seconds:.0f} s | |")


if __name__ == "__main__":
    main()
