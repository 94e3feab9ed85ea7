"""Pegasus's workflows, whose files have logical names and live in scratch folders."""

import json
import os
import shutil
from pathlib import Path

import pytest
from flows import JOIN, job, pegasus, plan_of, reasons, replica, run, write
from support import covey, lines, tasks_of

SITES = [f"--pilot=local:cores=1,site={name},scratch={name}" for name in "ab"]


def diamond(*replicas):
    jobs = [job("top", "in", "t", False), job("l", "t", "l", False), job("r", "t", "r"), job("end", "l r", "sub/e")]
    return pegasus(jobs, [replica("in", write("data/x", "in\n")), *replicas])


def files_in(*folders):
    return sorted(path.name for folder in folders for path in Path(folder).rglob("*") if path.is_file())


def test_files_are_staged_in_delivered_cleared_away_and_reused():
    assert run("run", diamond(), "--dir=run") == ["end", "l", "r", "top"]
    assert lines("output/sub/e") == ["in", "top", "l", "in", "top", "r", "end"]
    assert files_in("output", "data", ".covey/scratch") == ["e", "r", "x"]
    names = ["join_top", "join_l", "join_r", "join_end", "stage-in in", "stage-out r", "stage-out sub/e"]
    assert [row["name"] for row in tasks_of("run")][:7] == names
    plan = plan_of("flow.yml")
    assert not any(plan.runs) and not plan.data_tasks

    assert run("run", "flow.yml", "--output-dir=elsewhere") == [] and files_in("elsewhere") == ["e", "r"]
    shutil.rmtree("elsewhere"), os.remove("output/sub/e")
    assert run("run", "flow.yml") == ["end", "l", "top"] and len(lines("output/sub/e")) == 7
    write("data/x", "new\n")
    assert reasons("flow.yml")["top"] == "its input in has changed"
    assert len(run("run", "flow.yml")) == 4 and lines("output/r")[0] == "new" and files_in("output") == ["e", "r"]
    write("flow.yml", Path("flow.yml").read_text().replace("bin/join", "bin/./join"))
    assert reasons("flow.yml")["top"] == "its program has changed"


def test_the_replica_catalog_drops_tasks_and_the_ancestors_that_only_they_needed():
    have = {name: replica(name, write(f"old/{name}", f"old {name}\n")) for name in ("l", "r", "sub/e")}
    assert list(reasons(diamond(have["l"]))) == ["top", "r", "end"]
    assert list(reasons(diamond(have["sub/e"]))) == ["top", "r"]
    assert list(reasons(diamond(replica("l", "old/absent")))) == ["top", "l", "r", "end"]
    assert len(reasons(diamond(*have.values()), "--force")) == 4
    os.remove("data/x")  # Nothing needs it.
    assert run("run", "flow.yml") == [] and lines("output/r") + lines("output/sub/e") == ["old r", "old sub/e"]
    assert not plan_of("flow.yml").data_tasks
    assert run("run", diamond(have["l"], have["r"])) == ["end"] and lines("output/sub/e") == ["old l", "old r", "end"]
    assert reasons("flow.yml") == {} and files_in("old") == ["e", "l", "r"] and files_in(".covey/scratch") == []


def test_a_file_in_the_way_of_a_delivery_is_kept():
    write("output/r", "mine")
    covey("run", diamond())
    assert lines("output/r.~1~") == ["mine"] and lines("output/r")[-1] == "r"


def test_files_move_between_sites_and_a_replan_takes_them_along():
    write("ran.fail-end", "")
    assert len(run("run", diamond(), *SITES, "--select=round-robin", "--dir=run", status=1)) == 4
    rows = tasks_of("run")
    assert rows[0]["node"] == rows[2]["node"] != rows[1]["node"] and "transfer t" in [row["name"] for row in rows]
    os.remove("ran.fail-end")
    assert run("run", "flow.yml", "--pilot=local:cores=1,site=c,scratch=c") == ["end"]
    assert len(lines("output/sub/e")) == 7 and files_in("a", "c") == []


def test_a_workflow_from_the_pegasus_api_with_catalog_files_streams_and_a_staged_program(monkeypatch):
    from Pegasus import api

    monkeypatch.setenv("DATA", str(write("data/words", "b\na\n").parent))
    words, ordered, count = map(api.File, ("words", "ordered", "count"))
    api.ReplicaCatalog().add_replica("local", words, "file://${DATA}/words").write()
    helper = api.Transformation("helper", site="local", pfn=write("bin/h", "#!/bin/sh\necho $1 $X"), is_stageable=True)
    script = write("bin/c", '#!/bin/sh\n./helper "$1|$(wc -l < ordered)" > count')
    counter = api.Transformation("count", site="local", pfn=script, is_stageable=True).add_requirement(helper)
    sort = api.Transformation("sort", namespace="gnu", version="1", site="condorpool", pfn="/usr/bin/sort")
    api.TransformationCatalog().add_transformations(sort, helper, counter).write()
    folders = (api.Directory.SHARED_SCRATCH, "work"), (api.Directory.LOCAL_STORAGE, "results")
    site = api.Site("local").add_directories(*(api.Directory(kind, Path(path).absolute()) for kind, path in folders))
    api.SiteCatalog().add_sites(site.add_env(X="site")).write()
    first = api.Job(sort).set_stdin(words).set_stdout(ordered).add_condor_profile(universe="vanilla")
    second = api.Job(counter).add_args("'a  b'").add_inputs(ordered).add_outputs(count).add_env(X="job")
    api.Workflow("words").add_jobs(first, second.add_condor_profile(universe="vanilla")).write()

    assert covey("run", "workflow.yml").stderr.count("condor.universe") == 1
    assert lines("results/ordered") + lines("results/count") == ["a", "b", "a b|2 site"]
    assert os.listdir("work") and files_in("work") == []
    write("bin/h", "#!/bin/sh\necho changed")
    assert list(reasons("workflow.yml").values()) == ["its input helper has changed"]


