"""Tests Slurm's kinds of dependency, start times and deadlines on ordinary covey tasks."""

import time
from pathlib import Path

import pytest
from support import covey as command
from support import lines, tasks_of

import covey


def test_in_python(ens):
    bad = ens.command("exit 1")
    mend = ens.options(after=f"afternotok:{bad.id}").submit(abs, -1)
    either = ens.options(after=f"afterok:{bad.id}?afterok:{mend.id}").submit(abs, -2)
    never = ens.options(after=f"afternotok:{mend.id}").submit(abs, -3)
    late = ens.options(deadline=0.2, begin=0.1).command("sleep 600")
    due = time.time() + 0.3
    assert ens.options(begin=0.3).submit(time.time).result() >= due
    assert (mend.result(), either.result()) == (1, 2)
    for future, cause in (never, "dependency"), (late, "timeout"):
        with pytest.raises(covey.TaskFailed) as failure:
            future.result()
        assert failure.value.cause == cause


def test_in_a_workflow_file(workdir):
    Path("flow.yaml").write_text(
        """tasks:
  first: {run: "test {n} != 2", sweep: {n: 1-3}}
  paired: {run: "echo {n} >>paired", sweep: {n: 1-3}, after: ["aftercorr:first"]}
  tidy: {run: "echo tidy >>log", after: ["afterany:first"], begin: 0.2}
  mend: {run: "echo mend >>log", after: ["afternotok:first", tidy]}
"""
    )
    command("run", "--dir", "run", "flow.yaml", status=1)
    assert sorted(lines("paired")) == ["1", "3"] and lines("log") == ["tidy", "mend"]


def test_a_waiting_task_is_changed_from_the_command_line(workdir):
    def on_run(name, *arguments, **options):
        return command(name, "--dir", "run", *arguments, **options)

    on_run("start", "-j2")
    on_run("submit", "--begin", "1h", "--shell", "echo 1 >>log")
    on_run("submit", "--after", "afterok:1", "--shell", "echo 2 >>log")
    assert "cycle" in on_run("update", 1, "--after", "afterany:2", status=2).stderr
    on_run("update", 2, "--after", "")
    on_run("wait", 2)
    on_run("update", 1, "--begin", "now")
    on_run("wait")
    on_run("stop")
    assert lines("log") == ["2", "1"] and [task["attempts"] for task in tasks_of("run")] == [1, 1]
