"""Retries that know the cause, on real processes."""

import sys
import time

import pytest
from support import status_of, tasks_of

import covey


def hog(megabytes):
    data = bytearray(b"x") * (megabytes << 20)
    time.sleep(1)
    return len(data) >> 20


def test_memory_is_enforced_and_the_next_attempt_gets_more(ens):
    tight = ens.options(memory="150M")
    function, command = tight.submit(hog, 200), tight.command([sys.executable, "-c", "x = b'x' * 2**28\nwhile x: pass"])
    assert function.exception().cause == command.exception().cause == "memory"
    assert "of 150M" in str(function.exception())
    assert tight.options(retries=1).submit(hog, 200).result() == 200
    assert [task["attempts"] for task in tasks_of("run")] == [1, 1, 2]


def test_no_other_cause_raises_memory(ens):
    def work():
        return 1 / 0 if covey.current().attempt == 1 else hog(200)

    assert ens.options(memory="150M", retries=1).submit(work).exception().cause == "memory"


@pytest.mark.parametrize("sign", ["print", "progress", "command"])
def test_a_task_is_stalled_only_when_it_shows_no_progress(ens, sign):
    def work():
        for _ in range(60):
            if sign == "print":
                print(".")
            else:
                covey.current().progress()
            time.sleep(0.05)
        time.sleep(600)

    view = ens.options(stall=2)
    line = "for n in $(seq 60); do echo .; sleep 0.05; done; sleep 600"
    assert (view.command(line) if sign == "command" else view.submit(work)).exception().cause == "stalled"
    (task,) = tasks_of("run")
    assert task["end"] - task["start"] > 4.5


def test_a_node_that_fails_what_succeeds_elsewhere_is_quarantined(workdir):
    with covey.Ensemble(pilots=["local:nodes=3,cores=1"], dir="run") as ens:
        view = ens.options(retries=1)
        while not any(node["state"] == "sick" for node in status_of("run")["nodes"]):
            for future in [view.command('sleep 0.01; test "$COVEY_NODE" != n2') for _ in range(60)]:
                future.result()
        assert [node["name"] for node in status_of("run")["nodes"] if node["state"] == "sick"] == ["n2"]
        assert set(ens.map(lambda _: covey.current().node, range(200))) <= {"n1", "n3"}


def test_memory_that_an_earlier_task_left_in_a_worker_is_not_held_against_the_next(workdir):
    with covey.Ensemble(1) as ens:
        ens.submit(lambda: setattr(sys, "kept", b"x" * (200 << 20))).result()
        assert ens.options(memory="150M").submit(time.sleep, 0.3).exception() is None
