import pytest

from covey.model.nodes import FANOUT, Capacity, Hardware, TreeSpec, default_depth, plan_tree
from covey.model.task_spec import GPU, Needs

NODE = Capacity(cores=8, gpus=2, memory=16 << 30)


def launchers(count):
    return [TreeSpec(f"n{n}", Hardware(NODE)) for n in range(count)]


def depths(plan):
    return {1 + depth for child in plan.children for depth in depths(child)} or {0}


@pytest.mark.parametrize(
    ("needs", "slots"),
    [
        (Needs(), 8),
        (Needs(cores=3), 2),
        (Needs(cores=9), 0),
        (Needs(cores=2, ranks=3), 1),
        (Needs(gpus=GPU), 2),
        (Needs(gpus=2 * GPU), 1),
        (Needs(gpus=400), 4),  # two on each device, not five over both
        (Needs(gpus=600, ranks=3), 0),
        (Needs(memory=5 << 30), 3),
        (Needs(nodes=1), 1),
        (Needs(nodes=2), 0),
    ],
)
def test_how_many_tasks_a_node_holds(needs, slots):
    assert NODE.slots(needs) == slots


def test_a_task_takes_its_needs_for_each_rank_or_else_the_whole_node():
    assert NODE.demand(Needs(cores=2, gpus=500, memory=7, ranks=3)) == (6, 1500, 21)
    assert NODE.demand(Needs(nodes=1)) == (8, 2 * GPU, 16 << 30)


@pytest.mark.parametrize("depth", [1, 2, 3])
@pytest.mark.parametrize("count", [1, 2, 5, 27, 100])
def test_a_tree_holds_every_launcher_once_at_the_depth_asked_for(count, depth):
    plan = plan_tree(launchers(count), depth)
    names = [each.name for each in plan.walk()]
    assert [each for each in plan.walk() if each.hardware] == launchers(count)
    assert len(names) == len(set(names))
    assert depths(plan) == {depth}


@pytest.mark.parametrize(("count", "depth"), [(1, 1), (96, 1), (97, 2), (8192, 2), (9216, 2), (9217, 3)])
def test_the_default_depth_bounds_every_managers_children(count, depth):
    assert default_depth(count) == depth
    assert max(len(plan.children) for plan in plan_tree(launchers(count), depth).walk()) <= FANOUT