def test_resume_takes_a_mended_script_and_input():
    site = {"name": "local", "type": "stageable", "pfn": str(write("bin/s", "#!/bin/sh\nexit 1"))}
    pegasus([job("j", "in", "out")], transformationCatalog={"transformations": [{"name": "join", "sites": [site]}]})
    write("in", "bad\n")
    covey("run", "flow.yml", status=1)
    write("bin/s", JOIN), write("in", "good\n")
    assert run("resume") == ["j"] and lines("output/out") == ["good", "j"] and reasons("flow.yml") == {}


def test_a_dax_runs_with_optional_files_a_checkpoint_and_a_file_that_is_changed_in_place():
    script = "#!/bin/sh\necho more >> log; echo >> state; test $(wc -l < state) = 2\n"
    dax = f"""<adag version="3.6" name="x">
      <executable name="p"><pfn url="file://{write("bin/p", script, 0o755)}"/></executable>
      <job id="a" name="p"><profile namespace="dagman" key="RETRY">1</profile>
        <uses name="log" link="inout"/><uses name="state" link="checkpoint"/>
        <uses name="absent" link="input" optional="true"/><uses name="maybe" link="output" optional="true"/></job>
    </adag>"""
    write("in/log", "first\n")
    covey("run", write("flow.dax", dax), "--input-dir=in")
    assert lines("output/log") == ["first", "more"] and lines("in/log") == ["first"]
    assert files_in("output") == ["log", "state"]
    assert reasons("flow.dax", "--input-dir=in") == {}


def test_a_wfformat_file_runs_its_programs():
    task = {"name": "a", "id": "a", "inputFiles": ["in"], "outputFiles": ["out"]}
    runs = [{"id": "a", "command": {"program": "cp", "arguments": ["in", "out"]}}]
    workflow = {"specification": {"tasks": [task]}, "execution": {"tasks": runs}}
    write("in", "x")
    covey("run", write("flow.json", json.dumps({"schemaVersion": "1.5", "workflow": workflow})))
    assert lines("output/out") == ["x"]


def sub(id, file, inputs, output, **more):
    return job(id, inputs, output) | {"type": "pegasusWorkflow", "file": file, "arguments": []} | more


def test_a_sub_workflow_is_planned_when_it_is_ready_and_again_on_retry():
    """Its file is the output of a task. On one core, it must lend that to its own tasks."""
    inner = [job("i1", "a", "b", False), job("i2", "b own", "c"), job("i3", "b", "extra")]
    pegasus(inner, [replica("own", write("data/own", "own\n"))], file="source.yml")
    generate = job("g", "source.yml", "inner.yml", False, name="cp", arguments=["source.yml", "inner.yml"])
    pegasus([generate, job("first", "", "a", False), sub("s", "inner.yml", "a", "c"), job("last", "c", "d")])
    write("ran.fail-i2", "")
    words = "run", "flow.yml", "-j1", "--retries=1", "--dir=run"
    assert run(*words, status=1) == ["first", "i1", *["i2"] * 4, "i3"]
    os.remove("ran.fail-i2")
    assert run("resume", "--dir=run") == ["i2", "last"]
    assert lines("output/d") == ["first", "i1", "own", "i2", "last"] and files_in("output") == ["c", "d", "extra"]
    assert reasons("flow.yml") == {} and files_in(".covey/scratch") == []
    write("data/own", "changed\n")
    assert reasons("flow.yml")["s"].endswith("data/own has changed")


def test_a_retry_that_succeeds_makes_the_run_succeed_and_catalogs_are_inherited():
    write("inner.yml", json.dumps({"pegasus": "5.0", "jobs": [job("i", "", "c")]}))
    pegasus([sub("s", "inner.yml", "", "c", profiles={"dagman": {"retry": 1}})])
    write("bin/join", JOIN.replace("name=$1", "mkdir ../tried && exit 1; RAN=/dev/null name=$1"), 0o755)
    covey("run", "flow.yml", "--dir=run")
    assert lines("output/c") == ["i"] and "failed" in [row["state"] for row in tasks_of("run")]


def test_a_workflow_can_be_submitted_to_a_live_run():
    covey("start", "--dir=run", SITES[1])
    assert covey("submit", diamond(), "--dir=run").stdout.startswith("1-")
    covey("wait", "--dir=run"), covey("stop", "--dir=run")
    assert len(lines("output/sub/e")) == 7 and os.listdir("b")


@pytest.mark.parametrize("name", ["../x", "/tmp/x", "a/../../x", ".", ".."])
def test_a_logical_name_cannot_escape(name):
    (fault,) = plan_of(pegasus([job("a", "", name)])).faults
    assert "logical names must stay inside" in fault and fault.endswith(f": {name}")


def test_nor_can_it_in_a_replay():
    names = ["../../x", str(Path("y").absolute()), "..", "z" * 300]
    pegasus([job("a", "", " ".join(names)), job("b", " ".join(names))])
    assert "must stay inside" in covey("run", "flow.yml", status=2).stderr
    covey("run", "flow.yml", "--replay=0", "--dir=run")
    assert sorted(os.listdir()) == ["bin", "flow.yml", "run"] and len(os.listdir("run/replay")) == 4
