"""A short run of benchmarks/chaos.py, which kills and pauses a run's processes at random."""

import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "benchmarks/chaos.py"


def test_a_short_chaos_run(workdir, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(workdir))
    argv = [sys.executable, SCRIPT, "--tasks", "4000", "--jobs", "0", "--blows", "10"]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 0 and "all 4,000 tasks ended once" in done.stdout, done.stderr


def test_a_short_chaos_run_of_slurm_jobs(workdir, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(workdir))
    argv = [sys.executable, SCRIPT, "--tasks", "0", "--jobs", "16", "--blows", "6"]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 0 and "all 16 jobs ended once" in done.stdout, done.stderr
