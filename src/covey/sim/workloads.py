"""This module builds the workloads to simulate: tasks as a client would submit them, and how long each one takes."""

import math
import pickle
from array import array
from collections.abc import Iterator, Sequence
from functools import cache
from random import Random
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from covey.formats.submission_building import split_into_submissions
from covey.model.commands import pack_params
from covey.model.task_spec import Command, Function, Submission, Template

Form = Literal["array", "table", "map", "distinct"]
"""How like tasks are submitted: commands as an array, a table or one by one, or functions in one `map`."""

_SLEEP = Template(Command(((b"sleep",),)))
_MAPPED = Template(Function(b"", "sleep"), collect=True, bulk=True)


class Workload(Struct, frozen=True):
    """Holds a run's submissions in order, and the true length of each task."""

    submissions: list[Submission]
    seconds: Sequence[float]  # The index is the task's id, so the first item is unused.
    result: bytes = b""  # Every task returns this.

    @property
    def task_count(self) -> int:
        return len(self.seconds) - 1

    def seconds_by_submission(self) -> Iterator[tuple[Template, Sequence[float]]]:
        """Yield each submission's template, with the lengths of its tasks."""
        first = 1
        for submission in self.submissions:
            yield submission.template, self.seconds[first : first + submission.count]
            first += submission.count


def draw_lengths(count: int, mean: float, variance: float = 0.0, spread: float = 0.0, seed: int = 0) -> "array[float]":
    """Return the lengths of so many tasks, after one unused item.

    With a `variance` they follow a gamma distribution. With a `spread`, which is their standard deviation as a share of
    their mean, they follow a log-normal one.
    """
    rng = Random(seed)
    if spread:
        sigma = math.sqrt(math.log1p(spread * spread))
        mu = math.log(mean) - sigma * sigma / 2
        return array("d", (math.exp(rng.gauss(mu, sigma)) for _ in range(count + 1)))
    if variance:
        shape = mean * mean / variance
        scale = variance / mean
        return array("d", (rng.gammavariate(shape, scale) for _ in range(count + 1)))
    return array("d", [mean]) * (count + 1)


def synthetic_workload(seconds: Sequence[float], form: Form = "array", result_bytes: int = 0) -> Workload:
    """Return independent tasks of the lengths from `draw_lengths`, as they are submitted in this form.

    Distinct tasks state their lengths as estimates. The others share one template, and so cannot.
    """
    count = len(seconds) - 1
    if form == "array":
        return Workload([Submission(_SLEEP, count, index=(1, 1))], seconds)
    if form == "distinct":
        alone = cache(lambda length: Submission(replace(_SLEEP, estimate=length), 1))
        return Workload(list(map(alone, seconds[1:])), seconds)
    if form == "table":
        return Workload(split_into_submissions(_SLEEP, [pack_params([b"sample-0001", b"1.25"])] * count), seconds)
    submissions = split_into_submissions(_MAPPED, [pickle.dumps((1.25,))] * count)
    return Workload(submissions, seconds, pickle.dumps(bytes(result_bytes)))


def workload_from_estimates(submissions: list[Submission], default: float = math.nan) -> Workload:
    """Return a workload in which each task takes as long as its estimate says, or else `default` seconds."""
    seconds = array("d", [0.0])
    for submission in submissions:
        estimate = submission.template.estimate
        length = default if estimate is None else estimate
        seconds += array("d", [length]) * submission.count
    return Workload(submissions, seconds)
