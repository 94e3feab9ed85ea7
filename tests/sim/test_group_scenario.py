"""These tests run replicated groups under seeded faults. `benchmarks/faults.py --groups` runs many more seeds."""

from collections import Counter

import pytest
from fault_testing.group_scenario import GroupScenario

from covey.core.dataspace import DataspaceEntry, DataspaceState


def test_copies_see_the_same_answers_and_no_value_is_taken_twice():
    injected = Counter()
    repeated = 0
    for seed in range(150):
        scenario = GroupScenario(seed)
        try:
            scenario.run()
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        injected += scenario.faults.injected
        repeated += scenario.repeated_answers
    assert len(injected) == 14 and repeated > 1000


def run_some_seeds():
    for seed in range(60):
        GroupScenario(seed).run()


def test_the_checks_see_a_get_that_leaves_its_value(monkeypatch):
    apply = DataspaceState.apply

    def leave(space, record):
        before = dict(space.values)
        apply(space, record)
        space.values = before | space.values

    monkeypatch.setattr(DataspaceState, "apply", leave)
    with pytest.raises(AssertionError, match="taken twice"):
        run_some_seeds()


def test_the_checks_see_a_lagging_read_that_gets_the_present_value(monkeypatch):
    apply = DataspaceState.apply

    def rewrite(space, record):
        apply(space, record)
        for log in space.logs.values():
            for number, entry in log.entries.items():
                if entry.verb == "read":
                    log.entries[number] = DataspaceEntry("read", entry.tag, entry.digest, space.values.get(entry.tag))

    monkeypatch.setattr(DataspaceState, "apply", rewrite)
    with pytest.raises(AssertionError, match="different answers"):
        run_some_seeds()
