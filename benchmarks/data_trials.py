"""One measurement with data, made in this process and directory: `data_trials.py TRIAL CONTESTANT COUNT`.

Every trial checks its results, and writes its time to figures.json. docs/performance.md has the methods.
"""

import json
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import data_work
import numpy
from data_contestants import start, start_ray_actors

_MB = 10**6 // 8  # numbers in a megabyte
_BLOCK = 500
_TREES, _SAMPLES = 10, 220_000  # They make a forest of 200 MB.

_figures = {}


@contextmanager
def _clock():
    begun = time.perf_counter()
    yield
    _figures["seconds"] = time.perf_counter() - begun


def _parts(megabytes, count):
    """Return an array, the arguments of calls that each sum one part of it, and the right sums."""
    array = numpy.random.default_rng(0).random(megabytes * _MB)
    calls = [(part, count) for part in range(count)]
    return array, calls, [data_work.sum_part(array, *args) for args in calls]


def shared(name, count, megabytes=100):
    array, calls, right = _parts(megabytes, count)
    with start(name) as tool, _clock():
        sums = tool.share(data_work.sum_part, array, calls)
    numpy.testing.assert_allclose(sums, right, rtol=1e-12)


def passed(name, count):
    array, calls, right = _parts(20, count)
    with start(name) as tool, _clock():
        sums = tool.gather([tool.submit(data_work.sum_part, array, *args) for args in calls])
    numpy.testing.assert_allclose(sums, right, rtol=1e-12)


def passed_once(name, count):
    shared(name, count, megabytes=20)


def steps(name, count, **options):
    with start(name, **options) as tool, _clock():
        last = tool.submit(data_work.fill, 50 * _MB, 0)
        for _ in range(count):
            last = tool.submit(data_work.advance, last)
        [array] = tool.gather([last])
        assert len(array) == 50 * _MB and (array == count).all()


def steps_unkept(name, count):
    steps(name, count, keep=False)


def results(name, count):
    # The check is timed, since a tool that maps its results would otherwise not have read them.
    with start(name) as tool, _clock():
        arrays = tool.gather([tool.submit(data_work.fill, _MB, number) for number in range(count)])
        assert [array.sum() for array in arrays] == [number * _MB for number in range(count)]


def forest(name, count):
    from sklearn.ensemble import RandomForestRegressor

    random = numpy.random.default_rng(0)
    model = RandomForestRegressor(_TREES, max_features=1, n_jobs=-1, random_state=0)
    features = random.random((_SAMPLES, 4))
    model.fit(features, features.sum(axis=1)).set_params(n_jobs=None)
    samples = random.random((count, 4))
    calls = [(sample,) for sample in samples.tolist()]
    contestant = start_ray_actors("sklearn.ensemble") if name == "ray" else start(name, "sklearn.ensemble")
    with contestant as tool, _clock():
        predictions = tool.share(data_work.predict, model, calls)
    numpy.testing.assert_allclose(predictions, model.predict(samples), rtol=1e-12)


def _submit_cholesky(submit, blocks, side):
    """Replace each block of the lower triangle by the future of its factor, with one task for each step on a block."""
    for step in range(side):
        blocks[step, step] = submit(data_work.factor, blocks[step, step])
        for row in range(step + 1, side):
            blocks[row, step] = submit(data_work.solve, blocks[step, step], blocks[row, step])
        for row in range(step + 1, side):
            for column in range(step + 1, row + 1):
                operands = blocks[row, column], blocks[row, step], blocks[column, step]
                blocks[row, column] = submit(data_work.update, *operands)


def cholesky(name, size):
    random = numpy.random.default_rng(0)
    matrix = random.random((size, size))
    matrix = matrix + matrix.T + size * numpy.eye(size)
    side = size // _BLOCK
    places = [(row, column) for row in range(side) for column in range(row + 1)]
    windows = [tuple(slice(index * _BLOCK, (index + 1) * _BLOCK) for index in place) for place in places]
    inputs = [matrix[window].copy() for window in windows]
    lower = numpy.full((size, size), 0.0)
    with start(name, "scipy.linalg") as tool, _clock():
        blocks = dict(zip(places, tool.upload(inputs), strict=True))
        _submit_cholesky(tool.submit, blocks, side)
        for window, block in zip(windows, tool.gather(list(blocks.values())), strict=True):
            lower[window] = block
    vector = random.random(size)
    numpy.testing.assert_allclose(lower @ (lower.T @ vector), matrix @ vector, rtol=1e-10)


if __name__ == "__main__":
    trial, name, count = sys.argv[1:]
    globals()[trial](name, int(count))
    Path("figures.json").write_text(json.dumps(_figures))
