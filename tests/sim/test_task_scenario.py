"""These tests run tasks under seeded faults. `benchmarks/faults.py` runs 10,000 seeds, and logs one with `--story`."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from fault_testing.task_scenario import TaskScenario

from covey.model import limits

SCRIPT = Path(__file__).parents[2] / "benchmarks/faults.py"


def run(seed, with_faults=True):
    scenario = TaskScenario(seed, with_faults)
    try:
        scenario.run()
    except Exception as error:
        error.add_note(f"seed {seed}")
        raise
    return scenario


@pytest.mark.parametrize("first", range(0, 300, 100))
def test_every_check_passes_under_faults(first):
    injected = Counter()
    depths = set()
    causes = set()
    for seed in range(first, first + 100):
        scenario = run(seed)
        injected += scenario.faults.injected
        depths.add(scenario.tree.config.depth)
        causes.update(record.failure and record.failure.cause for record in scenario.checker.ended.values())
    assert len(injected) == 14, "a kind of fault was never injected"
    assert depths == {0, 1, 2, 3}
    assert causes >= {None, "exit", "memory", "dependency", "unfit", "cancelled", "halted"}


def test_without_faults_no_process_is_restarted():
    for seed in range(30):
        scenario = run(seed, with_faults=False)
        roots = scenario.tree.root.incarnation
        assert all(len(processes) <= roots for processes in scenario.tree.incarnations.values())
        assert roots <= 2 or scenario.tasks.faulty_node  # A run stops if it needs a node that is quarantined.


def test_every_check_passes_while_clients_keep_pausing_the_run(monkeypatch):
    monkeypatch.setattr(limits, "BACKLOG_BYTES", 100)
    for seed in range(300, 340):
        assert run(seed).checker.counts.waiting == 0


@pytest.mark.parametrize("seed", [0, 5])
def test_a_seed_gives_the_same_log_whatever_the_hash_seed(seed):
    first, second = (
        subprocess.check_output([sys.executable, SCRIPT, str(seed), "--story"], env=os.environ | {"PYTHONHASHSEED": n})
        for n in ("1", "2")
    )
    assert first == second
    assert b"FAULT" in first and b"Ended" in first


def test_a_task_that_has_released_its_cores_is_taken_back_from_a_manager_that_can_no_longer_run_it():
    assert run(9571).checker.ended[2]
