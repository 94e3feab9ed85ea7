"""These tests lose values with their nodes. `benchmarks/faults.py --values` runs many more seeds."""

import pytest
from fault_testing.value_scenario import ValueScenario


@pytest.mark.parametrize("with_faults", [False, True])
def test_lost_results_are_made_again_and_no_others(with_faults):
    missed_inputs = 0
    for seed in range(60):
        scenario = ValueScenario(seed, with_faults)
        try:
            scenario.run()
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        missed_inputs += scenario.missed_inputs
    assert missed_inputs > 20 if with_faults else not missed_inputs
