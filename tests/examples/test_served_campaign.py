"""The form of the campaign whose simulations call an actor."""

import subprocess
import sys
from pathlib import Path

import pytest
from support import tasks_of

SERVED = Path(__file__).parents[2] / "examples/campaign/served.py"
BEST_AT_RANDOM = 0  # In meV per atom.


@pytest.mark.timeout(300)
def test_simulations_that_call_a_batched_model_find_an_ordered_alloy(workdir):
    words = [sys.executable, SERVED, "--rounds=1", "--simulations=2", "--steps=60"]
    printed = subprocess.run(words, stdout=subprocess.PIPE, text=True).stdout
    assert "best of 6 simulated" in printed
    assert float(printed.split()[2]) < BEST_AT_RANDOM
    assert {task["state"] for task in tasks_of("cu3au-served")} == {"done"}
