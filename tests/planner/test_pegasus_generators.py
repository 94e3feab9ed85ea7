"""Programs that call Pegasus's Python API to plan and follow workflows, as the scripts of runs."""

import os
import textwrap

from flows import write
from support import covey, lines

PRELUDE = """
import os
from pathlib import Path
from Pegasus.api import *

def workflow(line, name="w"):
    return Workflow(name).add_jobs(Job("sh").add_args("-c", repr(line)).set_stdout("out"))

"""


def generate(script, status=0):
    return covey("run", write("generator.py", PRELUDE + textwrap.dedent(script)), status=status)


def test_a_generator_plans_with_its_arguments_and_follows_its_workflow():
    write("in/words", "b\na\n"), write("transformations/order", '#!/bin/sh\nsort words; echo "$WHERE"')
    done = generate("""
        def storing(name):
            return Site(name).add_directories(Directory(Directory.LOCAL_STORAGE, Path(name).absolute()))

        SiteCatalog().add_sites(storing("local"), storing("pool").add_env(WHERE="pool")).write("other.yml")
        wf = Workflow("wörds").add_jobs(Job("order").add_inputs("words").set_stdout("out"))
        wf.plan(sites=["pool"], output_sites=["local", "pool"], input_dirs=["in"], dir="submit", verbose=3,
                random_dir=True, **{"pegasus.catalog.site.file": "other.yml"})
        assert wf.braindump.submit_dir == Path("submit/wörds/run0001").absolute() and not os.path.exists("local")
        wf.run().wait(delay=0.1).analyze().statistics().graph(output="w.dot")
        root = wf.status(json=True)["dags"]["root"]
        print("RESULT", root["state"], root["succeeded"], root["total"], Path("local/out").exists())
    """)
    assert "RESULT Success 3 3 True" in done.stdout and "order" in "".join(lines("w.dot"))
    assert lines("local/out") == lines("pool/out") == ["a", "b", "pool"]


def test_the_run_outlasts_the_generator_and_a_sweep_keeps_its_workflows_apart():
    generate("""
        for word in "ab":
            line = f"until test -e {os.getcwd()}/go; do sleep 0.01; done; echo {word}"
            workflow(line).plan(submit=True, output_dir=word)
        Path("go").touch()
    """)
    assert lines("a/out") + lines("b/out") == ["a", "b"]


def test_a_failed_workflow_fails_the_run_and_can_be_resumed():
    failed = generate('workflow(f"cat {os.getcwd()}/needed").plan(submit=True)', status=1)
    assert "No such file" in failed.stderr and "covey resume" in failed.stderr
    write("needed", "here")
    covey("resume")
    assert lines("output/out") == ["here"]


def test_a_generator_that_fails_with_its_workflow_plans_it_again_on_resume():
    script = """
        try:
            wf = workflow(f"echo >> {os.getcwd()}/ran; cat {os.getcwd()}/needed").plan(submit=True)
            wf.wait(delay=0.1).analyze()
        except PegasusClientError as error:
            print(wf.get_status()["dags"]["root"]["state"], error.output)
            raise SystemExit(1)
    """
    failed = generate(script, status=1)
    assert "Failure" in failed.stdout and "No such file" in failed.stdout
    write("needed", "here")
    covey("resume")
    assert lines("output/out") == ["here"] and len(lines("ran")) == 2


def test_a_workflow_that_cannot_be_planned_fails_the_run_even_if_the_generator_goes_on():
    script = """
        try:
            Workflow("w").add_jobs(Job("cat").add_inputs("absent")).plan(submit=True)
        except PegasusClientError as error:
            print(error.output)
    """
    failed = generate(script, status=1)
    assert "these inputs do not exist" in failed.stdout and "The workflow w could not be planned." in failed.stderr


def test_remove_cancels_a_workflow():
    failed = generate('workflow("sleep 1000").plan(submit=True).remove()', status=1)
    assert "cancelled" in failed.stderr and not os.path.exists("output")


def test_a_sub_workflow_takes_planner_arguments_and_reads_what_the_one_before_it_delivered():
    write("in/own", "own\n")
    generate("""
        first = SubWorkflow(workflow("echo first", "one"))
        inner = Workflow("two").add_jobs(Job("cat").add_args("out", "own").add_inputs("out", "own").set_stdout("both"))
        second = SubWorkflow(inner).add_planner_args(input_dirs=["in"], output_dir="second")
        Workflow("top").add_jobs(first, second).add_dependency(first, children=[second]).plan(submit=True)
    """)
    assert lines("second/both") == ["first", "own"]
