"""This module draws a scenario's tasks and how each attempt goes, with much variety in few tasks."""

import math
from random import Random
from signal import SIGSEGV
from typing import Literal, NamedTuple

from msgspec import Struct

from covey.model.journal_records import TreeConfig
from covey.model.task_spec import GPU, Block, Command, Failure, Function, Needs, Template
from fault_testing.fake_executor import AttemptPlan
from fault_testing.random_trees import LICENCE

Defect = Literal["flaky", "broken", "hangs", "exceeds_memory", "crashes_shared_worker"]

# In each of these lists, an item that is repeated is that much more likely.
_DEFECTS: list[Defect] = ["flaky", "flaky", "broken", "hangs", "exceeds_memory", "crashes_shared_worker"]
_SECONDS = [0.0005, 0.0005, 0.0005, 0.01, 0.01, 0.3, 0.3, 1.0, 1.0, 3.0, 30.0]
_GANG_NEEDS = [
    Needs(nodes=1),
    Needs(nodes=2),
    Needs(nodes=3, ranks=4),
    Needs(ranks=5),
    Needs(gpus=GPU, ranks=3),
    Needs(ranks=3, memory=2, spread=True),
]
_VARIED_NEEDS = [
    Needs(cores=2),
    Needs(cores=2, ranks=2),
    *_GANG_NEEDS,
    Needs(gpus=GPU),
    Needs(gpus=GPU // 2),
    Needs(gpus=300, ranks=2),
    Needs(memory=3),
    Needs(resources=((LICENCE, 1),)),
    Needs(resources=((LICENCE, 2),)),
    Needs(resources=(("%2", 1),)),  # This is an array's throttle, which lets two tasks run at once.
]
_TIME_LIMIT = 2.0
_MEMORY_LIMIT = 1


class Dependency(NamedTuple):
    """Names consecutive tasks of an array by their place in it, since they may have no ids yet."""

    array: "TaskArray"
    offset: int
    length: int = 1

    @property
    def ids(self) -> range:
        first = self.array.first + self.offset
        return range(first, first + self.length)


class TaskArray(Struct, eq=False):
    """Holds what a client meant by one submission, apart from what the root has made of it."""

    template: Template
    count: int
    seconds: float
    defect: Defect | None
    after: list[Dependency] = []
    inputs: list[Dependency] = []  # Each of these is one task, whose result is passed in.
    max_failures: int = 0
    first: int = 0  # This is the first id, or 0 while the root's journal does not have the submission.

    @property
    def ids(self) -> range:
        return range(self.first, self.first + self.count)


def expected_result(id: int, epoch: int) -> bytes:
    """Return the result of a successful attempt. It names the task and the epoch, so a stale one shows.

    It begins as a pickle does, since only those travel in bulk.
    """
    return b"\x80%d@%d" % (id, epoch)


class RandomTasks:
    """Draws the arrays that clients submit, and the course of each attempt."""

    def __init__(self, rng: Random, config: TreeConfig) -> None:
        self._rng = rng
        self.arrays: dict[str | None, TaskArray] = {}  # The key is the template's name.
        self.repaired = False
        launchers = [spec.name for spec in config.tree.walk() if spec.hardware]
        self.faulty_node = rng.choice(launchers) if rng.random() < 0.15 else None  # Every attempt fails there.

        # Each of these is a share of all arrays or requests.
        self._extra_gang_rate = rng.choice([0.0, 0.0, 0.6])
        self._defect_rate = rng.choice([0.0, 0.15, 0.5])
        self._max_failures_rate = rng.choice([0.0, 0.2, 0.8])
        self._bag_rate = rng.choice([0.0, 0.0, 0.7])  # A bag keeps all nodes busy, so that its reports are held back.

    def repair(self) -> None:
        """Let tasks succeed from now on, as a user does who mends them and the faulty node before resuming the run."""
        self.repaired = True

    # Submissions.

    def draw_max_failures(self) -> int:
        """Return the `max_failures` of one request. It is 0 if the request has no limit."""
        if self._rng.random() < self._max_failures_rate:
            return self._rng.choice([1, 2, 9])
        return 0

    def draw_array(self, context: str, collect: bool) -> TaskArray:
        """Return a new array, of functions if its results are to be collected and otherwise of commands."""
        rng = self._rng
        defect = rng.choice(_DEFECTS) if rng.random() < self._defect_rate else None
        seconds = rng.choice(_SECONDS)
        count = self._draw_count(seconds, defect)
        needs = self._draw_needs(defect)
        if not defect and rng.random() < self._bag_rate:
            seconds, count, needs = rng.choice([0.1, 0.3, 1.0]), rng.choice([12, 30]), Needs()
        timeout = stall = None
        if defect == "hangs" or rng.random() < 0.1:
            if count % 2:
                timeout = _TIME_LIMIT
            else:
                stall = _TIME_LIMIT

        # The work is named for its length, so that an order policy can learn durations from names.
        work = Function(b"", f"f{seconds}") if collect else Command(((b"c%g" % seconds,),))
        template = Template(
            work,
            context,
            needs,
            collect,
            priority=rng.choice([0, 0, 0, 1, -1]),
            retries=rng.choice([1, 3] if self.faulty_node else [0, 0, 1, 3]),
            timeout=timeout,
            stall=stall,
            estimate=rng.choice([None, seconds]),
            name=f"j{len(self.arrays)}",
            tags=(rng.choice("ab"),),
            bulk=collect and rng.random() < 0.5,
            executor="thread" if defect == "crashes_shared_worker" else "process",
        )
        array = self.arrays[template.name] = TaskArray(template, count, seconds, defect)
        return array

    def _draw_count(self, seconds: float, defect: Defect | None) -> int:
        """Return the size of an array. Only those of quick, sound tasks are large, so that the run stays short."""
        if seconds <= 0.1 and not defect:
            return self._rng.choice([1, 3, 12, 40])
        count = self._rng.choice([1, 1, 2, 5, 12, 20])
        return min(count, 2) if seconds > 10 else count

    def _draw_needs(self, defect: Defect | None) -> Needs:
        if defect == "exceeds_memory":
            return Needs(memory=_MEMORY_LIMIT)
        if self._rng.random() < self._extra_gang_rate:
            return self._rng.choice(_GANG_NEEDS)
        if self._rng.random() < 0.5:
            return Needs()
        return self._rng.choice(_VARIED_NEEDS)

    # Attempts.

    def draw_attempt(self, node: str, block: Block, id: int) -> AttemptPlan:
        """Return how a task will go that is starting on this node."""
        rng = self._rng
        array = self.arrays[block.template.name]
        seconds = array.seconds * rng.uniform(0.2, 1.5)
        attempt = AttemptPlan(seconds, expected_result(id, block.epoch), kill_seconds=rng.random() ** 4)
        chance = rng.random()
        if chance < 0.02:
            attempt.seconds += 0.5  # This puts a slow task in a batch of quick ones.
        elif chance < 0.06:
            attempt.worker_startup_seconds = 0.1
        elif chance < 0.1:
            attempt.output = b"hello\n"
        if not self.repaired:
            self._apply_defect(attempt, array.defect, node, block)
        return attempt

    def _apply_defect(self, attempt: AttemptPlan, defect: Defect | None, node: str, block: Block) -> None:
        task_fails = defect == "broken" or (defect == "flaky" and self._rng.random() < 0.5)
        if task_fails or node == self.faulty_node:
            attempt.failure = Failure("exit", "exited with status 1", 1)
        elif defect == "crashes_shared_worker" and block.template.executor == "thread":
            attempt.failure = Failure("crash", "its worker died", -SIGSEGV, shared=True)
        elif defect == "hangs" and self._rng.random() < 0.7:
            attempt.seconds = math.inf
        elif defect == "exceeds_memory":
            attempt.memory = 3 * _MEMORY_LIMIT
            attempt.seconds += 0.3  # It has to last until its memory is sampled.
