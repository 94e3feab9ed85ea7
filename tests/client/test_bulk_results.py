"""The results of `map` in a real tree, where they travel in bulk and out of order."""

import os
import signal
import time
from pathlib import Path
from random import Random

import pytest
from support import wait_for

import covey
from covey.store.run_directory import RunDir


@pytest.fixture
def tree(workdir):
    with covey.Ensemble(dir="run", pilots=["local:nodes=4,cores=2"], depth=2) as ens:
        yield ens


def make_item():
    def item(number, seconds, gate=None):
        time.sleep(seconds)
        while gate and not os.path.exists(gate):
            time.sleep(0.02)
        with open("ran", "a") as file:
            file.write(f"{number}\n")
        if seconds == 0.0123:
            raise KeyError(number)
        return str(number) * (5000 if number % 17 == 0 else 1)  # The long ones travel by themselves.

    return item


def expected(count):
    return [str(number) * (5000 if number % 17 == 0 else 1) for number in range(count)]


def uneven(count):
    rng = Random(0)
    return [rng.choice([0, 0.01, 0.05, 0.1]) for _ in range(count)]


def done_count():
    run = RunDir("run")
    counts = run.counts(run.live_root()[0])
    return counts.done if counts else 0


def test_results_keep_their_order_and_a_failure_its_place(tree):
    assert list(tree.map(make_item(), range(200), uneven(200))) == expected(200)
    results = tree.map(make_item(), range(61), [*uneven(60), 0.0123])
    assert [next(results) for _ in range(60)] == expected(60)
    with pytest.raises(KeyError, match="60"):
        next(results)


def test_the_counts_show_results_that_wait_for_an_earlier_one_and_a_late_future_gets_its_own(tree):
    results = tree.map(make_item(), range(100), uneven(100), [None, "open", *[None] * 98])
    wait_for(lambda: done_count() == 99)
    assert tree.future(51).result() == "50"
    blocked = tree.future(2)
    Path("open").touch()
    assert blocked.result() == "1"
    assert list(results) == expected(100)


def test_nothing_runs_twice_when_managers_die_with_results_that_they_have_not_passed_on(tree):
    results = tree.map(make_item(), range(400), uneven(400), [*[None] * 399, "open"])
    wait_for(lambda: Path("ran").exists() and len(Path("ran").read_text().split()) > 100)
    wait_for(lambda: all(node.pid for node in RunDir("run").nodes()))
    for node in RunDir("run").nodes():
        if node.role == "manager":
            os.kill(node.pid, signal.SIGKILL)
    Path("open").touch()
    assert list(results) == expected(400)
    assert sorted(map(int, Path("ran").read_text().split())) == list(range(400))
