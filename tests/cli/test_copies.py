"""Replicas and groups run as copies. Every view shows those under the task that was submitted."""

import re
from pathlib import Path

import pytest
from support import wait_for

HIDDEN = re.compile(r"\d{19}|(\d{3},){6}")


def until(file):
    return f"until test -e {file}; do sleep 0.05; done"


@pytest.fixture
def run(covey):
    covey("start", "--pilot", "local:nodes=2,cores=2")
    wait_for(lambda: [node["state"] for node in covey.status()["nodes"]] == ["up"] * 3)
    yield
    covey("stop")


def test_a_replicated_task_shows_the_copy_that_won(covey, run):
    line = f"echo begun; {until('$COVEY_NODE')}; echo won on $COVEY_NODE"
    covey("submit", "--name", "twice", "--replicas", 2, "--shell", line)
    following = covey.spawn("logs", "-f", 1)
    assert following.stdout.readline() == b"begun\n"
    wait_for(lambda: covey("why", 1).stdout.count("has been running") == 2)
    (row,) = covey.tasks("--state", "running")
    other = "n2" if row["node"] == "n1" else "n1"
    Path(other).touch()
    assert covey.finish(following, 0).stdout == f"won on {other}\n"
    assert covey("logs").stdout == f"begun\nwon on {other}\n"
    (row,) = covey.tasks("--node", other)
    assert (row["id"], row["state"], row["attempts"]) == (1, "done", 1) and row["cpu"] > 0
    explanation = wait_for(lambda: "was stopped" in (text := covey("why", 1).stdout) and text)
    assert "replicas=2" in explanation and re.search(
        rf"a copy on {other} ran for .*, and succeeded$", explanation, re.MULTILINE
    )
    page = covey("report", "-o", "-").stdout
    assert page.count("task 1: twice, a copy") == 2 and page.count("(not needed)") == 1
    assert "copies not needed" in page and "Failures by cause" not in page and not HIDDEN.search(page + explanation)


def test_a_group_shows_each_rank_and_the_one_that_failed(covey, run):
    line = f"r=$(covey space rank); echo rank $r; {until('go')}; test $r != 1 || {{ echo oh >&2; exit 3; }}; sleep 600"
    covey("submit", "--name", "ring", "--size", 3, "--shell", line)
    following = covey.spawn("logs", "-f", "--label", 1)
    assert {following.stdout.readline() for _ in range(3)} == {b"1.%d: rank %d\n" % (n, n) for n in range(3)}
    covey("submit", "--size", 2, "--", "true")
    explanation = covey("why", 2).stdout
    assert "all its 2 processes at once, and there is room for 1." in explanation and "it runs task 1\n" in explanation
    assert "ahead" not in explanation
    Path("go").touch()
    assert covey.finish(following, 0).stderr == "1.1: oh\n"
    covey("wait", status=1)
    assert covey("logs", 1).stdout == "rank 0\nrank 1\nrank 2\n" and covey.states() == ["failed", "done"]
    explanation = covey("why", 1).stdout
    assert re.search(r"rank 1 on n\d ran for .*, and failed \(exit\): exited with status 3\n    \| oh\n", explanation)
    page = covey("report", "-o", "-").stdout
    assert "task 1: ring, rank 1" in page and not HIDDEN.search(page + explanation)


def test_a_cancelled_task_keeps_its_attempt_and_output(covey, run):
    covey("submit", "--replicas", 2, "--shell", "echo begun; sleep 600")
    wait_for(lambda: covey("logs", 1).stdout)
    covey("cancel", 1)
    (row,) = covey.tasks()
    assert (row["state"], row["attempts"]) == ("cancelled", 1) and row["node"] and row["start"] < row["end"]
    assert covey("logs", 1).stdout == "begun\n"


def test_every_vote_of_a_quorum_was_needed(covey, run):
    covey("submit", "--replicas", 2, "--quorum", 2, "--", "echo", "same")
    covey("wait")
    wait_for(lambda: covey("why", 1).stdout.count(", and succeeded\n") == 2)
    assert covey("logs").stdout == "same\n" and "not needed" not in covey("report", "-o", "-").stdout
