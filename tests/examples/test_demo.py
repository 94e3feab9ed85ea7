import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

DEMO = Path(__file__).parents[2] / "examples/demo/helium.py"


def exact_energy(a, b):
    """The closed form of what the demo's simulations estimate."""
    overlap = (2 * np.sqrt(a * b) / (a + b)) ** 6
    direct = (a * a + b * b) / 2 - 2 * (a + b) + a * b * (a * a + 3 * a * b + b * b) / (a + b) ** 3
    exchange = overlap * (a * b - 2 * (a + b) + 5 * (a + b) / 16)
    return (direct + exchange) / (1 + overlap)


def test_mpi_simulations_and_their_surrogate_find_the_exact_minimum(tmp_path):
    done = subprocess.run([sys.executable, DEMO, "--workers", "2"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert {"world sizes: 2", f"hosts: {socket.gethostname()}"} <= set(done.stdout.splitlines())

    a, b, energy = map(float, re.search(r"found: a=(\S+) b=(\S+) energy=(\S+)", done.stdout).groups())
    lowest = exact_energy(*np.meshgrid(np.linspace(0.5, 3, 500), np.linspace(0.5, 3, 500))).min()
    assert exact_energy(a, b) == pytest.approx(lowest, abs=0.002)
    assert energy == pytest.approx(exact_energy(a, b), abs=0.004)
    assert not list(tmp_path.iterdir())
