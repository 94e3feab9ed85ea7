"""Slurm gives what the scenarios' files say, and covey gives the same within Slurm."""

import shlex
from pathlib import Path

import pytest
import scenarios
from support import covey


@pytest.mark.timeout(400)
def test_the_scenarios_under_slurm(cluster):
    cluster.run(*scenarios.command("played"))
    assert scenarios.differences("played") == ""


@pytest.mark.timeout(400)
def test_the_scenarios_under_covey_in_one_allocation(cluster):
    line = shlex.join(["covey", "sbatch", "--shell", shlex.join(scenarios.command("played"))])
    cluster.run("sbatch", "-N4", "--exclusive", "--mem=0", "--gres=gpu:2", "--output=log", "--wrap", line)
    cluster.until(lambda: not cluster.jobs(), 380)
    assert scenarios.differences("played") == "", Path("log").read_text()
    cluster.await_nothing_left()


def test_from_a_login_node_jobs_go_to_a_pilot_and_submit_from_there(cluster):
    Path("job.sh").write_text(
        "#!/bin/bash\n#SBATCH -N2 -o first\nsrun hostname\n"
        "sbatch -Q -d afterok:$SLURM_JOB_ID -o second --wrap 'echo $SLURM_JOB_ID; hostname'\n"
    )
    assert covey("sbatch", "--pilot", "slurm:nodes=2,walltime=10m", "job.sh").stdout == "Submitted batch job 1\n"
    hosts, (id, host) = set(Path("first").read_text().split()), Path("second").read_text().split()
    assert len(hosts) == 2 and hosts <= set(cluster.nodes) and host in hosts and id == "2"
    cluster.await_nothing_left()
