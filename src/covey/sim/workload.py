"""Seeded trees and tasks, with as much variety in as few tasks as can be."""

import math
from random import Random
from typing import Literal

from msgspec import Struct

from covey.model.journal_records import TreeConfig
from covey.model.nodes import Capacity, Hardware, TreeSpec, plan_tree
from covey.model.task_spec import GPU, Block, Command, Failure, Function, Needs, Template
from covey.policies import Order, Routing
from covey.policies.names import BUILT_IN
from covey.sim.executor import Attempt

LICENCE = "licence"
Fate = Literal["good", "flaky", "broken", "hangs", "hungry", "shared"]
_FATES: list[Fate] = ["flaky", "flaky", "broken", "hangs", "hungry", "shared"]
_WIDE = [
    Needs(nodes=1),
    Needs(nodes=2),
    Needs(nodes=3, ranks=4),
    Needs(ranks=5),
    Needs(gpus=GPU, ranks=3),
    Needs(ranks=3, memory=2, spread=True),
]


class SimTask(Struct, eq=False):
    """What a client means by one Tasks, known apart from what the root makes of it."""

    template: Template
    count: int
    seconds: float
    fate: Fate
    after: list[tuple["SimTask", int, int]] = []  # each with an offset and a count
    inputs: list[tuple["SimTask", int]] = []
    max_failures: int = 0
    first: int = 0  # 0: not in the journal


def draw_settings(rng: Random) -> TreeConfig:
    depth = rng.randrange(4)
    kinds = [Capacity(1, 0, 4), Capacity(2, 1, 8), Capacity(4, 2, 8, (2, 2)), Capacity(3, 0, 16)]
    capacities = rng.sample(kinds, rng.randint(1, 2))
    count = rng.randint(1, 2 + depth) if depth else 1
    nodes = [rng.choice(capacities) for _ in range(count)]
    launchers = [TreeSpec(f"n{n}", Hardware(node, tuple(range(node.cores)))) for n, node in enumerate(nodes, 1)]
    resources = ((LICENCE, rng.randint(1, 3)),)
    return TreeConfig(plan_tree(launchers, depth), depth, resources, lost_after=10.0, grace=rng.choice([15.0, 60.0]))


def draw_policies(rng: Random) -> tuple[list[Routing], list[Order]]:
    """Half of all runs have the default ones."""
    if rng.random() < 0.5:
        return [], []
    routings = [rng.choice([*BUILT_IN["routing"].values()])(push=rng.choice([None, True, False])) for _ in range(2)]
    orders = [rng.choice([*BUILT_IN["order"].values()])(backfill=rng.random() < 0.7) for _ in range(2)]
    return routings[: rng.randrange(3)], orders[: rng.randrange(3)]


def value_of(id: int, epoch: int) -> bytes:
    return b"%d@%d" % (id, epoch)


class Workload:
    def __init__(self, rng: Random, settings: TreeConfig) -> None:
        self._rng = rng
        self.jobs: dict[str | None, SimTask] = {}  # by their templates' names
        self.mended = False  # the user has mended what was broken, for a rescue run
        names = [plan.name for plan in settings.plan.walk() if plan.hardware]
        self.sick = rng.choice(names) if rng.random() < 0.15 else None
        self._wide = rng.choice([0.0, 0.0, 0.6])  # how many jobs have teams, beyond the usual few
        self._trouble = rng.choice([0.0, 0.15, 0.5])
        self.caution = rng.choice([0.0, 0.2, 0.8])  # how many submissions have `max_failures`

    def draw_job(self, context: str, collect: bool) -> SimTask:
        rng = self._rng
        fate = rng.choice(_FATES) if rng.random() < self._trouble else "good"
        seconds = rng.choice([0.0005, 0.0005, 0.0005, 0.01, 0.01, 0.3, 0.3, 1.0, 1.0, 3.0, 30.0])
        count = rng.choice([1, 1, 2, 5, 12] if seconds > 0.1 or fate != "good" else [1, 3, 12, 40])
        count = min(count, 2) if seconds > 10 else count
        limited = fate == "hangs" or rng.random() < 0.1
        template = Template(
            Function(b"", f"f{seconds}") if collect else Command(((b"c%g" % seconds,),)),
            context,
            self._draw_needs(fate),
            collect,
            priority=rng.choice([0, 0, 0, 1, -1]),
            retries=rng.choice([0, 0, 1, 3] if self.sick is None else [1, 3]),
            timeout=2.0 if limited and count % 2 else None,
            stall=2.0 if limited and not count % 2 else None,
            estimate=rng.choice([None, seconds]),
            name=f"j{len(self.jobs)}",
            tags=(rng.choice("ab"),),
            executor="thread" if fate == "shared" else "process",
        )
        job = self.jobs[template.name] = SimTask(template, count, seconds, fate)
        return job

    def _draw_needs(self, fate: Fate) -> Needs:
        if fate == "hungry":
            return Needs(memory=1)
        if self._rng.random() < self._wide:
            return self._rng.choice(_WIDE)
        if self._rng.random() < 0.5:
            return Needs()
        return self._rng.choice(
            [
                Needs(cores=2),
                Needs(cores=2, ranks=2),
                *_WIDE,
                Needs(gpus=GPU),
                Needs(gpus=GPU // 2),
                Needs(gpus=300, ranks=2),
                Needs(memory=3),
                Needs(resources=((LICENCE, 1),)),
                Needs(resources=((LICENCE, 2),)),
                Needs(resources=(("%2", 1),)),
            ]
        )

    def attempt(self, node: str, block: Block, id: int) -> Attempt:
        rng, job = self._rng, self.jobs[block.template.name]
        attempt = Attempt(job.seconds * rng.uniform(0.2, 1.5), value_of(id, block.epoch), dying=rng.random() ** 4)
        luck = rng.random()
        if luck < 0.02:
            attempt.seconds += 0.5  # a slow one among quick ones
        elif luck < 0.06:
            attempt.warm_up = 0.1
        elif luck < 0.1:
            attempt.output = b"hello\n"
        fate = "good" if self.mended else job.fate
        if fate == "broken" or (fate == "flaky" and rng.random() < 0.5) or (node == self.sick and not self.mended):
            attempt.failure = Failure("exit", "exited with status 1", 1)
        elif fate == "shared" and block.template.executor == "thread":
            attempt.failure = Failure("crash", "its worker died", -11, shared=True)
        elif fate == "hangs" and rng.random() < 0.7:
            attempt.seconds = math.inf
        elif fate == "hungry":
            attempt.memory, attempt.seconds = 3, attempt.seconds + 0.3
        return attempt
