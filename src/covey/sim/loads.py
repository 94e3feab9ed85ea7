"""What is simulated: tasks as a client would submit them, and how long each one takes."""

import math
from array import array
from collections.abc import Iterator, Sequence
from random import Random

from msgspec import Struct
from msgspec.structs import replace

from covey.model.task_spec import Command, Submission, Template

_SLEEP = Template(Command(((b"sleep",),)))


class Load(Struct, frozen=True):
    tasks: list[Submission]
    seconds: Sequence[float]  # by id, so that the first item is unused

    def parts(self) -> Iterator[tuple[Template, Sequence[float]]]:
        first = 1
        for tasks in self.tasks:
            yield tasks.template, self.seconds[first : first + tasks.count]
            first += tasks.count


def synthetic(
    count: int, mean: float, variance: float = 0.0, distinct: bool = False, seed: int = 0, base: Template = _SLEEP
) -> Load:
    """One array, or as many submissions as tasks. Lengths that vary are gamma-distributed.

    Distinct tasks state their lengths as estimates. Those of an array share one template, and so cannot.
    """
    if variance:
        draw = Random(seed).gammavariate
        seconds = array("d", (draw(mean * mean / variance, variance / mean) for _ in range(count + 1)))
    else:
        seconds = array("d", [mean]) * (count + 1)
    if not distinct:
        return Load([Submission(base, count, index=(1, 1))], seconds)
    if not variance:
        return Load([Submission(replace(base, estimate=mean), 1)] * count, seconds)
    return Load([Submission(replace(base, estimate=seconds[id]), 1) for id in range(1, count + 1)], seconds)


def estimated(tasks: list[Submission], default: float = math.nan) -> Load:
    """Each task takes as long as its estimate says, or else `default`."""
    seconds = array("d", [0.0])
    for each in tasks:
        seconds += array("d", [default if each.template.estimate is None else each.template.estimate]) * each.count
    return Load(tasks, seconds)
