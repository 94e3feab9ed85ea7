"""These tests mix tasks, gangs, replicated tasks and groups. `benchmarks/faults.py --mixed` runs many more seeds."""

import pytest
from fault_testing.mixed_scenario import MixedScenario


@pytest.mark.parametrize("with_faults", [False, True])
def test_tasks_of_all_kinds_share_the_nodes_and_end(with_faults):
    copies = in_blocks = faults = 0
    for seed in range(40):
        scenario = MixedScenario(seed, with_faults)
        try:
            scenario.run()
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        copies += len(scenario.copies)
        in_blocks += scenario.copies_in_blocks
        faults += scenario.faults.injected.total()
    assert copies > 500 and in_blocks > 100
    assert (faults > 0) == with_faults
