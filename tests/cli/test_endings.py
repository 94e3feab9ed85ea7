"""Runs that are interrupted, killed, cancelled or stopped, and taken up again."""

import os
import signal
from pathlib import Path

import pytest
from support import lines, processes_of_test, wait_for

# Its descendants leave its process group and session, or lose their parent.
HOLD = "test -e go || { (setsid sleep 100 &); setsid sleep 100 & echo {i} >> holding; wait; }"
FIVE = ["-j", 2, "--array", "1-5", "--shell", f"test {{i}} -lt 3 || {HOLD}; echo {{i}} >> ended"]


def sleepers():
    return [process for process in processes_of_test() if process.info["name"] == "sleep"]


@pytest.mark.parametrize(
    ("number", "depth"), [(signal.SIGINT, 0), (signal.SIGTERM, 1), (signal.SIGKILL, 0), (signal.SIGKILL, 2)]
)
def test_an_attached_run_ends_with_its_owner_and_is_resumed(covey, number, depth):
    owner = covey.spawn("run", "--depth", depth, *FIVE, process_group=0)
    wait_for(lambda: len(lines("holding")) == 2 and covey.states("1-2") == ["done"] * 2)
    os.killpg(owner.pid, number)
    report = covey.finish(owner, -number if number == signal.SIGKILL else 130).stderr
    assert number == signal.SIGKILL or "Go on with: covey resume --dir .covey/run-1\n" in report
    wait_for(lambda: not processes_of_test(), timeout=10)
    status = covey.status()
    assert (status["state"], status["tasks"]["done"], status["tasks"]["waiting"]) == ("stopped", 2, 3)
    assert "up" not in [node["state"] for node in status["nodes"]]
    Path("go").touch()
    assert "5 of 5 done" in covey("resume").stderr
    assert sorted(lines("ended")) == list("12345")


def test_a_rescue_run_repeats_only_what_did_not_succeed(covey):
    line = "echo {i} >> started; test {i} != 2 -o -e mended"
    report = covey("run", "-j", 1, "--max-failures", 1, "--array", "1-4", "--shell", line, status=1).stderr
    assert "covey resume --dir .covey/run-1" in report
    Path("mended").touch()
    covey("resume")
    assert lines("started") == list("12234")
    assert [(row["state"], row["attempts"]) for row in covey.tasks()] == [("done", n) for n in (1, 2, 1, 1)]


def test_resume_can_change_the_configuration(covey):
    assert "needs cores=3" in covey("run", "-j", 1, "--cores", 3, "--", "true", status=1).stderr
    covey("resume", "--pilot", "local:nodes=2,cores=3", "--depth", 2, "--detach")
    covey("wait")
    assert {node["role"] for node in covey.status()["nodes"]} == {"root", "manager", "launcher"}


def test_cancel_returns_once_every_descendant_has_gone(covey):
    owner = covey.spawn("run", *FIVE)
    wait_for(lambda: len(lines("holding")) == 2)
    assert "there is no task 6" in covey("cancel", "3-6", status=2).stderr
    assert "is being run by process" in covey("resume", "-j", 1, status=2).stderr
    assert len(sleepers()) == 4
    covey("cancel", "3-5")
    assert not sleepers()
    assert "2 of 5 done, 3 cancelled" in covey.finish(owner, 1).stderr
    covey("resume", status=1)
    assert "Nothing was cancelled" in covey("cancel", 1).stderr
    assert covey.states() == ["done"] * 2 + ["cancelled"] * 3


def test_stopping_one_run_leaves_its_neighbour_alone(covey):
    line = "echo $COVEY_DIR >> started; until test -e go; do sleep 0.05; done"
    owners = [covey.spawn("run", "--shell", line) for _ in range(2)]
    wait_for(lambda: len(lines("started")) == 2)
    first, second = sorted(lines("started"))
    assert "1 task to run" in covey("stop", "--dir", first).stderr
    assert "is not running" in covey("cancel", "--dir", first, status=2).stderr
    Path("go").touch()
    assert sorted(owner.wait() for owner in owners) == [0, 1]
    assert [covey.status("--dir", run)["state"] for run in (first, second)] == ["stopped", "done"]


@pytest.mark.parametrize("then", ["resume", "stop"])
def test_tasks_outlive_a_detached_root(covey, then):
    line = "echo {i} >> started; until test -e go; do sleep 0.05; done"
    covey("run", "--detach", "-j", 2, "--array", "1-2", "--shell", line)
    wait_for(lambda: len(lines("started")) == 2)
    os.kill(covey.status()["nodes"][0]["pid"], signal.SIGKILL)
    assert "covey resume" in covey("wait", status=1).stderr
    if then == "resume":
        covey("resume", "--detach")
        Path("go").touch()
    covey("wait" if then == "resume" else "stop")
    assert len(lines("started")) == 2
    wait_for(lambda: not processes_of_test(), timeout=10)
