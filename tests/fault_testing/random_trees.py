"""This module draws a scenario's tree and policies. The trees are small, so that each scenario is quick."""

from random import Random

from covey.model.journal_records import TreeConfig
from covey.model.nodes import Capacity, Hardware, TreeSpec, plan_tree
from covey.policies import Order, Routing
from covey.policies.lookup import BUILT_IN

LICENCE = "licence"
"""Every tree has a few of this named resource."""

_KINDS_OF_NODE = [
    Capacity(cores=1, memory=4),
    Capacity(cores=2, gpus=1, memory=8),
    Capacity(cores=4, gpus=2, memory=8, domains=(2, 2), physical_cores=(1, 2), gpu_domains=(1, 0)),
    Capacity(cores=3, memory=16),
]


def draw_tree_config(rng: Random) -> TreeConfig:
    """Return a tree of depth 0 to 3, with up to five nodes of one or two kinds."""
    depth = rng.randrange(4)
    kinds = rng.sample(_KINDS_OF_NODE, rng.randint(1, 2))
    node_count = rng.randint(1, 2 + depth) if depth else 1
    launchers = []
    for number in range(1, node_count + 1):
        capacity = rng.choice(kinds)
        launchers.append(TreeSpec(f"n{number}", Hardware(capacity, tuple(range(capacity.cores)))))
    resources = ((LICENCE, rng.randint(1, 3)),)
    grace = rng.choice([15.0, 60.0])
    return TreeConfig(plan_tree(launchers, depth), depth, resources, lost_after=10.0, grace=grace)


def draw_policies(rng: Random) -> tuple[list[Routing], list[Order]]:
    """Return built-in policies for up to two levels of the tree. At least half of all draws give only the defaults."""
    if rng.random() < 0.5:
        return [], []
    routings = [_draw_routing(rng), _draw_routing(rng)]
    orders = [_draw_order(rng), _draw_order(rng)]
    return routings[: rng.randrange(3)], orders[: rng.randrange(3)]


def _draw_routing(rng: Random) -> Routing:
    routing_class: type[Routing] = rng.choice(list(BUILT_IN["routing"].values()))
    return routing_class(push=rng.choice([None, True, False]))


def _draw_order(rng: Random) -> Order:
    order_class: type[Order] = rng.choice(list(BUILT_IN["order"].values()))
    return order_class(backfill=rng.random() < 0.7)
