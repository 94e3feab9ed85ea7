"""Workflows in covey's YAML, whose files are paths."""

import os
import subprocess
from pathlib import Path

import pytest
from flows import plan_of, reasons, run, write
from support import COVEY, covey, lines, processes_of_test, status_of, tasks_of, wait_for

from covey.planner.plan_to_submissions import submissions_of as submissions_of

FLOW = """
tasks:
  prepare: {run: "echo prepare >> ran"}
  make:
    run: echo make{i} >> ran; cat in{i} > out/{i}
    sweep: {i: 1-2}
    after: prepare
    inputs: ["in{i}"]
    outputs: ["out/{i}"]
  use:
    run: echo use{i} >> ran; cat out/{i} > use{i}
    sweep: {i: 1-2}
    inputs: ["out/{i}"]
    outputs: ["use{i}"]
  sum: {run: "echo sum >> ran; cat use? > sum", after: use, outputs: sum}
"""


@pytest.fixture
def finished():
    write("in1", "1"), write("in2", "2"), write("flow.yaml", FLOW)
    assert run("run", "flow.yaml") == ["make1", "make2", "prepare", "sum", "use1", "use2"]


def test_a_changed_input_reruns_its_task_and_only_what_depends_on_it(finished):
    write("in1", "1")  # A new time is no change.
    assert run("run", "flow.yaml", "--dir", "again") == []
    assert status_of("again")["tasks"]["reused"] == 6 and tasks_of("again")[1]["name"] == "make[i=1]"
    write("in2", "3")
    lines = [" ".join(line.split()) for line in covey("plan", "flow.yaml").stdout.splitlines()]
    assert lines[5] == "$ echo make2 >> ran; cat in2 > out/2"
    assert [line for line in lines if not line.startswith("$")] == [
        "flow.yaml: 6 tasks, 6 edges, 4 levels, 2 inputs",
        "run 1 prepare it declares no outputs",
        "run 1 make its input in2 has changed",
        "reuse 1 make it is up to date",
        "run 1 use it depends on make, which has changed",
        "reuse 1 use it is up to date",
        "run 1 sum it depends on use, which has changed",
        "4 to run, 2 reused",
    ]
    assert run("run", "flow.yaml") == ["make2", "prepare", "sum", "use2"]
    assert Path("sum").read_text() == "13" and reasons("flow.yaml") == {}


def test_the_plan_names_each_kind_of_change(finished):
    def edited(old, new):
        return reasons(write("flow.yaml", FLOW.replace(old, new)))

    assert edited("cat use?", "cat  use?") == {"sum": "its command has changed"}
    assert edited("outputs: sum", "outputs: sum, env: {A: b}") == {"sum": "its command has changed"}
    assert edited("outputs: sum", "outputs: sum, inputs: in1") == {"sum": "its input in1 is new"}
    assert edited("outputs: sum", "outputs: sum, cache: no") == {"sum": "it is not cached"}
    assert edited("1-2", "[1]") == {"sum": "the tasks before it have changed"}
    write("in3", "")
    assert edited("1-2", "[1, 3]")["make[i=3]"] == "it has not run before"
    assert len(edited("echo prepare", "echo  prepare")) == 6
    assert edited("sum: {", "total: {retries: 2, memory: 1G, ") == {}
    assert set(reasons("flow.yaml", "--force").values()) == {"it is forced"}
    os.remove("use1")
    assert reasons("flow.yaml") == {
        "use[i=1]": "its output use1 is gone",
        "total": "it depends on use, which has changed",
    }
    write("use1", "by hand")
    assert reasons("flow.yaml")["use[i=1]"] == "its output use1 has changed"


def test_a_change_is_not_forgotten_when_the_run_fails_below_it():
    flow = "tasks:\n a: {run: cp in a, inputs: in, outputs: a}\n b: {run: cp a b, after: [a, c], outputs: b}\n"
    write("flow.yaml", flow + " c: {run: test -e ok}"), write("in", "1"), write("ok", "")
    covey("run", "flow.yaml")
    write("in", "2"), os.remove("ok")
    covey("run", "flow.yaml", status=1)
    assert reasons("flow.yaml") == {"b": "it depends on a, which has changed", "c": "it did not finish"}


