"""Slurm pilots, asked for from the head node."""

import json
import os
import socket
import subprocess
from pathlib import Path

import pytest
from support import covey, hold, holders, lines, status_of, tasks_of

from covey import Ensemble, Pilot

TESTS = str(Path(__file__).parents[1])


@pytest.fixture(autouse=True)
def importable_support(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", TESTS)


def states(ens):
    return [(pilot["site"], pilot["state"]) for pilot in ens.pilots()]


def test_work_goes_to_whichever_pilot_starts_first_and_the_other_is_withdrawn(cluster):
    Path("covey.toml").write_text('[sites.late]\nkind = "slurm"\nbegin = "now+1hour"\nidle = 1\n')
    with Ensemble(dir="run", pilots=["late", Pilot("slurm", nodes=2, cores=1, walltime="10m")]) as ens:
        ranks = ens.options(ranks=2).submit(socket.gethostname).result()
        assert len(set(ranks)) == 2
        cluster.until(lambda: states(ens) == [("late", "ended"), ("slurm", "running")])
    cluster.await_nothing_left()


def test_pilots_follow_the_ready_work(cluster):
    Path("covey.toml").write_text('[sites.gpu]\nkind = "slurm"\ncores = 1\ngpus = 1\nidle = 1\n')
    with Ensemble(dir="run", pilots=["slurm:cores=1,max=3,idle=2", "gpu"]) as ens:
        link = None
        for _ in range(10):
            link = ens.options(after=[link] if link else []).command(["sleep", "0.1"])
        gate = ens.options(after=[link]).submit(hold, "first")
        mask = ens.options(after=[gate], gpus=1).submit(os.getenv, "CUDA_VISIBLE_DEVICES")
        cluster.until(lambda: holders("first"))
        assert states(ens) == [("slurm", "running")]

        wide = [ens.submit(hold, "second") for _ in range(5)]
        cluster.until(lambda: len(holders("second")) == 2)
        assert states(ens) == [("slurm", "running")] * 3
        Path("first").touch()
        Path("second").touch()
        assert mask.result() == "0" and all(future.result() for future in wide)
        cluster.until(lambda: not cluster.jobs())
        assert {pilot["detail"] for pilot in ens.pilots()} == {"it was idle"}


def test_pilots_are_added_listed_and_cancelled_in_a_live_run(cluster):
    def pilots():
        return [json.loads(line) for line in covey("pilot", "list", "--json").stdout.splitlines()]

    covey("start", "--pilot", "slurm:cores=1,extra=-wn1")
    covey("submit", "--shell", "hostname >> hosts; test $(hostname) != n1 || sleep 600")
    cluster.until(lambda: lines("hosts"))
    assert [(pilot["state"], pilot["job"]) for pilot in pilots()] == [("running", *cluster.jobs())]
    covey("pilot", "cancel", "p1")
    covey("pilot", "add", "slurm:cores=1,extra=-wn2,component='cores=2,gpus=1,extra=-wn3'")
    covey("wait")
    assert lines("hosts") in (["n1", "n2"], ["n1", "n3"])
    covey("submit", "--ranks", 3, "--", "hostname")
    covey("wait")
    assert sorted(covey("logs", 2).stdout.split()) == ["n2", "n3", "n3"]
    covey("stop")
    cluster.await_nothing_left()


def test_an_allocation_that_exists_is_used_and_left_standing(cluster):
    cluster.run("salloc", "--no-shell", "-wn2,n3")
    [job] = cluster.jobs()
    with Ensemble(pilots=[f"slurm:job={job}"]) as ens:
        assert sorted(ens.options(ranks=2).submit(socket.gethostname).result()) == ["n2", "n3"]
    assert cluster.jobs() == [job]
    cluster.until(lambda: not cluster.strays())


def test_a_refusal_is_shown_in_slurms_words(cluster):
    assert "invalid partition" in covey("run", "--pilot", "slurm:partition=none", "--", "true", status=1).stderr


def test_a_failing_set_up_is_shown_and_tried_three_times(cluster):
    setup = "setup=echo x >> tries,setup=echo no such module >&2; (exit 7)"
    said = covey("run", "--pilot", f"slurm:cores=1,{setup}", "--", "true", status=1).stderr
    assert "exit code 7" in said and "no such module" in said and len(lines("tries")) == 3
    cluster.await_nothing_left()


def test_values_stay_text_and_a_job_passes_on_only_the_sites_variables(cluster):
    os.mkdir(folder := "a b%j'$(touch x)")
    look = (
        "echo $SLURM_CONF $LOADED $SLURM_JOB_CPUS_PER_NODE $(scontrol -o show job $SLURM_JOB_ID | grep -o Comment=.*D)"
    )
    Path(folder, "tasks").write_text(look)
    pilot = ["--pilot", "slurm:cores=3,setup=export LOADED=yes,extra=--comment='$(id); D'"]
    Path("words").write_text("\0".join(["covey", "run", "--dir", "run", *pilot, "tasks"]))
    line = "(cd a*; SLURM_CONF=/etc/slurm/slurm.conf srun --cpu-bind=none xargs -0 -a ../words env)"
    cluster.sbatch(line, "-c2", "--mem-per-cpu=100")
    assert covey("logs", "--dir", f"{folder}/run").stdout.startswith("/etc/slurm/slurm.conf yes 3 Comment=$(id); D")
    assert sorted(os.listdir(folder)) == ["run", "tasks"]


def test_a_root_that_is_killed_neither_leaks_nor_doubles_its_job(cluster):
    Path("bin").mkdir()
    Path("bin/sbatch").write_text(
        '#!/bin/sh\n/usr/bin/sbatch "$@"; echo >> sent; until [ -e go ]; do sleep 0.1; done\n'
    )
    os.chmod("bin/sbatch", 0o755)
    path = {**os.environ, "PATH": f"{os.getcwd()}/bin:{os.environ['PATH']}"}
    cluster.run(
        "covey",
        "run",
        "--detach",
        "--dir=run",
        "--pilot=slurm:cores=1",
        "--shell",
        "hold() { until [ -e go ]; do sleep 0.1; done; }; hold",
        env=path,
    )
    cluster.until(lambda: lines("sent"))
    [root] = [node["pid"] for node in status_of("run")["nodes"] if node["role"] == "root"]
    os.kill(root, 9)
    with subprocess.Popen(["covey", "resume", "--dir=run"], env=path) as resumed:
        cluster.until(lambda: cluster.jobs()[0] in covey("pilot", "list", "--dir=run").stdout.split())
        Path("go").touch()
    assert resumed.returncode == 0 and len(lines("sent")) == 1
    cluster.await_nothing_left()


def test_a_warned_command_goes_on_in_the_next_pilot_at_no_cost_in_retries(cluster):
    Path("sim").write_text(
        "test -e checkpoint && exec echo resumed in $PWD\ntrap 'echo $SLURM_JOB_ID > checkpoint; exit 1' USR1\n"
        "while :; do sleep 0.1; done\n"
    )
    covey("run", "--dir=run", "--pilot=slurm:cores=1,walltime=30s", "--signal=USR1@2", "--", "sh", "sim")
    assert covey("logs", "--dir=run").stdout.endswith(f"resumed in {os.getcwd()}\n")
    assert len(covey("pilot", "list", "--dir=run", "--json").stdout.splitlines()) == 2
    cluster.await_nothing_left()


def test_a_chain_of_jobs_finishes_the_work_with_no_process_on_the_login_node(cluster):
    task = "echo {i} $SLURM_JOB_ID >> starts; read _ first < starts"
    task += "; test {i} -lt 3 -o $SLURM_JOB_ID != $first || sleep 600"
    covey("run", "--dir=run", "--batch=slurm:nodes=2,cores=1,walltime=24s", "--array=1-6", "--shell", task)
    assert not [stray for stray in cluster.strays() if stray.startswith("head")]
    covey("wait", "--dir=run")
    assert [task["state"] for task in tasks_of("run")] == ["done"] * 6
    starts = [line.split() for line in lines("starts")]
    assert len({job for _, job in starts}) == 2 and [i for i, _ in starts].count("1") == 1
    cluster.await_nothing_left()


def test_with_no_route_to_the_nodes_a_run_is_watched_and_cancelled(cluster):
    def apart(*words):
        return cluster.run("unshare", "--net", "covey", *words, "--dir=run")

    covey("run", "--dir=run", "--batch=slurm:nodes=2,cores=1", "--array=1-3", "--shell", "echo on {i}; sleep 600")
    cluster.until(lambda: status_of("run")["tasks"]["running"] == 2)
    assert "2 running" in apart("status")
    cluster.until(lambda: apart("logs").count("on") == 2)
    apart("cancel")
    cluster.await_nothing_left()
    assert status_of("run")["tasks"]["cancelled"] == 3


def test_a_chain_that_is_queued_takes_tasks_and_is_cancelled(cluster):
    covey("run", "--dir=run", "--batch=slurm:begin=now+1hour", "--", "true")
    assert covey("submit", "--dir=run", "--", "true").stdout == "2\n"
    covey("cancel", "--dir=run")
    assert status_of("run")["tasks"]["cancelled"] == 2
    cluster.await_nothing_left()


def test_status_notices_a_chain_whose_job_never_got_as_far_as_covey(cluster):
    covey("run", "--dir=run", "--batch=slurm:cores=1,setup=false", "--", "true")
    cluster.until(lambda: not cluster.jobs())
    status = covey("status", "--dir=run")
    assert "stopped" in status.stdout and "this set-up line failed: false" in status.stdout + status.stderr


def test_a_lost_node_restarts_only_the_mpi_task_that_had_a_rank_on_it(cluster, monkeypatch):
    monkeypatch.setenv("COVEY_LOST_AFTER", "8")
    task = "hostname >> $COVEY_TASK_ID.on; until [ -e gate ]; do sleep 0.1; done"
    covey("run", "--dir=run", "--detach", "--pilot=slurm:nodes=4,cores=1", "--array=1-2", "--ranks=2", "--shell", task)
    cluster.until(lambda: len(lines("1.on") + lines("2.on")) == 4)
    spared, hit = sorted(("1.on", "2.on"), key=lambda name: "n4" in lines(name))
    cluster.kill("n4")
    cluster.until(lambda: status_of("run")["tasks"]["running"] == 1)
    Path("gate").touch()
    covey("wait", "--dir=run")
    assert (len(lines(spared)), len(lines(hit))) == (2, 4)
    cluster.up()
    cluster.await_nothing_left()


def test_a_job_that_has_used_up_its_steps_is_followed_by_another(cluster):
    settings = Path("/etc/slurm/slurm.conf")  # the test bed's own copy
    usual = settings.read_text()
    try:
        settings.write_text(f"{usual}MaxStepCount=4\n")
        cluster.run("scontrol", "reconfigure")
        covey("run", "--pilot=slurm:nodes=2,cores=1", "--array=1-4", "--ranks=2", "--shell", "echo $SLURM_JOB_ID")
    finally:
        settings.write_text(usual)
        cluster.run("scontrol", "reconfigure")
    assert len(set(covey("logs").stdout.split())) == 2
    cluster.await_nothing_left()
