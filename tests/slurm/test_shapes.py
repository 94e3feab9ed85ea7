"""covey sizes jobs and their steps as Slurm did, for the generated combinations of options in shapes.txt.

All of them are worked out in this process, as for an idle cluster. A sample also runs as real jobs.
"""

import re
import shlex
import sys
from collections import Counter
from types import SimpleNamespace

import slurm_shapes
from support import covey

from covey.executors.command import slurm_script
from covey.model.nodes import Capacity
from covey.model.slurm_job import SlurmJob
from covey.model.task_spec import GPU, GangMember
from covey.slurm_compat.cluster import Cluster
from covey.slurm_compat.commands import srun
from covey.slurm_compat.errors import SlurmError
from covey.slurm_compat.jobs.sizing import size_job
from covey.slurm_compat.parsing.hetjobs import read_components
from covey.slurm_compat.parsing.options import SBATCH
from covey.slurm_compat.request import decode_env
from covey.slurm_compat.steps.job_allocation import JobAllocation
from covey.slurm_compat.steps.tasks import make_tasks

NODE = Capacity(4, 2, 4 << 30)
RECORDED = dict(line.split(" | ") for line in slurm_shapes.RECORDED.read_text().splitlines())


def gang_for(needs):
    """Return what the root gives a task on idle nodes."""
    amounts = [(member.cores, member.gpus // GPU) for member in needs.parts or [needs]]
    if needs.nodes:
        amounts = [(NODE.cores, NODE.gpus)] * needs.nodes
    return [
        GangMember(f"n{number}", f"n{number}", 1, cores, gpus=tuple(map(str, range(gpus))), vendor="nvidia")
        for number, (cores, gpus) in enumerate(amounts)
    ]


def tasks_of_plain_srun(allocation, env, group):
    argv = [f"--het-group={group}", "true"] if allocation.is_hetjob else ["true"]
    request = SimpleNamespace(argv=argv, env=env, report=lambda text: None)
    try:
        components = srun._step_components(request, allocation, srun._read_sections(request), srun._Caller.INSIDE)
        step = SimpleNamespace(shares_by_component=allocation._take(components, allocation._all_resources()))
    except SlurmError:
        return []
    masks = [
        (int(task.env["SLURM_NODEID"]), task.env.get("CUDA_VISIBLE_DEVICES", ""))
        for task in make_tasks(allocation, step, components)
    ]
    return [(group, node, sum(map(str.isdigit, mask))) for node, mask in masks]


def work_out(options):
    try:
        size, _ = size_job(read_components(SBATCH, options.split(), {})[0], Cluster([[NODE] * 4], {}, False))
    except SlurmError:
        return slurm_shapes.REFUSED
    job = SlurmJob("batch", b"job", size.components)
    nodes = slurm_script.job_nodes(job, gang_for(size.needs))
    env = decode_env(slurm_script.job_variables(job, nodes) | slurm_script._script_variables(job, nodes[0][0]))
    allocation = JobAllocation(1, 1, job, nodes, None, None)
    tasks = [task for group in range(len(nodes)) for task in tasks_of_plain_srun(allocation, env, group)]
    return slurm_shapes.describe(env, tasks)


def compare(options, slurm, ours):
    """Return in which known way the two differ, if they do."""
    if slurm == slurm_shapes.REFUSED != ours:
        has_ratio = "--gpus-per-task" in options or "--ntasks-per-gpu" in options
        return "Slurm 22.05 refuses a ratio of tasks and GPUs" if has_ratio else options
    for position, component in enumerate(options.split(" : ")):
        if "--exclusive" in component and "gpu" not in component:  # Slurm sets no mask, and covey one of all GPUs.
            slurm, ours = (_without_gpus(text, position) for text in (slurm, ours))
    if slurm == ours:
        return "same"
    if "srun=refused" in slurm:
        return "Slurm grants a job in which it refuses a plain srun"
    if "--ntasks-per-gpu" in options and ("--cpus-per-task" in options or "--ntasks=" in options):
        return "Slurm heeds only one of --ntasks-per-gpu and another count"
    if "--gpus-per-task=1" in options and slurm.endswith("/2") and slurm[:-1] == ours[:-1]:
        return "Slurm shows the last task a GPU that is left over"
    return f"{options}: {slurm} | {ours}"


def _without_gpus(description, position):
    components = description.split(" : ")
    return " : ".join(re.sub(r"/\d", "", each) if at == position else each for at, each in enumerate(components))


def test_all_combinations():
    assert list(RECORDED) == list(dict.fromkeys(slurm_shapes.generate(300, 1) + slurm_shapes.generate(500, 2)))
    assert Counter(compare(options, slurm, work_out(options)) for options, slurm in RECORDED.items()) == {
        "same": 626,
        "Slurm 22.05 refuses a ratio of tasks and GPUs": 90,
        "Slurm grants a job in which it refuses a plain srun": 17,
        "Slurm heeds only one of --ntasks-per-gpu and another count": 10,
        "Slurm shows the last task a GPU that is left over": 3,
    }


def test_real_jobs_get_what_was_worked_out(workdir):
    line = shlex.join([sys.executable, slurm_shapes.__file__, "12"])
    played = covey("sbatch", "--pilot", "local:nodes=4,cores=4,gpus=2,memory=4G", "--shell", line).stdout
    assert played.splitlines() == [f"{options} | {work_out(options)}" for options in slurm_shapes.generate(12, 1)]
