import signal
import socket
import subprocess
from pathlib import Path

import joblib
from support import COVEY, wait_for
from support import covey as command

import covey


def test_joblib_spans_a_pilot_that_was_still_queued_and_the_views_say_why(cluster):
    def meet(number):
        Path(f"here-{number}").touch()
        wait_for(lambda: len(list(Path().glob("here-*"))) == 8)
        return socket.gethostname()

    blocker = cluster.run("sbatch", "--parsable", "-N4", "--exclusive", "--wrap", "sleep 600").strip()
    with covey.Ensemble(dir="run", pilots=["slurm:nodes=2,walltime=10m"]) as ens:
        with joblib.parallel_config(backend=ens.joblib()):
            hosts = joblib.Parallel(return_as="generator")(map(joblib.delayed(meet), range(8)))
            try:
                cluster.until(lambda: "is queued: Resources" in command("status", "--dir", "run").stdout)
                story = command("why", 8, "--dir", "run").stdout
            finally:
                cluster.run("scancel", blocker)
            assert len(set(hosts)) == 2 and joblib.effective_n_jobs(-1) == 8
        assert "It waits for a pilot" in story and "is queued: Resources" in story
    assert "for its first node" in command("report", "--dir", "run").stderr


def test_a_run_that_waits_for_a_pilot_gives_the_batch_systems_reason(cluster):
    words = [*COVEY, "run", "--pilot", "slurm:begin=now+1hour,walltime=10m", "--", "true"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as owner:
        assert any("is queued: BeginTime" in line for line in owner.stderr)
        owner.send_signal(signal.SIGINT)
        assert "covey resume" in owner.stderr.read()


def test_the_views_wait_for_the_job_of_a_batch_run(cluster):
    blocker = cluster.run("sbatch", "--parsable", "-N4", "--exclusive", "--wrap", "sleep 600").strip()
    command("run", "--batch", "slurm:nodes=1,walltime=10m", "--", "echo", "hello")
    with subprocess.Popen([*COVEY, "logs", "-f"], stdout=subprocess.PIPE, text=True) as following:
        try:
            cluster.until(lambda: "which is queued: Resources" in command("status").stdout)
            story = command("why", 1).stdout
        finally:
            cluster.run("scancel", blocker)
        assert following.stdout.read() == "hello\n" and "The run waits for batch job" in story
