"""Chains of jobs under a PBS whose programs are mocks, and whose jobs are processes on this machine."""

import os
from pathlib import Path

import pytest
from support import covey, lines, processes_of_test, tasks_of, wait_for

MOCKS = {
    "qsub": """
        test -z "$ON_NODE" || { echo "qsub: Bad UID for job execution" >&2; exit 177; }
        rm down 2>/dev/null && { echo "qsub: cannot connect to server head (errno=15010)" >&2; exit 162; }
        echo >>submitted; id=$(wc -l <submitted); cat >$id.sh; uname -n >nodes
        test -e never || ON_NODE=1 PBS_JOBID=$id PBS_NODEFILE=nodes setsid bash $id.sh </dev/null >/dev/null 2>&1 &
        echo $! >$id.pid; echo $id
    """,
    "qstat": """
        for id; do :; done
        test -e never && { printf 'Job Id: %s\\n    job_state = Q\\n    comment = Can Never Run: x\\n' $id; exit; }
        grep -qs . /proc/$(cat $id.pid)/cmdline || { echo "qstat: Unknown Job Id $id" >&2; exit 153; }
        printf 'Job Id: %s\\n    job_state = R\\n' $id
    """,
    "qdel": 'echo "$1" >>deleted',
    "qselect": "true",
    "pbsnodes": "true",
    "ssh": 'echo "ssh: no route" >&2; exit 255',
}


@pytest.fixture(autouse=True)
def pbs(workdir, monkeypatch):
    Path("bin").mkdir()
    for name, text in MOCKS.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{text}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", os.path.abspath("bin"), prepend=":")
    monkeypatch.setenv("COVEY_ADDRESS", "127.0.0.1")


def test_wait_queues_what_no_job_could_once_the_server_is_back():
    Path("down").touch()
    task = "mkdir once || exit 0; kill $(cat 1.pid); sleep 600"
    assert "waiting until the job can be submitted" in covey("run", "--dir=run", "--batch=pbs", "--shell", task).stderr
    covey("wait", "--dir=run")
    assert tasks_of("run")[0]["state"] == "done" and len(lines("submitted")) == 2
    said = Path("run/batch/1.log").read_text()
    assert "Bad UID" in said and "ssh: no route" in said and "`covey wait`" in said
    wait_for(lambda: not processes_of_test())
    assert not lines("deleted")


def test_a_first_job_that_can_never_run_is_cancelled_and_ends_the_chain():
    Path("never").touch()
    covey("run", "--dir=run", "--batch=pbs", "--", "true")
    assert "Can Never Run" in covey("wait", "--dir=run", status=1).stderr
    assert lines("deleted") == ["1"]
