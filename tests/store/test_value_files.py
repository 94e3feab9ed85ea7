import re
from pathlib import Path

import pytest

from covey.data.value_files import ValueWriter, read_stored
from covey.model.errors import RunError
from covey.model.limits import INLINE_BYTES
from covey.model.value_refs import parse_value

LARGE = [bytes([n]) * (INLINE_BYTES + 1) for n in (1, 2)]


def files(run):
    return list(Path(run / "values").glob("*/*"))


def test_a_small_value_stays_as_it_is(run):
    assert ValueWriter(run, "n1").shrink(LARGE[0][1:]) == LARGE[0][1:]
    assert not files(run)


def test_large_values_share_a_file_and_equal_ones_are_stored_once(run):
    writer = ValueWriter(run, "n1")
    references = [writer.shrink(data) for data in LARGE * 3]
    assert max(map(len, references)) < 100
    assert [read_stored(run, parse_value(reference)) for reference in references] == LARGE * 3
    assert [file.stat().st_size for file in files(run)] == [sum(map(len, LARGE))]


def test_a_changed_cut_or_missing_value_is_reported(run):
    writer = ValueWriter(run, "n1")
    first, second = map(writer.store, LARGE)
    (file,) = files(run)
    for data in (file.read_bytes()[:-1] + b"x", file.read_bytes()[:-1]):
        file.write_bytes(data)
        assert read_stored(run, parse_value(first)) == LARGE[0]
        with pytest.raises(RunError, match=re.escape(f"{file} is damaged at offset {len(LARGE[0])}")):
            read_stored(run, parse_value(second))
    file.unlink()
    with pytest.raises(RunError, match=re.escape(f"{file} cannot be read")):
        read_stored(run, parse_value(first))
