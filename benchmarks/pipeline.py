"""A six-stage pipeline for materials discovery, like MOFA, under each routing. See docs/policies.md."""

import argparse
import os
import tempfile
import time
from random import Random
from typing import NamedTuple

import covey
from covey.model.nodes import Capacity
from covey.model.task_spec import GPU, Command, Function, Needs, Submission, Template
from covey.policies import Adaptive, Static, Uniform
from covey.sim.loads import estimated
from covey.sim.simulation import Cluster, simulate
from covey.store.run_directory import RunDir


class Stage(NamedTuple):
    name: str
    gpus: int
    nodes: int
    seconds: float
    outputs: float  # for each input


class Size(NamedTuple):
    nodes: int
    cores: int
    gpus: int
    inputs: int
    pace: float  # times the stated seconds


STAGES = [
    Stage("generate", 1, 0, 0.0037, 1),
    Stage("process", 0, 0, 0.0012, 0.228),
    Stage("assemble", 0, 0, 0.03, 0.125),
    Stage("validate", 1, 0, 2.24, 0.086),
    Stage("optimise", 0, 2, 15.17, 0.0035),
    Stage("estimate", 0, 0, 21, 1),
]
FULL, SMALL = Size(32, 102, 12, 120_000, 1), Size(12, 4, 2, 6_000, 0.2)


class EvenGroups(Adaptive):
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
    """Each stage, with the position in the stage before of each of its tasks' inputs."""
    rng, inputs = Random(0), [None] * size.inputs
    for stage in STAGES:
        yield stage, inputs
        inputs = sorted(rng.sample(range(len(inputs)), max(1, round(len(inputs) * stage.outputs))))


def simulated(size, routing, cpus=None):
    tasks, before, first = [], 0, 1
    for stage, inputs in draw(size):
        work = Command(((b"sleep",),)) if stage.nodes else Function(b"", stage.name)
        needs = Needs(gpus=stage.gpus * GPU, nodes=stage.nodes)
        template = Template(work, "", needs, True, estimate=stage.seconds * size.pace, tags=(stage.name,))
        if before:
            tasks += [Submission(template, 1, after=((-(before + position), 1),)) for position in inputs]
        else:
            tasks.append(Submission(template, len(inputs), index=(0, 1)))
        before, first = first, first + len(inputs)
    cluster = Cluster([Capacity(size.cores, size.gpus)] * size.nodes, depth=2, cpus=cpus)
    return simulate(estimated(tasks), cluster, [] if type(routing) is Adaptive else [routing]).makespan_s


def measured(size, routing):
    """Tasks sleep, and the GPUs are only counted. As in the simulation, the time begins once the workers are up."""
    pilot = f"local:nodes={size.nodes},cores={size.cores},gpus={size.gpus}"
    with (
        tempfile.TemporaryDirectory() as folder,
        covey.Ensemble(dir=f"{folder}/run", pilots=[pilot], depth=2, routing=routing) as ensemble,
    ):
        while sum(node.state == "up" and node.role == "launcher" for node in RunDir(ensemble.dir).nodes()) < size.nodes:
            time.sleep(0.05)
        for stage in (stage for stage in STAGES if not stage.nodes):
            view = ensemble.options(gpus=stage.gpus, estimate=0.2, tags=[stage.name])
            list(view.map(time.sleep, [0.2] * size.nodes * (size.gpus if stage.gpus else size.cores)))
        began, before, futures = time.monotonic(), [], []
        for stage, inputs in draw(size):
            seconds = stage.seconds * size.pace
            needs = {"nodes": stage.nodes} if stage.nodes else {"gpus": stage.gpus}
            view = ensemble.options(**needs, estimate=seconds, tags=[stage.name])
            views = [view if position is None else view.options(after=[before[position]]) for position in inputs]
            sleep = ["sleep", str(seconds)]
            before = [view.command(sleep) if stage.nodes else view.submit(time.sleep, seconds) for view in views]
            futures += before
        for future in futures:
            future.result()
        return time.monotonic() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real", action="store_true", help="a small pipeline, on local launchers and simulated")
    parser.add_argument("--routing", action="append", choices=routings(FULL.nodes))
    args = parser.parse_args()
    size = SMALL if args.real else FULL
    work = sum(len(inputs) * s.seconds * (s.gpus + s.nodes * size.gpus) for s, inputs in draw(size))
    busy = work * size.pace / (size.nodes * size.gpus)
    bound = max(busy, size.pace * sum(stage.seconds for stage in STAGES))
    print(", ".join(f"{len(inputs):,} {stage.name}" for stage, inputs in draw(size)), f"; lower bound {bound:.1f} s")
    print(f"| routing | makespan | over the bound | GPU use |{' simulated |' * args.real}")
    print(f"|{' --- |' * (4 + args.real)}")
    policies = routings(size.nodes)
    for name in args.routing or list(policies)[: 3 if args.real else None]:
        seconds = measured(size, policies[name]) if args.real else simulated(size, policies[name])
        beside = f" {simulated(size, policies[name], len(os.sched_getaffinity(0))):.1f} s |" if args.real else ""
        print(f"| {name} | {seconds:.1f} s | {seconds / bound:.2f} | {busy / seconds:.1%} |{beside}", flush=True)


if __name__ == "__main__":
    main()
