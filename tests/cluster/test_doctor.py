import os
import tempfile

import pytest
from support import covey


def verdicts(printed):
    return {line.split()[1]: line.split()[0] for line in printed.splitlines() if not line.startswith(" ")}


@pytest.mark.parametrize("shared_folder", ["/run/nfs"])
def test_a_sound_cluster_passes_and_nothing_is_left(cluster):
    printed = covey("doctor", "--pilot", "slurm:nodes=2,cores=2,gpus=1,walltime=5m", "--program=lmp -h").stdout
    passed = dict.fromkeys(("nodes", "addresses", "versions", "directory", "ports", "steps", "MPI", "NFS"), "ok")
    passed |= dict.fromkeys(("program", "ranks", "chain"), "ok")
    pinned = len(os.sched_getaffinity(0)) >= 2
    assert verdicts(printed) == passed | {"GPUs": "note", "cores": "ok" if pinned else "note"}
    assert "cores=2 gpus=1" in printed and "one world of 4 on n[1-2]" in printed and "CUDA_VISIBLE_DEVICES=0" in printed
    assert "4 ranks, with Open MPI" in printed
    cluster.await_nothing_left()
    assert not os.listdir()


def test_it_says_what_to_change(cluster):
    assert "`python` or `setup`" in covey("doctor", "--pilot", "slurm:cores=1,python=/no/python", status=1).stdout
    printed = covey("doctor", "--pilot", "slurm:nodes=2,cores=1,mpi=srun:none", status=1).stdout
    assert verdicts(printed)["MPI"] == "FAIL" and "a world of its own" in printed
    with tempfile.TemporaryDirectory(dir="/run/scratch") as folder:
        printed = covey("doctor", "--pilot", "slurm:cores=1", "--dir", f"{folder}/run", status=1).stdout
    assert verdicts(printed) == {"directory": "FAIL"}
    cluster.await_nothing_left()