def test_a_temporary_file_goes_after_its_last_consumer_and_is_made_again_only_if_needed():
    flow = """
    tasks:
      make: {run: "echo make >> ran; echo x > tmp", temporary: tmp}
      left: {run: "echo left >> ran; cp tmp l", inputs: tmp, outputs: l}
      right: {run: "echo right >> ran; test -e ok && cp tmp r", inputs: tmp, outputs: r}
    """
    assert run("run", write("flow.yaml", flow), status=1) == ["left", "make", "right"] and os.path.exists("tmp")
    write("ok", "")
    assert run("resume") == ["right"] and not os.path.exists("tmp")
    assert run("run", "flow.yaml") == []
    write("flow.yaml", flow.replace("cp tmp l", "cat tmp > l"))
    assert reasons("flow.yaml")["make"] == "its output tmp is gone, and is needed"
    assert run("run", "flow.yaml") == ["left", "make"] and not os.path.exists("tmp")
    assert reasons("flow.yaml") == {}


def test_what_covey_did_not_create_is_not_deleted():
    write("mine", "data"), write("folder/mine", "data")
    write("flow.yaml", "tasks:\n a: {run: touch folder/new own, temporary: [mine, folder, own]}")
    for _ in range(2):
        covey("run", "flow.yaml", "--force")
    assert lines("mine") == lines("folder/mine") == ["data"] and not os.path.exists("own")


@pytest.mark.parametrize("again", [["resume"], ["run", "flow.yaml"]])
def test_killed_in_mid_write_a_task_runs_again_and_nobody_reads_the_part(again):
    flow = """
    tasks:
      write: {run: "echo 1 >> data; test -e go || sleep 100; echo 2 >> data", outputs: data}
      read: {run: "cat data >> ran", inputs: data}
    """
    with subprocess.Popen([*COVEY, "run", write("flow.yaml", flow)], stderr=subprocess.DEVNULL) as owner:
        wait_for(lambda: lines("data"))
        owner.kill()
    wait_for(lambda: not processes_of_test())
    assert reasons("flow.yaml")["write"] == "it did not finish" and not os.path.exists("ran")
    write("go", "")
    assert run(*again) == ["1", "2"]


def test_a_missing_output_fails_its_task_even_if_an_old_one_was_there():
    write("flow.yaml", "tasks:\n a: {run: 'test -e lazy || touch f', outputs: f}\n b: {run: cat f, inputs: f}")
    covey("run", "flow.yaml")
    write("lazy", "")
    assert "did not write 'f'" in covey("run", "flow.yaml", "--force", "--dir", "run", status=1).stderr
    assert [row["cause"] for row in tasks_of("run")] == ["output", "dependency"]


def test_an_output_that_shows_late_is_found(monkeypatch):
    """As under NFS, the file is not there when the program has ended. It shows once that has been reaped."""
    monkeypatch.setenv("COVEY_FILE_WAIT", "60")
    late = "(while kill -0 $$; do sleep 0.01; done; sleep 0.2; touch f) 2> /dev/null &"
    covey("run", write("flow.yaml", f"tasks:\n a: {{run: '{late}', outputs: f}}"))
    assert reasons("flow.yaml") == {}


def test_all_to_all_dependencies_are_not_spelled_out():
    step = "{run: p, sweep: {i: 1-3000}, outputs: '%s{i}', %s}"
    write(
        "flow.yaml", f"tasks:\n a: {step % ('a/', '')}\n b: {step % ('b', 'after: a')}\n c: {step % ('c', 'inputs: a')}"
    )
    plan = plan_of("flow.yaml")
    assert plan.figures["edges_with_files"] == 18_000_000 and sum(map(len, plan.graph.parents)) == 12_000
    assert [(each.count, each.after) for each in submissions_of(plan)] == [(3000, ())] + [(3000, ((-1, 3000),))] * 2


def test_a_folder_is_an_input_or_an_output():
    flow = """
    tasks:
      sum: {run: "echo sum >> ran; cat out/? > out/sum", inputs: out, outputs: out/sum}
      copy: {run: "echo copy >> ran; cp tree/{i} out", sweep: {i: 1-2}, inputs: "tree/{i}", outputs: "out/{i}"}
      unpack: {run: "echo unpack >> ran; mkdir tree; echo 1 > tree/1; echo 2 > tree/2", outputs: tree}
    """
    assert len(run("run", write("flow.yaml", flow))) == 4 and lines("out/sum") == ["1", "2"]
    assert reasons("flow.yaml") == {}
    write("out/3", "3")
    assert reasons("flow.yaml") == {"sum": "its input out has changed"}
    assert len(run("run", "flow.yaml", "--force")) == 4


