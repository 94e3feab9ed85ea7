"""What the root does about results that lie on nodes."""

from core.rigs import RootRig, tasks

from covey.model import client_messages as r
from covey.model import limits
from covey.model import tree_messages as m
from covey.model.value_refs import Extent, Holder, LargeValue, pack_value


def kept_extent(offset, length):
    return Extent("n1/file", offset, length, b"digest", Holder("n1", 1, "/store"))


def told(turn, kind):
    return [reply for reply in turn.told if isinstance(reply, kind)]


def test_a_dependant_starts_before_the_run_directory_has_its_input_and_the_client_hears_after():
    rig = RootRig(1)
    rig.submit(tasks(collect=True), tasks(inputs=((-1, None),)))
    extent = kept_extent(0, 100_000)
    value = pack_value(LargeValue(extent))
    turn = rig.child("n1", m.Done(1, 2, 0, [value]))
    assert turn.blocks["n1"][0].inputs == [value] and not told(turn, r.Results)
    assert told(rig.child("n1", m.ValuesKept([extent.name])), r.Results) == [r.Results(1, 2, [value])]


def test_the_user_is_told_once_that_kept_results_have_grown_large():
    rig = RootRig(4)
    rig.submit(tasks(4, collect=True))
    size = limits.KEPT_BYTES_NOTICE * 2 // 5
    values = [pack_value(LargeValue(kept_extent(number * size, size))) for number in range(4)]
    turns = [rig.child("n1", m.Done(id, id + 1, 0, [value])) for id, value in enumerate(values, 1)]
    assert [len(told(turn, r.Notice)) for turn in turns] == [0, 0, 1, 0]
    assert "keep=False" in told(turns[2], r.Notice)[0].text
