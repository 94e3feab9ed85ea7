"""A task goes to the node that holds its inputs, unless that would leave cores idle for longer than the move takes."""

from core.rigs import RootRig, tasks

from covey.core.manager.locality import BYTES_PER_SECOND
from covey.model import tree_messages as m
from covey.model.value_refs import Extent, Holder, LargeValue, pack_value

SECOND = int(BYTES_PER_SECOND)  # So many bytes take a second to move.


def held_on(node, length):
    return pack_value(LargeValue(Extent(f"{node}/file", length, length, b"", Holder(node, 1, "/store"))))


def rig_with_results(*lengths):
    """Return a root with two nodes of one core, which have made tasks 1 and 2, and the inputs that name those."""
    rig = RootRig(1, 1)
    assert rig.submit(tasks(2, keep=False, collect=True)).assigned == {"n1": [(1, 2)], "n2": [(2, 3)]}
    inputs = [(id, held_on(f"n{id}", length)) for id, length in enumerate(lengths, 1)]
    for id, value in inputs:
        rig.child(f"n{id}", m.Done(id, id + 1, 0, [value]))
    return rig, tuple(inputs)


def test_a_task_goes_where_most_of_its_input_is():
    for lengths, node in (((2 * SECOND, SECOND), "n1"), ((SECOND, 2 * SECOND), "n2")):
        rig, inputs = rig_with_results(*lengths)
        assert rig.submit(tasks(inputs=inputs)).assigned == {node: [(3, 4)]}


def test_it_waits_for_a_busy_node_as_long_as_the_move_would_take_and_then_goes_to_an_idle_one():
    rig, (_, on_n2) = rig_with_results(1, 3 * SECOND)
    assert rig.submit(tasks(3, inputs=(on_n2,))).assigned == {"n2": [(3, 4)]}
    assert not rig.wait(2).assigned
    assert rig.child("n2", m.Done(3, 4, 0)).assigned == {"n2": [(4, 5)]}
    assert rig.wait(2).assigned == {"n1": [(5, 6)]}


def test_a_small_input_is_not_waited_for():
    rig, (_, on_n2) = rig_with_results(1, 100_000)
    assert rig.submit(tasks(2, inputs=(on_n2,))).assigned == {"n2": [(3, 4)], "n1": [(4, 5)]}


def test_a_waiting_task_does_not_hold_up_those_behind_it():
    rig, (_, on_n2) = rig_with_results(1, 3 * SECOND)
    assert rig.submit(tasks(2, inputs=(on_n2,)), tasks()).assigned["n1"] == [(5, 6)]
