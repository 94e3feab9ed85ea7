"""These tests check that what joblib's calls write to a `numpy.memmap` reaches its file, or is refused."""

import os
import pickle
import tempfile

import joblib
import numpy as np
import pytest
from joblib import Parallel, delayed

import covey
from covey.data.shared_memmaps import reduce_view

VIEWS = {
    "whole": lambda array: array,
    "plain array": np.asarray,
    "columns backwards": lambda array: array[3:, ::-2],
    "transposed": lambda array: array.T,
    "other type": lambda array: array.view("u4"),
}


def fill(out, row):
    out[row] = row + 1


def test_calls_write_through_every_view_of_a_small_or_a_large_file(ens):
    for rows in (20, 40_000):
        for name, view in VIEWS.items():
            out = np.memmap(f"{name}-{rows}", "i8", "w+", offset=5000, shape=(rows, 8))
            expected = np.zeros((rows, 8), "i8")
            shared = view(out)
            with joblib.parallel_config(backend=ens.joblib()):
                Parallel(batch_size=1)(delayed(fill)(shared, row) for row in range(6))
            for row in range(6):
                fill(view(expected), row)
            np.testing.assert_array_equal(out, expected, name)


def test_a_memmap_is_shared_from_within_a_closure_or_an_argument(ens):
    def write(holder, row):
        out[0, row] = 1
        holder["rows"][0][row] = 2
        out.flush()
        return type(out), os.fspath(out.filename)

    out = np.lib.format.open_memmap("out.npy", "w+", "i4", (2, 3), fortran_order=True)
    with joblib.parallel_config(backend=ens.joblib()):
        kinds = Parallel()(delayed(write)({"rows": [out[1]]}, row) for row in range(3))
    assert np.load("out.npy").tolist() == [[1, 1, 1], [2, 2, 2]]
    assert set(kinds) == {(np.memmap, os.path.abspath("out.npy"))}


def test_copies_and_plain_submissions_stay_private(ens):
    out = np.memmap("out", "i8", "w+", shape=3)
    with joblib.parallel_config(backend=ens.joblib()):
        Parallel()(delayed(fill)(array, 0) for array in (np.memmap("out", "i8", "c"), out.copy(), out + 0))
    ens.submit(fill, out, 1).result()
    assert not out.any()


def refuses_writes_but_reads(ens, out):
    out[:] = 7
    with joblib.parallel_config(backend=ens.joblib()):
        assert Parallel()(delayed(np.sum)(view) for view in (out, out[::2])) == [28, 14]
        for view in (out, out[::2]):
            with pytest.raises(ValueError, match="read-only"):
                Parallel()([delayed(fill)(view, 0)])
    assert out.flags.writeable


def test_a_file_without_a_name_is_read_only(ens):
    with tempfile.TemporaryFile() as file:
        refuses_writes_but_reads(ens, np.memmap(file, "i8", "w+", shape=4))


def test_a_host_that_joins_in_the_meantime_refuses_the_memmap(workdir):
    out = np.memmap("out", "i8", "w+", shape=4)
    open_view, (_, *layout) = pickle.loads(pickle.dumps(reduce_view(out, out, on_one_host=True)))
    with pytest.raises(covey.InputError, match="out is a writable memmap on elsewhere"):
        open_view("elsewhere", *layout)
