"""Plays generated combinations of sbatch's options for size: `python slurm_shapes.py COUNT [SEED] >FILE`.

It uses whichever sbatch is on the PATH, and needs four idle nodes of 4 cores, 2 GPUs and 4 GB. Each line of the output
has the options, and then what the job's variables say and where the tasks of a plain `srun` run. slurm/shapes.txt is
what Slurm 22.05 gives on the test bed, for 300 with seed 1 and 500 with seed 2.
"""

import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RECORDED = Path(__file__).with_name("slurm") / "shapes.txt"
VARIABLES = ("NTASKS", "JOB_NUM_NODES", "TASKS_PER_NODE", "JOB_CPUS_PER_NODE", "CPUS_ON_NODE", "GPUS_ON_NODE")
REFUSED = "refused"

_SCRIPT = """#!/bin/bash
env
for group in $(seq 0 $((${SLURM_HET_SIZE:-1} - 1))); do
    timeout 20 srun ${SLURM_HET_SIZE:+--het-group=$group} \\
        sh -c "echo task $group \\$SLURM_NODEID \\$CUDA_VISIBLE_DEVICES"
done
echo over
"""
_GPUS = (
    *([], [], ["--gres=gpu:{}"], ["--gpus-per-node={}"], ["--gpus={}"], ["--gpus=3"], ["--gpus=4"]),
    *(["--gpus-per-task={}"], ["--gpus-per-task=1", "--gpus-per-node={}"], ["--gpus-per-task={}", "--gpus=4"]),
    *(["--ntasks-per-gpu={}"], ["--ntasks-per-gpu={}", "--gpus={}"], ["--ntasks-per-gpu={}", "--gres=gpu:{}"]),
    ["--gpus-per-task=1", "--gres=gpu:{}"],
)


def _component(rng, most_nodes):
    options = [option.format(rng.randint(1, 2)) for option in rng.choice(_GPUS)]
    for chance, option in (
        (0.6, f"--nodes={rng.randint(1, most_nodes)}"),
        (0.35, f"--ntasks={rng.randint(1, 2 * most_nodes)}"),
        (0.2, f"--ntasks-per-node={rng.randint(1, 3)}"),
        (0.25, f"--cpus-per-task={rng.randint(1, 2)}"),
        (0.3, "--exclusive"),
    ):
        if rng.random() < chance:
            options.append(option)
    if any("gpu" in option for option in options) and rng.random() < 0.1:
        options.append("--cpus-per-gpu=2")
    return " ".join(options) or "--ntasks=1"


def generate(count, seed):
    """Return so many different lines of options. Every fourth is a heterogeneous job."""
    rng = random.Random(seed)
    lines = {}
    while len(lines) < count:
        lines[f"{_component(rng, 2)} : {_component(rng, 2)}" if len(lines) % 4 == 3 else _component(rng, 3)] = None
    return list(lines)


def describe(env, tasks):
    """Return a job's part of a line. `tasks` has the component, the node and the number of GPUs of each task."""
    components = []
    for group in range(int(env.get("SLURM_HET_SIZE", 1))):
        suffix = f"_HET_GROUP_{group}" if "SLURM_HET_SIZE" in env else ""
        # Only the batch script's own node has the last two.
        names = [f"SLURM_{name}{suffix}" for name in VARIABLES[:-2]]
        names += [f"SLURM_{name}" for name in VARIABLES[-2:] if group == 0]
        placed = ",".join(f"{node}/{gpus}" for component, node, gpus in sorted(tasks) if component == group)
        components.append(" ".join([*(env.get(name, "-") for name in names), f"srun={placed or REFUSED}"]))
    return " : ".join(components)


def play(options, folder):
    """Run one job on the idle cluster, and describe it."""
    script, output = Path(folder, "job.sh"), Path(folder, "out")
    script.write_text(_SCRIPT)
    output.write_text("")
    argv = ["sbatch", "--parsable", f"--output={output}", *options.split(), script]
    submitted = subprocess.run(argv, capture_output=True, text=True)
    if submitted.returncode:
        return REFUSED
    deadline = time.monotonic() + 45
    while not output.read_text().endswith("over\n"):
        if time.monotonic() > deadline:  # Slurm accepts some jobs that it can never start.
            subprocess.run(["scancel", submitted.stdout.strip()], check=True)
            return REFUSED
        time.sleep(0.05)
    while subprocess.check_output(["squeue", "--noheader"]):
        time.sleep(0.05)
    text = output.read_text()
    tasks = re.findall(r"^task (\d) (\d) ?(.*)", text, re.MULTILINE)
    env = dict(re.findall(r"^(SLURM_\w+)=(.*)", text, re.MULTILINE))
    return describe(env, [(int(group), int(node), len(re.findall(r"\d+", gpus))) for group, node, gpus in tasks])


def main(count, seed="1"):
    with tempfile.TemporaryDirectory(dir=".") as folder:
        for options in generate(int(count), int(seed)):
            print(f"{options} | {play(options, Path(folder).absolute())}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
