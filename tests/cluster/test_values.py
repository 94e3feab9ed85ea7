"""Large values between hosts. These are small forms of the trials in benchmarks/values.py."""

import sys
from pathlib import Path

TRIALS = [sys.executable, Path(__file__).parents[2] / "benchmarks/values.py", "--pilots=ssh"]


def test_a_value_spreads_from_node_to_node_and_not_through_the_root(cluster):
    assert cluster.run(*TRIALS, "spread", "--megabytes=30").count("30 MB reach 4 nodes") == 2


def test_chains_end_right_after_a_node_is_powered_off_with_their_values(cluster):
    assert "all 4 chains end right" in cluster.run(*TRIALS, "kill", "--megabytes=2")
