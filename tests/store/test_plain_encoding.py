import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import msgpack

from covey.data import plain_encoding as plain

quick = settings(max_examples=150, derandomize=True, database=None, deadline=None)
atoms = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
values = st.recursive(
    atoms | st.sampled_from([1 + 2j, -(1 << 200), bytearray(b"x")]),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(atoms, inner),
    max_leaves=10,
)


@quick
@given(values)
def test_values_come_back_as_they_were(value):
    assert repr(plain.loads(plain.dumps(value))) == repr(value)


def test_equal_sets_are_equal_bytes():
    assert list({0, 8}) != list({8, 0}) and plain.dumps({0, 8}) == plain.dumps({8, 0})
    assert type(plain.loads(plain.dumps(frozenset("ab")))) is frozenset


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6.0).reshape(2, 3).T,
        np.zeros((0, 2), ">i2"),
        np.array(["é", "long"]),
        np.array([(1, 2.5)], [("a", "i4"), ("b", "f8")]),
        np.array(["2030-01-01"], "M8[D]"),
        np.float32(1.5),
    ],
    ids=repr,
)
def test_arrays(array):
    back = plain.loads(plain.dumps(array))
    assert (type(back), back.dtype, back.shape, back.tolist()) == (
        type(array),
        array.dtype,
        array.shape,
        array.tolist(),
    )


@pytest.mark.parametrize("value", [len, np.array([None]), [object()], "\udcff", type("Sub", (int,), {})()])
def test_other_values_are_refused(value):
    with pytest.raises(plain.NotPlain, match="not plain data"):
        plain.dumps(value)


def test_an_error_that_would_end_the_client_comes_back_as_an_ordinary_one():
    assert type(plain.loads(plain.dump_error(SystemExit(3), "trace"))) is RuntimeError


@pytest.mark.parametrize("item", [[9, "O", [1], bytes(8)], [9, "f8", [1 << 40], b""], [9], [], {}, [99]], ids=str)
def test_malformed_data_is_refused(item):
    with pytest.raises(plain.NotPlain):
        plain.loads(b"=" + msgpack.encode(item))


@quick
@given(values, st.integers(1), st.integers(0, 255))
def test_damaged_data_gives_a_value_or_a_refusal(value, at, byte):
    data = bytearray(plain.dumps(value))
    data[at % len(data)] = byte
    try:
        back = plain.loads(bytes(data))
    except plain.NotPlain:
        return
    assert isinstance(back, Exception) or plain.dumps(back)
