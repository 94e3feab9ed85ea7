"""Runs made by `covey start`."""

from pathlib import Path

from support import processes_of_test, wait_for


def test_a_standing_run_takes_tasks_until_it_is_stopped_and_again_when_resumed(covey):
    assert covey("start", "-j", 2).stdout == f"{Path.cwd()}/.covey/run-1\n"
    wait_then_echo = "until test -e go; do sleep 0.05; done; echo $WORD {i}"
    assert covey("submit", "--array", "1-2", "--shell", wait_then_echo, env={"WORD": "mine"}).stdout == "1-2\n"
    assert covey("submit", "--after", "1-2", "--", "false").stdout == "3\n"
    assert "there is no task 9" in covey("submit", "--after", 9, "--", "true", status=2).stderr
    assert "there is no task 9" in covey("wait", 9, status=2).stderr
    wait_for(lambda: covey.states() == ["running", "running", "waiting"])
    assert {node["state"] for node in covey.status()["nodes"]} == {"up"}
    Path("go").touch()
    covey("wait", "1,2")
    assert "1 task failed (exit): 3" in covey("wait", status=1).stderr
    assert covey("logs").stdout == "mine 1\nmine 2\n"
    covey("stop")
    wait_for(lambda: not processes_of_test(), timeout=10)
    assert "is not running" in covey("submit", "--", "true", status=2).stderr
    covey("resume")
    assert covey("submit", "--", "true").stdout == "4\n"
    covey("wait", 4)
    covey("stop")


def test_a_task_on_the_only_core_can_submit_and_wait(covey):
    line = 'covey wait 2> refusal; covey wait "$(covey submit --array 1-2 -- echo inner {{i}})" && echo outer {i}'
    covey("run", "-j", 1, "--array", 7, "--shell", line)
    assert covey("logs").stdout == "outer 7\ninner 1\ninner 2\n"
    assert "task 1 would wait for itself" in Path("refusal").read_text()
