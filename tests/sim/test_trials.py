"""benchmarks/faults.py runs 10,000 of these, and `--story` tells what happens under one seed."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from covey.model import limits
from covey.sim.trial import Trial

SCRIPT = Path(__file__).parents[2] / "benchmarks/faults.py"


def run(seed, faulty=True):
    trial = Trial(seed, faulty)
    try:
        trial.run()
    except Exception as error:
        error.add_note(f"seed {seed}")
        raise
    return trial


@pytest.mark.parametrize("first", range(0, 300, 100))
def test_every_promise_holds_under_faults(first):
    struck, depths, causes = Counter(), set(), set()
    for seed in range(first, first + 100):
        trial = run(seed)
        struck += trial.faults.struck
        depths.add(trial.world.settings.depth)
        causes.update(record.failure and record.failure.cause for record in trial.checks.ended.values())
    assert len(struck) == 13, "a kind of fault never struck"
    assert depths == {0, 1, 2, 3}
    assert causes >= {None, "exit", "memory", "dependency", "unfit", "cancelled", "halted"}


def test_without_faults_no_process_is_restarted():
    for seed in range(30):
        trial = run(seed, faulty=False)
        roots = trial.world.root.epoch
        assert all(len(processes) <= roots for processes in trial.world.incarnations.values())
        assert roots <= 2 or trial.workload.sick  # A run stops if it needs a node that has been set aside.


def test_every_promise_holds_while_clients_keep_pausing_the_run(monkeypatch):
    monkeypatch.setattr(limits, "BACKLOG_BYTES", 100)
    for seed in range(300, 340):
        assert run(seed).checks.tally.waiting == 0


@pytest.mark.parametrize("seed", [0, 5])
def test_a_seed_tells_the_same_story_whatever_the_hash_seed(seed):
    first, second = (
        subprocess.check_output([sys.executable, SCRIPT, str(seed), "--story"], env=os.environ | {"PYTHONHASHSEED": n})
        for n in ("1", "2")
    )
    assert first == second
    assert b"FAULT" in first and b"Ended" in first
