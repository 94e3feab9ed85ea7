"""The form of the campaign whose simulations call an actor."""

import subprocess
import sys
from pathlib import Path

from support import tasks_of

SERVED = Path(__file__).parents[2] / "examples/campaign/served.py"


def test_simulations_that_call_a_batched_model_find_the_ground_state(workdir):
    printed = subprocess.check_output([sys.executable, SERVED, "--rounds", "2"], text=True)
    assert printed.endswith("they agree\n")
    assert {task["state"] for task in tasks_of("cu3au-served")} == {"done"}
