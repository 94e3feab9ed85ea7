import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.model.gangs import count_slots, divide, why_unfit
from covey.model.nodes import Capacity
from covey.model.task_spec import GPU, Needs

NODE = Capacity(8, 2, 16 << 30, site="a")


@pytest.mark.parametrize(
    ("needs", "cores", "shares"),
    [
        (Needs(ranks=6), [4, 4, 4], {0: 4, 1: 2}),
        (Needs(ranks=3, spread=True), [2, 4], {1: 3}),
        (Needs(nodes=2), [4, 0, 4, 4], {0: 0, 2: 0}),
        (Needs(nodes=2, ranks=5), [4, 4], {0: 3, 1: 2}),
        (Needs(nodes=3, ranks=7), [1, 2, 4], {2: 4, 1: 2, 0: 1}),
        (Needs(nodes=2, ranks=8), [4, 2], None),
        (Needs(spread=True, parts=(Needs(1), Needs(4))), [4, 2], {1: 1, 0: 1}),
    ],
)
def test_ranks_are_divided_among_nodes(needs, cores, shares):
    found = divide(needs, [Capacity(count) for count in cores])
    assert found == shares and list(found or ()) == list(shares or ())


@settings(max_examples=300, derandomize=True, database=None)
@given(st.lists(st.integers(0, 6), max_size=6), st.integers(0, 4), st.integers(1, 20))
def test_a_division_is_found_whenever_there_is_one(cores, nodes, ranks):
    shares = divide(Needs(nodes=nodes, ranks=ranks), [Capacity(count) for count in cores])
    best = sorted(count for count in cores if count)[-nodes:]
    assert bool(shares) == (nodes <= min(len(best), ranks) and sum(best) >= ranks)
    if shares:
        assert sum(shares.values()) == ranks and nodes in (0, len(shares))
        assert all(0 < count <= cores[at] for at, count in shares.items())


@pytest.mark.parametrize(
    ("needs", "reason"),
    [
        (Needs(cores=65), "needs cores=65, and no node has more than 64"),
        (Needs(gpus=GPU, ranks=5), "needs gpus=5 for its 5 ranks, which the nodes of one allocation cannot give"),
        (Needs(nodes=2, ranks=17), "needs cores=17 for its 17 ranks, which 2 nodes cannot give"),
        (Needs(memory=32 << 30), "needs memory=32G, and no node has more than 16G"),
        (Needs(cores=16, gpus=GPU), "no one node has the cores, gpus and memory that it needs together"),
        (Needs(nodes=3), "needs nodes=3, and no allocation has more than 2"),
        (Needs(site="c"), "needs site=c, and the run has only a, b"),
        (Needs(cores=9, site="a"), "needs cores=9, and no node has more than 8"),
    ],
)
def test_an_unfit_task_is_told_which_resource_is_short(needs, reason):
    groups = [{NODE: 2}, {Capacity(64, site="b"): 1}]
    assert not any(count_slots(needs, group) for group in groups)
    assert why_unfit(needs, groups) == reason
