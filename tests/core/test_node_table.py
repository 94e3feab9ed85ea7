"""The root's table of nodes tells the parts that cache what the run could hold when to look again."""

import pytest

from covey.core.root.node_table import NodeTable
from covey.model.nodes import Capacity, Node


def launcher(state):
    return Node("n1", "launcher", state=state, capacity=Capacity(2))


@pytest.mark.parametrize("gone", ["lost", "sick", "stopped"])
def test_a_node_that_goes_or_comes_back_changes_what_the_run_could_hold(gone):
    table = NodeTable([launcher("up")])
    versions = []
    for state in ("quiet", gone, "up", "up"):
        table.update([launcher(state)])
        versions.append(table.capacity_version)
    assert versions == [0, 1, 2, 2]
