"""How long tasks take, learned from those that have ended.

A task is known by three names, each wider than the last: its own, its own without numbers, and its function or
program. The narrowest that has been timed gives its duration.
"""

import re

from covey.model.commands import name_of
from covey.model.task_spec import Block, Command
from covey.model.tree_messages import DurationStats

KINDS = 200_000
"""How many names are remembered."""

_DRIFT = 1.1  # A mean is revised, and queues are ranked again, once it is out by this factor.
_NUMBER = re.compile(r"\d+(?:\.\d+)?")

Kind = tuple[int, str]
"""How wide a name is, from 0 to 2, and the name."""


class _Record:
    __slots__ = ("count", "mean", "seconds", "told", "told_seconds")

    def __init__(self) -> None:
        self.count = self.told = 0
        self.seconds = self.told_seconds = 0.0
        self.mean = -1.0


class Durations:
    def __init__(self) -> None:
        self.revised = False  # whoever ranks tasks clears this
        self._records: dict[Kind, _Record] = {}
        self._untold: dict[Kind, None] = {}
        self._count, self._seconds = 0, 0.0

    def __bool__(self) -> bool:
        return bool(self._records)

    @property
    def typical(self) -> float:
        """For a task of which nothing is known."""
        return self._seconds / self._count if self._count else 1.0

    def of(self, block: Block) -> tuple[int, float] | None:
        """The width of the name by which the block's first task is known, and its duration."""
        for kind in _kinds(block) if self._records else ():
            if record := self._records.get(kind):
                return kind[0], record.mean
        return None

    def learn(self, block: Block, start: float, ends: list[float]) -> None:
        """The block's first tasks have run one after the other."""
        if not is_mixed(block):
            for kind in _kinds(block):
                self.add(kind, len(ends), ends[-1] - start)
            return
        for id, end in enumerate(ends, block.first):
            for kind in _kinds(block.part(id, id + 1)):
                self.add(kind, 1, end - start)
            start = end

    def add(self, kind: Kind, count: int, seconds: float) -> None:
        record = self._records.get(kind)
        if record is None:
            if len(self._records) >= (KINDS if kind[0] else KINDS // 2):
                return
            record = self._records[kind] = _Record()
        seconds = max(seconds, 0.0)  # The clock may have been set back.
        record.count += count
        record.seconds += seconds
        self._count, self._seconds = self._count + count, self._seconds + seconds
        mean = record.seconds / record.count
        if not mean / _DRIFT <= record.mean <= mean * _DRIFT:
            record.mean, self.revised = mean, True
        if record.count >= 2 * record.told:
            self._untold[kind] = None

    def news(self) -> DurationStats | None:
        """For the parent, which hears of a kind each time that its count has doubled."""
        kinds = []
        for kind in self._untold:
            record = self._records[kind]
            kinds.append((*kind, record.count - record.told, record.seconds - record.told_seconds))
            record.told, record.told_seconds = record.count, record.seconds
        self._untold.clear()
        return DurationStats(kinds) if kinds else None


def is_mixed(block: Block) -> bool:
    """Whether its tasks have names of their own. Those of an array count as one."""
    return bool(block.args) and isinstance(block.template.work, Command)


def _kinds(block: Block) -> list[Kind]:
    template, name = block.template, name_of(block, 0)[:300]
    work = template.work
    if not isinstance(work, Command):
        return [(0, name), (1, _NUMBER.sub("#", name)), (2, work.name)]
    kinds = [(0, name), (1, _NUMBER.sub("#", name)), (2, template.name or name.partition(" ")[0])]
    return kinds[1:] if block.index and not template.name else kinds
