"""This module builds the workloads to simulate: tasks as a client would submit them, and how long each one takes."""

import math
from array import array
from collections.abc import Iterator, Sequence
from random import Random

from msgspec import Struct
from msgspec.structs import replace

from covey.model.task_spec import Command, Submission, Template

_SLEEP = Template(Command(((b"sleep",),)))


class Workload(Struct, frozen=True):
    """Holds a run's submissions in order, and the true length of each task."""

    submissions: list[Submission]
    seconds: Sequence[float]  # The index is the task's id, so the first item is unused.

    @property
    def task_count(self) -> int:
        return len(self.seconds) - 1

    def seconds_by_submission(self) -> Iterator[tuple[Template, Sequence[float]]]:
        """Yield each submission's template, with the lengths of its tasks."""
        first = 1
        for submission in self.submissions:
            yield submission.template, self.seconds[first : first + submission.count]
            first += submission.count


def synthetic_workload(
    count: int, mean: float, variance: float = 0.0, distinct: bool = False, seed: int = 0, base: Template = _SLEEP
) -> Workload:
    """Return independent tasks with this mean length. Lengths that vary are gamma-distributed.

    The tasks are one array, or if `distinct` each is a submission of its own. Distinct tasks state their lengths as
    estimates. Those of an array share one template, and so cannot.
    """
    if variance:
        rng = Random(seed)
        shape = mean * mean / variance
        scale = variance / mean
        seconds = array("d", (rng.gammavariate(shape, scale) for _ in range(count + 1)))
    else:
        seconds = array("d", [mean]) * (count + 1)
    if not distinct:
        return Workload([Submission(base, count, index=(1, 1))], seconds)
    if not variance:
        return Workload([Submission(replace(base, estimate=mean), 1)] * count, seconds)
    return Workload([Submission(replace(base, estimate=seconds[id]), 1) for id in range(1, count + 1)], seconds)


def workload_from_estimates(submissions: list[Submission], default: float = math.nan) -> Workload:
    """Return a workload in which each task takes as long as its estimate says, or else `default` seconds."""
    seconds = array("d", [0.0])
    for submission in submissions:
        estimate = submission.template.estimate
        length = default if estimate is None else estimate
        seconds += array("d", [length]) * submission.count
    return Workload(submissions, seconds)
