"""Slurm gives what the scenarios' files say, and covey gives the same within Slurm."""

import os
import shlex
import signal
import tempfile
from pathlib import Path

import pytest
import scenarios
import workflow_tools
from support import covey, lines, status_of, tasks_of

from covey.store.run_directory import RunDir

# The scenarios tell the order of jobs by files, and so must see each other's at once. covey's run is still on NFS.
IN_A_PLAIN_FOLDER = pytest.mark.parametrize("shared_folder", [""], ids=["plain"])

# The files are of Slurm 22.05. Slurm 24.11 itself differs from them in these scenarios.
CHANGED_SINCE_22_05 = {
    "after-all-or-any",  # It refuses a dependency on an unknown job.
    "nodes-derived-tasks",  # It refuses a request that the older one adjusts.
    "nodes-gpus",  # It leaves SLURM_GPUS_PER_TASK unset.
    "nodes-shapes",  # It grants no CPU beyond the number of tasks.
    "nodes-steps",  # Its warnings differ, and it starts a step that the older one refuses.
    "queue-fields",  # It writes gres/gpu, and lacks a field.
    "reservation",  # salloc says that the nodes are ready.
    "reservation-deadline",  # It refuses a deadline that cannot be met.
    "submit-exit-codes",  # It makes the folder of an output file.
}


@IN_A_PLAIN_FOLDER
@pytest.mark.timeout(400)
def test_the_scenarios_under_slurm(cluster):
    is_recorded = " 22.05." in cluster.run("sinfo", "--version")
    names = [name for name in scenarios.NAMES if is_recorded or name not in CHANGED_SINCE_22_05]
    cluster.run(*scenarios.command("played", names))
    assert scenarios.differences("played", names) == ""


@IN_A_PLAIN_FOLDER
@pytest.mark.timeout(400)
def test_the_scenarios_under_covey_in_one_allocation(cluster):
    run = tempfile.mkdtemp(dir="/run/nfs-brief")
    line = shlex.join(["covey", "sbatch", "--dir", run, "--shell", shlex.join(scenarios.command("played"))])
    cluster.run("sbatch", "-N4", "--exclusive", "--mem=4G", "--gres=gpu:2", "--output=log", "--wrap", line)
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


def test_a_step_on_two_hosts_outlives_a_proxy_and_the_root(cluster):
    Path("job.sh").write_text(
        "#!/bin/bash\n#SBATCH -N2 -o out\n"
        "(echo a; until [ -e go ]; do sleep 0.1; done; echo b) | srun sh -c 'hostname >>hosts; cat >got$SLURM_PROCID'\n"
        'echo "status $?"\n'
    )
    covey("sbatch", "--dir", "run", "--detach", "--pilot", "slurm:nodes=2,walltime=10m", "job.sh")
    cluster.until(lambda: lines("got0") == lines("got1") == ["a"])
    host = lines("hosts")[0]
    [proxy] = [line for line in cluster.on(host, "ps", "-wweo", "pid=,args=").splitlines() if "compat.proxy" in line]
    cluster.on(host, "kill", "-9", proxy.split()[0])
    cluster.until(lambda: "starts anew" in Path("run/log").read_text())
    os.kill(next(node["pid"] for node in status_of("run")["nodes"] if node["role"] == "root"), signal.SIGKILL)
    cluster.until(lambda: not RunDir("run").live_root()[1])
    Path("go").touch()
    covey("resume", "--dir", "run")
    assert lines("got0") == lines("got1") == ["a", "b"] and len(lines("hosts")) == 2 and lines("out") == ["status 0"]
    cluster.await_nothing_left()


def test_every_field_of_slurms_sacct_and_squeue_is_taken(cluster):
    columns = ",".join(cluster.run("sacct", "--helpformat").split())
    line = f"sbatch -Q --wait --wrap true; sacct -X -o {columns}; squeue -t all -o %all"
    ours = covey("sbatch", "-j1", "--shell", line).stdout.splitlines()
    assert ours[0].split() == cluster.run("sacct", "-j1", "-o", columns).split("\n")[0].split()
    assert set(ours[3].split("|")) >= set(cluster.run("squeue", "-o", "%all").split("\n")[0].split("|"))


@pytest.mark.timeout(400)
def test_other_tools_fill_one_allocation(cluster, workdir):
    folders = {tool: workdir / f"tool{number}" for number, tool in enumerate(workflow_tools.RESULTS)}
    for tool, folder in folders.items():
        workflow_tools.save_example(tool, folder)
        for file in folder.iterdir():  # The workers are on other hosts than their scheduler.
            file.write_text(file.read_text().replace('"localhost"', '__import__("socket").gethostname()'))
        # Each example's own `covey sbatch` is left out, so that all four share one run.
        script = folder / "example.sh"
        script.write_text(script.read_text().replace("covey sbatch --driver-status --shell", "sh -c"))
    line = "for folder in tool?; do (cd $folder; sh -e example.sh >out 2>err) & done; wait"
    job = shlex.join(["covey", "sbatch", "--dir", "run", "--driver-status", "--shell", line])
    env = workflow_tools.environment(workdir, os.environ["PATH"])
    cluster.run("sbatch", "-N2", "--exclusive", "--mem=0", "--output=log", "--wrap", job, env=env)
    cluster.until(lambda: not cluster.jobs(), 380)
    for tool, folder in folders.items():
        assert (folder / "out").read_text().rstrip().endswith(workflow_tools.RESULTS[tool]), (
            folder / "err"
        ).read_text()
    assert len({task["node"] for task in tasks_of("run")}) == 2
