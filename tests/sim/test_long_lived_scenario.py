"""These tests run actors, services and their callers. `benchmarks/faults.py --actors` runs many more seeds."""

import pytest
from fault_testing.long_lived_scenario import LongLivedScenario

from covey.core.launcher.slot_table import SlotTable
from covey.core.launcher.task_notes import NoteRelay


@pytest.mark.parametrize("with_faults", [False, True])
def test_callers_reach_their_actors_and_the_run_ends_well(with_faults):
    calls = starts = actors = 0
    for seed in range(30):
        scenario = LongLivedScenario(seed, with_faults)
        try:
            scenario.run()
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        calls += scenario.answered_calls
        starts += len(scenario.served)
        actors += len({id for id, *_ in scenario.served.values()})
    assert calls > 200
    assert (starts > actors) == with_faults


@pytest.mark.parametrize(("part", "method"), [(SlotTable, "free_cores_for"), (NoteRelay, "send_again")])
def test_the_schedules_notice_a_broken_core(monkeypatch, part, method):
    monkeypatch.setattr(part, method, lambda *_: None)
    monkeypatch.setattr("fault_testing.long_lived_scenario._DEADLINE", 300.0)
    with pytest.raises(AssertionError, match="the run does not end"):
        for seed in range(200):
            LongLivedScenario(seed).run()
