import subprocess
import sys
from pathlib import Path

WORLD = "from mpi4py import MPI; world = MPI.COMM_WORLD; print(*world.allgather(MPI.Get_processor_name()))"


def answers(node):
    return subprocess.run(["ssh", "-n", "-oConnectTimeout=3", node, "true"], capture_output=True).returncode == 0


def test_a_job_runs_on_four_nodes_and_is_accounted(cluster):
    report = "echo $(hostname) $SLURM_CPUS_ON_NODE $CUDA_VISIBLE_DEVICES"
    Path("job").write_text(f"#!/bin/sh\nsrun sh -c '{report}'\n")
    job = cluster.run("sbatch", "--parsable", "-N4", "--exclusive", "--gres=gpu:2", "-oout", "job").strip()
    cluster.until(lambda: cluster.run("sacct", "-nXP", "-oState", "-j", job).strip() == "COMPLETED")
    assert sorted(Path("out").read_text().splitlines()) == [f"{node} 4 0,1" for node in cluster.nodes]


def test_ranks_on_two_nodes_form_one_world(cluster):
    assert cluster.run("srun", "-wn1,n2", "--mpi=pmi2", sys.executable, "-c", WORLD).split() == ["n1", "n2"] * 2
    Path("in.empty").write_text("region box block 0 9 0 9 0 9\ncreate_box 1 box\nmass 1 1\nrun 0\n")
    assert "on 2 procs" in cluster.run("srun", "-N2", "--mpi=pmix", "lmp", "-in", "in.empty")


def test_hosts_are_apart_and_have_no_route_out(cluster):
    for node in cluster.nodes:
        assert cluster.run("ssh", node, "hostname") == f"{node}\n"
        assert [route.split()[0] for route in cluster.on(node, "ip", "route").splitlines()] == ["10.42.0.0/24"]
        assert "slurmctld" not in cluster.on(node, "sh", "-c", "cat /proc/[0-9]*/comm; true")


def test_a_cut_node_lives_on_unheard(cluster):
    cluster.cut("n2")
    assert not answers("n2")
    assert "slurmd" in cluster.on("n2", "sh", "-c", "cat /proc/[0-9]*/comm; true")
    cluster.heal("n2")
    cluster.until(lambda: answers("n2"))
    assert cluster.run("srun", "-wn2", "hostname") == "n2\n"


def test_a_killed_node_boots_afresh(cluster):
    cluster.on("n3", "touch", "/run/scratch/before")
    cluster.kill("n3")
    assert cluster.states()["n3"] == "off"
    assert not answers("n3")
    cluster.up()
    cluster.until(lambda: answers("n3"))
    assert cluster.run("srun", "-wn3", "ls", "/run/scratch") == ""
