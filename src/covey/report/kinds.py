"""Kinds of task: those that have the same name, function or program, and the same needs."""

import re
from array import array
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from operator import sub

from msgspec.structs import replace

from covey.model.commands import name_of
from covey.model.options import describe_needs
from covey.model.task_spec import Block, Command, Needs
from covey.report.timeline import TimedAttempts

_INTERPRETER = re.compile(r"(python[\d.]*|(ba|z|da)?sh|perl|julia|Rscript|env|time|nice)")


class Kind:
    def __init__(self, name: str, needs: Needs) -> None:
        self.name, self.needs = name, needs
        self.rank = 0  # by the core time that it took, among all kinds
        self.tasks = self.failures = 0
        self.durations = array("d")  # of attempts that succeeded
        self.core_seconds = 0.0
        self.cores = 0  # that an attempt held
        self.metered_seconds = self.cpu_seconds = 0.0
        self.peak_memory = 0

    def add(self, stretch: TimedAttempts, cores: int) -> None:
        ends = stretch.ends
        self.cores = cores
        self.core_seconds += cores * (ends[-1] - stretch.start)
        if stretch.failure or stretch.running:
            self.failures += stretch.has_failed
            return
        self.durations.append(ends[0] - stretch.start)
        if len(ends) > 1:
            self.durations.extend(map(sub, ends[1:], ends))
        if stretch.usage:
            for usage, seconds in zip(stretch.usage, self.durations[-len(ends) :], strict=False):
                if usage:
                    self.metered_seconds += seconds
                    self.cpu_seconds += usage[0]
                    self.peak_memory = max(self.peak_memory, usage[1])

    @property
    def cores_used(self) -> float | None:
        """Known only if most of its time was metered."""
        enough = self.metered_seconds and self.metered_seconds >= sum(self.durations) / 2
        return self.cpu_seconds / self.metered_seconds if enough else None


class Kinds:
    def __init__(self, blocks: list[Block]) -> None:
        self.all: dict[tuple[str, Needs], Kind] = {}
        # Names such as "job-17" would make a kind of each task.
        self._numbered = len({block.template.name for block in blocks}) > 24

    def split(self, block: Block) -> Iterator[tuple[int, int, Kind]]:
        """The lines of a list of commands share a block, whatever their programs."""
        template, work = block.template, block.template.work
        if template.name or not isinstance(work, Command):
            runs = [(name_of(block, 0) if not template.name else template.name, block.count)]
        elif work.words:
            runs = [(_program(name_of(block, 0)), block.count)]
        else:
            names = (_program(name_of(block, offset)) for offset in range(block.count))
            runs = [(name, sum(1 for _ in same)) for name, same in groupby(names)]
        first, needs = (
            block.first,
            replace(template.needs, resources=()) if template.needs.resources else template.needs,
        )
        for name, count in runs:
            key = re.sub(r"\d+", "#", name) if self._numbered else name, needs
            kind = self.all.get(key) or self.all.setdefault(key, Kind(*key))
            kind.tasks += count
            yield first, first + count, kind
            first += count

    def ranked(self) -> list[Kind]:
        kinds = sorted(self.all.values(), key=lambda kind: -kind.core_seconds)
        names = Counter(kind.name for kind in kinds)
        for rank, kind in enumerate(kinds):
            kind.rank = rank
            if names[kind.name] > 1:
                kind.name += f" ({describe_needs(kind.needs)})"
        return kinds


def _program(line: str) -> str:
    words = [word.rpartition("/")[2] for word in line.split(None, 6)[:6] if "=" not in word] or [line]
    return " ".join(words[:2]) if _INTERPRETER.fullmatch(words[0]) else words[0]


show_needs = describe_needs  # TRANSITIONAL
