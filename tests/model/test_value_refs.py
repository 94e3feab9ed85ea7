import pickle

import pytest

from covey.model.value_refs import (
    CommandValue,
    GatheredValues,
    PickledValue,
    PlainValue,
    ResultOf,
    StoredValue,
    is_pickle,
    is_plain,
    pack_value,
    parse_value,
)

JOURNALLED = [
    (PickledValue(pickle.dumps(1, 5)), pickle.dumps(1, 5)),
    (PlainValue(b"\x01"), b"=\x01"),
    (StoredValue("f", 0, 2, b"d"), b"@\x94\xa1f\x00\x02\xc4\x01d"),
    (GatheredValues([b"#1"]), b"*\x91\xc4\x02#1"),
    (CommandValue(7, 0, "n", None, b"d", 9), b"!\x96\x07\x00\xa1n\xc0\xc4\x01d\x09"),
    (ResultOf(12), b"#12"),
]


@pytest.mark.parametrize(("ref", "data"), JOURNALLED)
def test_each_form_has_the_bytes_that_journals_hold(ref, data):
    assert pack_value(ref) == data
    assert parse_value(data) == ref
    assert is_pickle(data) == isinstance(ref, PickledValue)
    assert is_plain(data) == isinstance(ref, PlainValue)


def test_a_commands_value_of_format_1_has_no_size():
    assert parse_value(b"!\x95\x07\x00\xa1n\xc0\xc4\x01d") == CommandValue(7, 0, "n", None, b"d", 0)


@pytest.mark.parametrize("data", [b"@", b"@\x91\x01", b"*\x01", b"!\x90", b"#x"])
def test_bytes_that_do_not_fit_their_tag_are_refused(data):
    with pytest.raises(ValueError):
        parse_value(data)
