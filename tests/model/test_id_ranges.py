from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.model import id_ranges
from covey.model.id_ranges import RangeMap, merge_spans


def ids_of(spans):
    return [(id, value) for first, end, value in spans for id in range(first, end)]


@pytest.mark.parametrize("page", [1, 2, 256])
@pytest.mark.parametrize("seed", range(20))
def test_a_range_map_behaves_as_a_dict_of_ids(monkeypatch, page, seed):
    monkeypatch.setattr(id_ranges, "_PAGE_SPANS", page)
    rng, spans, model = Random(seed), RangeMap(), {}
    for _ in range(300):
        first = rng.randrange(120)
        end, value = first + rng.choice([1, 1, 2, 3, 8, 40]), rng.choice("abc")
        within = [(id, model[id]) for id in range(first, end) if id in model]
        gaps = spans.gaps(first, end)
        assert ids_of(spans.get(first, end)) == within
        assert [id for span in gaps for id in range(*span)] == [id for id in range(first, end) if id not in model]
        assert spans.at(first) == model.get(first)
        step = rng.choice(["put", "assign", "take"])
        if step == "take":
            assert ids_of(spans.take(first, end)) == within
            model = {id: each for id, each in model.items() if not first <= id < end}
        elif step == "assign":
            assert ids_of(spans.assign(first, end, value)) == within
            model |= dict.fromkeys(range(first, end), value)
        elif gaps:
            spans.put(*gaps[0], value)
            model |= dict.fromkeys(range(*gaps[0]), value)
        assert ids_of(spans) == sorted(model.items())
        assert (spans.size, bool(spans)) == (len(model), bool(model))


def test_neighbours_merge_only_if_they_hold_the_same_object():
    spans, one, equal = RangeMap(), [], []
    spans.put(1, 5, one)
    spans.put(9, 10**9, one)
    spans.put(5, 9, one)
    spans.put(10**9, 10**10, equal)
    assert [span[:2] for span in spans] == [(1, 10**9), (10**9, 10**10)]


def test_ids_that_end_out_of_order_leave_few_spans():
    rng, spans = Random(0), RangeMap()
    for id in sorted(range(20_000), key=lambda id: id + rng.uniform(0, 3000)):
        spans.put(id, id + 1, "done")
    assert spans.size == 20_000
    assert len(list(spans)) < 200


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 40), st.integers(1, 6))))
def test_merged_spans_hold_the_same_ids_and_never_touch(pairs):
    merged = merge_spans((first, first + count) for first, count in pairs)
    ids = {id for first, count in pairs for id in range(first, first + count)}
    assert [id for span in merged for id in range(*span)] == sorted(ids)
    assert not any(end in ids for _, end in merged)
