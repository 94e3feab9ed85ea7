import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_sieve_counts_right_while_hosts_are_killed_and_paused(workdir):
    words = [sys.executable, ROOT / "benchmarks/groups.py", "sieve", "--replicas", "2"]
    assert re.search(r"5,761,455 primes .* [1-9] hosts killed", subprocess.check_output(words, text=True))