@pytest.mark.parametrize("flags", [[], ["--cluster=size=9"]], ids=["direct", "planned"])
def test_kinds_of_dependency_start_times_and_deadlines(flags):
    flow = """
    tasks:
      other: {run: "true {i}", sweep: {i: 1-3}}
      try: {run: "exit {i}", sweep: {i: 0-1}}
      each: {run: "echo each{i} >> ran", sweep: {i: 0-1}, after: "aftercorr:try"}
      rescue: {run: "echo rescue >> ran", after: ["afternotok:try", other]}
      always: {run: "echo always >> ran", after: "afterany:try", begin: 0.1s}
      late: {run: "echo late >> ran", deadline: 2001-10-01}
    """
    assert run("run", write("flow.yaml", flow), *flags, status=1) == ["always", "each0", "rescue"]


def test_a_failed_cluster_of_several_tasks_repeats_only_its_unfinished_members():
    flow = """
    tasks:
      a:
        run: echo a$N >> ../ran; test {i} != 2 -o -e ../ok && touch f
        sweep: {i: 1-3}
        cwd: d{i}
        env: {N: "{i}"}
        outputs: f
        label: all
      b: {run: "echo b{i} >> ran", sweep: {i: 1-3}, inputs: "d{i}/f", label: all}
    """
    words = "run", write("flow.yaml", flow), "--cluster=label", "--retries=1", "--dir=run"
    assert run(*words, status=1) == ["a1", "a2", "a2", "a3", "b1", "b3"]
    assert [row["name"] for row in tasks_of("run")] == ["all (6 tasks)"]
    write("ok", "")
    assert run("resume", "--dir=run") == ["a2", "b2"]


def test_copies_may_read_files_but_not_write_them():
    flow = """
    tasks:
      make: {run: "echo x > tmp", temporary: tmp}
      read: {run: "cat tmp >> ran", inputs: tmp, size: 3}
    """
    assert run("run", write("flow.yaml", flow), "-j1") == ["x"] * 3 and not os.path.exists("tmp")
    assert reasons("flow.yaml")["read"] == "it has copies"
    for more in "outputs: f", "cache: true":
        (fault,) = plan_of(write("flow.yaml", flow.replace("size: 3", f"replicas: 2, {more}"))).faults
        assert "copies of a task would write the same files" in fault and fault.endswith("flow.yaml:4: read")
    assert "flow.yaml:3: make" in covey("run", write("flow.yaml", flow), "--replicas=2", status=2).stderr


def test_a_restartable_task_gets_its_signal_and_goes_on_only_from_its_own_outputs():
    """The launcher signals the program's parent. Here the program does, once it is ready."""
    flow = """
    tasks:
      a:
        run: |
          trap 'echo warned >> state; exit 0' USR1
          test -e state || { echo one > state; kill -USR1 $PPID; while sleep 0.01; do :; done; }
        signal: USR1
        outputs: state
    """
    covey("run", write("flow.yaml", flow))
    assert lines("state") == ["one", "warned"] and reasons("flow.yaml") == {"a": "it did not finish"}
    covey("run", "flow.yaml")
    assert lines("state") == ["one", "warned"] and reasons("flow.yaml") == {}
    covey("run", write("flow.yaml", "tasks:\n a: {run: echo two >> state, signal: USR1, outputs: state}"))
    assert lines("state") == ["two"]


def test_a_list_of_commands_can_be_joined_into_clusters():
    assert run("run", write("list", "echo a >> ran\n" * 5), "--cluster=size=3", "--dir=run") == ["a"] * 5
    assert len(tasks_of("run")) == 2


def test_odd_names_stay_text():
    name = "a b'$(touch pwned)\u00e9"
    write("t.csv", f"x\n{name}\n")
    write("flow.yaml", "tasks:\n a: {run: 'echo > {x}', table: t.csv, outputs: '{x}'}")
    covey("run", "flow.yaml")
    assert os.path.exists(name) and not os.path.exists("pwned") and reasons("flow.yaml") == {}
