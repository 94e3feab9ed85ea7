"""Time a six-stage pipeline for materials discovery, like MOFA, under each routing. See docs/performance.md."""

import argparse
import os
import tempfile
import time
from operator import mul
from random import Random
from typing import NamedTuple

from msgspec.structs import replace

import covey
from covey.model.nodes import Capacity
from covey.model.task_spec import GPU, Command, Function, Needs, Submission, Template
from covey.policies import Adaptive, Static, Uniform
from covey.sim.simulation import Cluster, simulate
from covey.sim.workloads import Workload, draw_lengths, workload_from_estimates
from covey.store.run_directory import RunDir


class Stage(NamedTuple):
    """Describes the tasks of one stage."""

    name: str
    gpus: int
    nodes: int
    seconds: float
    outputs: float  # The next stage has this many tasks for each task of this one.


class Size(NamedTuple):
    """Describes the cluster, and how much work it gets."""

    nodes: int
    cores: int
    gpus: int
    inputs: int
    pace: float  # The seconds of every stage are multiplied by this.


STAGES = [
    Stage("generate", 1, 0, 0.0037, 1),
    Stage("process", 0, 0, 0.0012, 0.228),
    Stage("assemble", 0, 0, 0.03, 0.125),
    Stage("validate", 1, 0, 2.24, 0.086),
    Stage("optimise", 0, 2, 15.17, 0.0035),
    Stage("estimate", 0, 0, 21, 1),
]
SPREAD = 0.5
FULL = Size(nodes=32, cores=102, gpus=12, inputs=120_000, pace=1)
SMALL = Size(nodes=12, cores=4, gpus=2, inputs=6_000, pace=0.2)


class EvenGroups(Adaptive):
    """Routes adaptively, with four nodes below each manager."""

    def split(self, nodes, depth):
        return [nodes[first : first + 4] for first in range(0, len(nodes), 4)]


def routings(nodes):
    equal = {stage.name: 1 for stage in STAGES}
    return {
        "adaptive": Adaptive(),
        "uniform": Uniform(),
        "static, equal shares": Static(equal),
        "static, tuned": Static(equal | {"optimise": nodes - 6, "validate": 2}),
        "adaptive, groups of 4": EvenGroups(),
    }


def draw(size):
    """Yield each stage with its tasks' inputs, which are positions in the stage before, or None in the first."""
    rng = Random(0)
    inputs = [None] * size.inputs
    for stage in STAGES:
        yield stage, inputs
        inputs = sorted(rng.sample(range(len(inputs)), max(1, round(len(inputs) * stage.outputs))))


def simulated(size, routing, cpus=None, estimates="exact"):
    """Return the simulated makespan. Unless the `estimates` are exact, lengths are spread around those of `STAGES`."""
    tasks = []
    previous_first = None  # This is the first id of the stage before.
    first = 1
    for stage, inputs in draw(size):
        work = Command(((b"sleep",),)) if stage.nodes else Function(b"", stage.name)
        needs = Needs(gpus=stage.gpus * GPU, nodes=stage.nodes)
        template = Template(work, "", needs, True, estimate=stage.seconds * size.pace, tags=(stage.name,))
        if previous_first:
            tasks += [Submission(template, 1, after=((-(previous_first + position), 1),)) for position in inputs]
        else:
            tasks.append(Submission(template, len(inputs), index=(0, 1)))
        previous_first = first
        first += len(inputs)
    cluster = Cluster([Capacity(size.cores, size.gpus)] * size.nodes, depth=2, cpus=cpus)
    load = workload_from_estimates(tasks)
    if estimates != "exact":
        if estimates == "none":
            tasks = [replace(each, template=replace(each.template, estimate=None)) for each in tasks]
        load = Workload(tasks, list(map(mul, load.seconds, draw_lengths(load.task_count, 1, spread=SPREAD))))
    return simulate(load, cluster, [] if type(routing) is Adaptive else [routing]).makespan_s


def measured(size, routing):
    """Return the makespan on local launchers, where tasks only sleep and GPUs are only counted.

    As in the simulation, the time begins once the workers are up.
    """
    pilot = f"local:nodes={size.nodes},cores={size.cores},gpus={size.gpus}"
    with (
        tempfile.TemporaryDirectory() as folder,
        covey.Ensemble(dir=f"{folder}/run", pilots=[pilot], depth=2, routing=routing) as ensemble,
    ):
        start_workers(ensemble, size)
        began = time.monotonic()
        futures = []
        previous = []
        for stage, inputs in draw(size):
            previous = submit_stage(ensemble, stage, stage.seconds * size.pace, inputs, previous)
            futures += previous
        for future in futures:
            future.result()
        return time.monotonic() - began


def start_workers(ensemble, size):
    """Wait for the launchers, and then fill them once with each stage's functions."""
    while sum(node.state == "up" and node.role == "launcher" for node in RunDir(ensemble.dir).nodes()) < size.nodes:
        time.sleep(0.05)
    for stage in STAGES:
        if not stage.nodes:
            executor = ensemble.options(gpus=stage.gpus, estimate=0.2, tags=[stage.name])
            per_node = size.gpus if stage.gpus else size.cores
            list(executor.map(time.sleep, [0.2] * size.nodes * per_node))


def submit_stage(ensemble, stage, seconds, inputs, previous):
    """Submit a stage's tasks, and return their futures. `previous` has those of the stage before."""
    needs = {"nodes": stage.nodes} if stage.nodes else {"gpus": stage.gpus}
    base = ensemble.options(**needs, estimate=seconds, tags=[stage.name])
    executors = [base if position is None else base.options(after=[previous[position]]) for position in inputs]
    if stage.nodes:
        return [executor.command(["sleep", str(seconds)]) for executor in executors]
    return [executor.submit(time.sleep, seconds) for executor in executors]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real", action="store_true", help="a small pipeline, on local launchers and simulated")
    parser.add_argument("--routing", action="append", choices=routings(FULL.nodes))
    parser.add_argument("--estimates", choices=("exact", "means", "none"), default="exact", help="when simulated")
    args = parser.parse_args()
    size = SMALL if args.real else FULL
    stages = list(draw(size))
    gpu_seconds = sum(len(inputs) * stage.seconds * (stage.gpus + stage.nodes * size.gpus) for stage, inputs in stages)
    busy = gpu_seconds * size.pace / (size.nodes * size.gpus)
    bound = max(busy, size.pace * sum(stage.seconds for stage in STAGES))
    print(", ".join(f"{len(inputs):,} {stage.name}" for stage, inputs in stages), f"; lower bound {bound:.1f} s")

    policies = routings(size.nodes)
    columns = ["routing", "makespan", "over the bound", "GPU use"]
    default_names = list(policies)
    if args.real:
        columns.append("simulated")
        default_names = default_names[:3]  # The others are tuned for the full size.
    print(f"| {' | '.join(columns)} |")
    print("|" + " --- |" * len(columns))
    for name in args.routing or default_names:
        seconds = measured(size, policies[name]) if args.real else simulated(size, policies[name], None, args.estimates)
        row = f"| {name} | {seconds:.1f} s | {seconds / bound:.2f} | {busy / seconds:.1%} |"
        if args.real:
            row += f" {simulated(size, policies[name], cpus=len(os.sched_getaffinity(0))):.1f} s |"
        print(row, flush=True)


if __name__ == "__main__":
    main()
