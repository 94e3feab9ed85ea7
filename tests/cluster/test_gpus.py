"""Which of a node's GPUs tasks get under a real Slurm. The devices are only files."""

from pathlib import Path

from support import covey

MASK = "echo [$CUDA_VISIBLE_DEVICES]"


def test_a_job_that_has_no_gpu_leaves_those_of_its_node_alone(cluster):
    printed = cluster.sbatch(
        f"covey run -- sh -c '{MASK}' && covey logs && ! covey run --gpus 1 -- true", "-wn1", "-c1"
    )
    assert "[]" in printed and "needs gpus=1, and no node has any" in printed


def test_a_granted_gpu_that_has_gone_is_not_pretended(cluster):
    cluster.on("n2", "mv", "/dev/nvidia1", "/dev/gone")
    try:
        printed = cluster.sbatch("! covey run --dir run --gpus 2 -- true", "-wn2", "--gres=gpu:2")
        diagnosis = covey("doctor", "--pilot", "slurm:cores=1,gpus=2,extra=-wn2", status=1).stdout
    finally:
        cluster.on("n2", "mv", "/dev/gone", "/dev/nvidia1")
    assert "granted are missing on n2" in diagnosis
    assert "needs gpus=2, and no node has more than 1" in printed
    assert "n2 was granted 2 GPUs, and only 1 can be used" in printed + Path("run/log").read_text()


def test_a_script_gets_the_type_of_gpu_that_it_names(cluster):
    lines = [f"sbatch --wait --gres=gpu:{type}:1 -o {type} --wrap '{MASK}'" for type in ("fake", "other")]
    Path("driver.sh").write_text("\n".join(["#!/bin/sh", *lines, "true"]))
    printed = cluster.sbatch("covey sbatch -o driver.out driver.sh; cat driver.out", "-wn4", "-c2", "--gres=gpu:2")
    assert Path("fake").read_text() == "[0]\n"
    assert "needs gpus=1 of type other, and no node has any" in printed
