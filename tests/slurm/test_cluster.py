"""Tests how the run's nodes are grouped into the cluster that jobs are sized for."""

from types import SimpleNamespace

from covey.model.journal_records import PilotStateChanged
from covey.model.nodes import Capacity, Node
from covey.slurm_compat.cluster import describe_cluster

SPEC = "slurm:nodes=2,walltime=1h"
SMALL, LARGE = Capacity(2), Capacity(64)


def test_a_node_belongs_to_the_pilot_above_it_whatever_its_name():
    nodes = [
        Node("root", "root"),
        Node("p1-lookalike", "launcher", "login", parent="root", capacity=SMALL),
        Node("p1", "manager", parent="root"),
        Node("middle", "manager", parent="p1"),
        Node("leaf", "launcher", "compute7", parent="middle", capacity=LARGE),
    ]
    replayed = SimpleNamespace(
        pilots={"p1": PilotStateChanged("p1", SPEC, "slurm", "running")}, added_pilot_templates={}
    )
    timeline = SimpleNamespace(nodes={node.name: node for node in nodes}, replayed=replayed)
    cluster = describe_cluster(timeline, [SPEC])
    assert cluster.groups == [[SMALL], [LARGE, LARGE]]
    assert cluster.node_names == {"login": "p1-lookalike", "compute7": "leaf"}
