"""What the first release stored opens whole in every later one. make.py says what is in the archive."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import covey as cli
from support import status_of, tasks_of

import covey

ENDED = [*["done"] * 3, "failed", *["done"] * 4, "failed", "cancelled"]


@pytest.fixture(autouse=True)
def stored(workdir):
    subprocess.run(["tar", "xf", Path(__file__).with_name("format-1.tar.gz"), "--no-same-owner"], check=True)


def test_the_run_is_read():
    counts = {"waiting": 3, "running": 0, "done": 7, "failed": 2, "cancelled": 1, "reused": 0}
    assert (status_of("run")["state"], status_of("run")["tasks"]) == ("stopped", counts)
    tasks = tasks_of("run")
    assert [task["state"] for task in tasks] == [*ENDED, *["waiting"] * 3]
    assert (tasks[0]["name"], tasks[3]["cause"], tasks[3]["attempts"]) == ("square", "exit", 2)
    assert cli("logs", "--dir", "run", "1-4").stdout == "1\n4\n9\n"
    assert "no input" in cli("why", "--dir", "run", 4).stdout
    assert "square" in cli("report", "--dir", "run", "-o", "-").stdout

    results = covey.results("run")
    assert [results[id].result() for id in (5, 6, 7, 8)] == [1024, bytes(100_000), (3, 1), [None, None]]
    assert results[3].result().stdout == "9\n" and isinstance(results[9].exception(), ZeroDivisionError)


def test_the_run_is_resumed_by_the_python_that_pickled_its_functions():
    if sys.version_info[:2] != (3, 11):
        assert "a function of Python 3.11; resume" in cli("resume", "--dir", "run", status=2).stderr
        return
    cli("resume", "--dir", "run")
    cli("update", "--dir", "run", 11, "--release")
    cli("wait", "--dir", "run", status=1)
    cli("stop", "--dir", "run")
    results = covey.results("run")
    assert (results[11].result().stdout, results[12].result(), results[13].result()) == ("at last\n", 100_000, [0, 1])
    assert [task["attempts"] for task in tasks_of("run")[:4]] == [1, 1, 1, 3] and not results[4].exception()


def test_the_catalog_spares_what_it_knows_and_no_more():
    os.chdir("project")
    with covey.Ensemble(1) as ens:
        assert ens.options(cache=True, cwd="/").submit(os.urandom, 8).result().hex() == Path("random.txt").read_text()
    cli("run", "flow.yaml", "--dir", "again")
    assert [task["state"] for task in tasks_of("again")] == ["reused", "reused"]
    Path("words.txt").write_text("one\n")
    cli("run", "flow.yaml")
    assert Path("double.txt").read_text() == "1\n1\n"
