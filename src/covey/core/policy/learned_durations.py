"""This module learns how long tasks take, from those that have ended.

A task is known by three names, each wider than the last: its own, its own without numbers, and its function or
program. The narrowest that has been timed gives its duration.
"""

import re

from msgspec import Struct

from covey.model.commands import name_of
from covey.model.task_spec import Block, Command
from covey.model.tree_messages import DurationStats

KINDS = 200_000
"""How many names are remembered. Those of the narrowest width may take only half of them."""

_DRIFT = 1.1  # A mean is revised, and queues are ranked again, once it is out by this factor.
_NAME_LENGTH = 300
_NUMBER = re.compile(r"\d+(?:\.\d+)?")

Kind = tuple[int, str]
"""How wide a name is, from 0 to 2, and the name."""


class Learned(Struct, frozen=True, gc=False):
    """A task's duration, with the width of the name under which it was learned."""

    width: int
    seconds: float


class _Timings:
    """What is known of one kind of task."""

    __slots__ = ("count", "mean", "reported_count", "reported_seconds", "seconds")

    def __init__(self) -> None:
        self.count = 0
        self.seconds = 0.0
        self.mean = -1.0  # It is only revised when it has drifted, and the first timing always revises it.
        self.reported_count = 0
        self.reported_seconds = 0.0


class Durations:
    """The mean durations of the kinds of task that one machine has run, or has heard of."""

    def __init__(self) -> None:
        self.have_changed = False  # since that was last acknowledged
        self._timings: dict[Kind, _Timings] = {}
        self._unreported: dict[Kind, None] = {}
        self._total_count = 0
        self._total_seconds = 0.0

    def __bool__(self) -> bool:
        return bool(self._timings)

    @property
    def typical(self) -> float:
        """The seconds to assume for a task of which nothing is known."""
        return self._total_seconds / self._total_count if self._total_count else 1.0

    def acknowledge_changes(self) -> None:
        self.have_changed = False

    def of(self, block: Block) -> Learned | None:
        """Return the duration of the block's first task, if any of its names has been timed."""
        if self._timings:
            for width, name in _kinds(block):
                if timings := self._timings.get((width, name)):
                    return Learned(width, timings.mean)
        return None

    def learn(self, block: Block, start: float, ends: list[float]) -> None:
        """Learn from the block's first tasks, which have run one after the other."""
        if not has_distinct_names(block):
            for kind in _kinds(block):
                self.add(kind, len(ends), ends[-1] - start)
            return
        for id, end in enumerate(ends, block.first):
            for kind in _kinds(block.part(id, id + 1)):
                self.add(kind, 1, end - start)
            start = end

    def add(self, kind: Kind, count: int, seconds: float) -> None:
        """Learn that so many tasks of a kind have taken so many seconds in all."""
        timings = self._timings.get(kind)
        if timings is None:
            width, _ = kind
            if len(self._timings) >= (KINDS if width else KINDS // 2):
                return
            timings = self._timings[kind] = _Timings()
        seconds = max(seconds, 0.0)  # The clock may have been set back.
        timings.count += count
        timings.seconds += seconds
        self._total_count += count
        self._total_seconds += seconds
        mean = timings.seconds / timings.count
        if not mean / _DRIFT <= timings.mean <= mean * _DRIFT:
            timings.mean = mean
            self.have_changed = True
        if timings.count >= 2 * timings.reported_count:
            self._unreported[kind] = None

    def take_news(self) -> DurationStats | None:
        """Return what the parent is to hear. It hears of a kind each time that the kind's count has doubled."""
        kinds = []
        for width, name in self._unreported:
            timings = self._timings[width, name]
            kinds.append(
                (width, name, timings.count - timings.reported_count, timings.seconds - timings.reported_seconds)
            )
            timings.reported_count = timings.count
            timings.reported_seconds = timings.seconds
        self._unreported.clear()
        return DurationStats(kinds) if kinds else None


def has_distinct_names(block: Block) -> bool:
    """Tell whether a block's tasks have names of their own. Those of an array count as one."""
    return bool(block.args) and isinstance(block.template.work, Command)


def _kinds(block: Block) -> list[Kind]:
    """Return the names of the block's first task, the narrowest first."""
    template = block.template
    name = name_of(block, 0)[:_NAME_LENGTH]
    own = (0, name)
    without_numbers = (1, _NUMBER.sub("#", name))
    if not isinstance(template.work, Command):
        return [own, without_numbers, (2, template.work.name)]
    program = (2, template.name or name.partition(" ")[0])
    if block.index and not template.name:  # An array is timed as a whole, so the name of its first task would mislead.
        return [without_numbers, program]
    return [own, without_numbers, program]
