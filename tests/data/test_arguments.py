"""Large arguments and results: they are mapped and not copied, stay private, are stored once, and are never stale."""

import os
import zlib
from pathlib import Path

import numpy as np
import pytest
from support import hold, run_script, wait_for

import covey
from covey.model import limits

SIZES = [8, limits.REFERENCE_BYTES + 8, limits.INLINE_BYTES - 200, limits.INLINE_BYTES + 8, 300 << 10, 5 << 20]
"""Bytes on both sides of each size at which a value takes another form."""


def stored_bytes(folder="values"):
    return sum(path.stat().st_size for path in Path("run", folder).rglob("*") if path.is_file())


def file_behind(address):
    """Return the file that this process has mapped at an address, or nothing."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, _, _, _, *path = line.split(None, 5)
        low, high = (int(each, 16) for each in span.split("-"))
        if low <= address < high:
            return "".join(path)


def spoil(array):
    before = float(array.sum())
    array[:] = -1
    return before


@pytest.mark.parametrize("keep", [True, False])
def test_a_task_may_change_its_argument_and_nobody_sees_that_at_any_size(ens, keep):
    view = ens.options(keep=keep)
    for size in SIZES:
        array = np.ones(size // 8)
        made = view.submit(np.ones, size // 8)
        sums = [view.submit(spoil, given) for given in (array, made) for _ in range(4)]
        assert [future.result() for future in sums] == [size // 8] * 8
        assert spoil(made.result()) == size // 8 and array.min() == 1
        assert view.submit(spoil, made).result() == size // 8, "a task takes the result as it was made"


def test_an_argument_is_as_it_was_at_submit(ens):
    array = np.zeros(1 << 20)
    futures = []
    for _ in range(4):
        futures.append(ens.submit(np.sum, array))
        array[-1] += 1
    assert [future.result() for future in futures] == [0, 1, 2, 3]


def test_an_array_that_many_calls_take_beside_other_arguments_is_stored_once(ens):
    array, text = np.arange(1 << 19), os.urandom(1 << 20)
    futures = [ens.submit(lambda array, n, text: int(array[n]) + len(text), array, n, text=text) for n in range(50)]
    assert [future.result() for future in futures] == [n + (1 << 20) for n in range(50)]
    assert stored_bytes() < array.nbytes + len(text) + 10_000


@pytest.mark.integration
def test_the_buffers_of_the_common_libraries_are_mapped_and_come_back_equal(workdir):
    import pandas as pd
    import pyarrow as pa
    import torch

    numbers = np.arange(200_000.0)
    values = {
        "numpy": (numbers.reshape(400, 500).T, lambda value: value.ctypes.data, np.array_equal),
        "pandas": (pd.DataFrame({"x": numbers}), lambda value: value["x"].to_numpy().ctypes.data, pd.DataFrame.equals),
        "arrow": (pa.table({"x": numbers}), lambda value: value["x"].chunk(0).buffers()[1].address, pa.Table.equals),
        "torch": (torch.from_numpy(numbers)[5:], lambda value: value.data_ptr(), torch.equal),
    }

    def train(model):
        model(torch.ones(300)).sum().backward()
        model.weight.data -= model.weight.grad
        return model

    with covey.Ensemble(1, dir="run") as ens:
        model = torch.nn.Linear(300, 300)
        assert torch.allclose(ens.submit(train, model).result().weight, model.weight - 1)
        for name, (value, address_of, are_equal) in values.items():
            passed_on = ens.submit(lambda value: value, value)
            for given in (value, passed_on):
                mapped = ens.submit(lambda value, find: file_behind(find(value)), given, address_of).result()
                assert "/values/" in mapped or mapped.startswith("/dev/shm/"), name
            assert are_equal(passed_on.result(), value), name


def test_values_with_odd_layouts_keep_their_type_and_content(ens):
    numbers = np.arange(100_000)
    read_only = numbers.copy()
    read_only.flags.writeable = False
    arrays = [numbers[::2], numbers.astype(">i4"), numbers.astype("datetime64[s]"), numbers.astype(object), read_only]
    for given, back in zip(arrays, ens.map(lambda value: value, arrays), strict=True):
        assert back.dtype == given.dtype and np.array_equal(back, given)
    for given in (os.urandom(1 << 20), bytearray(1 << 20), "é" * (1 << 20), [b"x" * 300_000] * 3):
        back = ens.submit(lambda value: value, given).result()
        assert type(back) is type(given) and back == given


def test_a_task_can_take_more_mapped_results_than_it_may_open_files(workdir):
    output = run_script("""
        import resource, numpy, covey
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
        with covey.Ensemble(1) as ens:
            parts = [ens.options(keep=bool(n % 2)).submit(numpy.full, 40_000, n) for n in range(500)]
            print(ens.submit(lambda parts: sum(int(part[-1]) for part in parts), parts).result())
    """)
    assert int(output) == sum(range(500))


def test_a_global_that_is_changed_in_place_is_sent_anew_at_every_size_and_put_is_advised_once(workdir):
    output = run_script("""
        import sys, numpy, covey
        from covey.client import function_cache

        function_cache._SECONDS_BEFORE_ADVICE = 1e-6  # How long the checks take depends on the machine.
        sys.stderr = sys.stdout

        def last():
            return int(model["weights"][-1])

        with covey.Ensemble(1) as ens:
            for size in (10, 10_000, 4_000_000):
                model = {"weights": numpy.zeros(size)}
                for round in (1, 2, 3):
                    model["weights"][-1] = round
                    assert ens.submit(last).result() == round
            for _ in range(20):
                ens.submit(last)
    """)
    assert output.count("covey:") == 1 and "last takes" in output and "ens.put()" in output


def test_closures_over_their_own_data_do_not_pile_up(workdir):
    output = run_script("""
        import os, psutil, covey

        def task_for(data):
            return lambda: len(data) and psutil.Process().memory_info().rss >> 20

        with covey.Ensemble(1) as ens:
            sizes = [(ens.submit(task_for(os.urandom(3 << 20))).result(), task_for(b"1")()) for _ in range(50)]
        print(*(late - early for early, late in zip(sizes[10], sizes[-1])))
    """)
    worker_growth, program_growth = map(int, output.split())
    assert worker_growth < 60 and program_growth < 60


def test_a_finished_future_travels_as_a_reference(ens):
    shared = ens.submit(os.urandom, 60_000)
    shared.result()
    futures = [ens.options(name=str(n)).submit(len, shared) for n in range(300)]
    assert {future.result() for future in futures} == {60_000}
    assert stored_bytes("journal") + stored_bytes() < 20 * 60_000


def test_a_wide_fan_in_of_finished_results_makes_no_large_message(ens):
    parts = [ens.submit(bytes, 60_000) for _ in range(1000)]
    assert parts[-1].result() and all(part.result() for part in parts)
    before = stored_bytes("journal")
    assert ens.submit(lambda parts: sum(map(len, parts)), parts).result() == 60_000_000
    assert stored_bytes("journal") - before < 1 << 20


@pytest.mark.parametrize("with_map", [False, True])
def test_the_arguments_of_ended_tasks_leave_the_page_cache_unless_calls_share_them(ens, monkeypatch, with_map):
    dropped = set()
    advise = os.posix_fadvise
    monkeypatch.setattr(os, "posix_fadvise", lambda fd, *rest: (advise(fd, *rest), dropped.add(rest)))

    size = 2 << 20  # The three lie one after the other in one file.
    shared, held, single = (os.urandom(size) for _ in range(3))
    waiting = ens.options(after=ens.submit(hold, "gate"))
    unended = [waiting.submit(zlib.crc32, data) for data in (shared, held)]
    for data in (shared, single):
        checksum = next(ens.map(zlib.crc32, [data])) if with_map else ens.submit(zlib.crc32, data).result()
        assert checksum == zlib.crc32(data)
    assert wait_for(lambda: dropped) == {(2 * size, size, os.POSIX_FADV_DONTNEED)}
    Path("gate").touch()
    assert [future.result() for future in unended] == [zlib.crc32(shared), zlib.crc32(held)]
    wait_for(lambda: len(dropped) > 1)
    assert {offset for offset, *_ in dropped} == {size, 2 * size}
    assert ens.submit(zlib.crc32, single).result() == zlib.crc32(single)  # The run directory still has it.
