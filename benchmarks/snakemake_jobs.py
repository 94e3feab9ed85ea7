"""Times one Snakemake workflow of short jobs on Slurm directly, and through `covey sbatch` in one allocation.

Run it on the test bed, after `make .venv/has-tools`: `tests/cluster/testbed once python benchmarks/snakemake_jobs.py`.
docs/performance.md gives the method.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

COVEY = [sys.executable, "-m", "covey"]
SNAKEFILE = """
localrules: all

rule all:
    input: expand("out/{n}", n=range(JOBS))

rule short:
    output: "out/{n}"
    resources: mem_mb=500, runtime=10
    shell: "echo {wildcards.n} >{output}"
"""


def output(*argv: str) -> str:
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def time_workflow(argv: list[str], jobs: int) -> float:
    """Return the seconds until the command has ended and the queue is empty."""
    Path("Snakefile").write_text(SNAKEFILE.replace("JOBS", str(jobs)))
    start = time.monotonic()
    output(*argv)
    while output("squeue", "--noheader"):
        time.sleep(0.25)
    seconds = time.monotonic() - start
    assert all(Path(f"out/{n}").read_text() == f"{n}\n" for n in range(jobs))
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--poll", type=int, help="seconds between Snakemake's checks, in place of its default of 40")
    options = parser.parse_args()
    snakemake = [f"{sys.prefix}/tools/bin/snakemake", "--executor=slurm", f"--jobs={options.jobs}"]
    if options.poll:
        flags = ("--slurm-init-seconds-before-status-checks", "--seconds-between-status-checks")
        snakemake += [f"{flag}={options.poll}" for flag in flags]
    through_covey = shlex.join([*COVEY, "sbatch", "--dir=run", "--driver-status", "--shell", shlex.join(snakemake)])

    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        slurm = time_workflow(snakemake, options.jobs)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        covey = time_workflow(
            ["sbatch", "-N4", "--exclusive", "--mem=0", "--gres=gpu:2", "--wrap", through_covey], options.jobs
        )
        cpu = sum(json.loads(line)["cpu"] or 0 for line in output(*COVEY, "tasks", "--dir=run", "--json").splitlines())
    cores = len(os.sched_getaffinity(0))
    print(f"| Jobs | Slurm | covey | Slurm / covey | CPU time of a job | That of all jobs, over {cores} cores |")
    print("| --- | --- | --- | --- | --- | --- |")
    times = f"{slurm:.0f} s | {covey:.0f} s | {slurm / covey:.2f} | {cpu / options.jobs:.2f} s | {cpu / cores:.0f} s"
    print(f"| {options.jobs:,} | {times} |")


if __name__ == "__main__":
    main()
