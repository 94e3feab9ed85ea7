import fcntl
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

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


def test_the_folder_of_the_tests_keeps_appends_from_two_hosts(cluster):
    cluster.run(
        "srun", "-N2", "sh", "-c", "for n in $(seq 100); do echo $n $(hostname) >> /run/nfs-brief/appended; done"
    )
    assert len(set(Path("/run/nfs-brief/appended").read_text().splitlines())) == 200


def test_the_shared_folder_behaves_as_nfs_does(cluster):
    with tempfile.TemporaryDirectory(dir="/run/nfs") as folder:
        path = Path(folder, "file")
        assert not path.exists()
        cluster.on("n1", "sh", "-c", f"echo first > {path}")
        assert not path.exists() and os.listdir(folder) == ["file"] and path.exists()

        with subprocess.Popen(["ssh", "n1", f"cat >> {path}"], bufsize=0, stdin=subprocess.PIPE) as writer:
            writer.stdin.write(b"second\n")
            cluster.until(lambda: cluster.on("n1", "cat", path) == "first\nsecond\n")
            assert path.read_text() == "first\n"
        assert path.read_text() == "first\nsecond\n"

        with open(path, "rb") as file:
            cluster.on("n1", "sh", "-c", f"echo third > {path}.new; mv {path}.new {path}")
            with pytest.raises(OSError, match="Stale file handle"):
                file.read()

        with open(path) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            assert cluster.on("n1", "sh", "-c", f"flock -n {path} true || echo locked") == "locked\n"
            fcntl.flock(file, fcntl.LOCK_UN)
            fcntl.lockf(file, fcntl.LOCK_SH, 1, 7)
            assert cluster.on("n1", "sh", "-c", f"flock -n {path} true || flock -s {path} echo shared") == "shared\n"
            path.unlink()
            assert os.listdir(folder)[0].startswith(".nfs") and file.read() == "third\n"
        assert not os.listdir(folder)
