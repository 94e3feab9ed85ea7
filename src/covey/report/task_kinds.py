"""Sorts tasks into kinds for the report. A kind's tasks share their needs, and a name, function or program."""

import re
from array import array
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from operator import sub

from msgspec.structs import replace

from covey.model.commands import name_of, params_of, shell_line_in
from covey.model.options import describe_needs
from covey.model.task_spec import Block, Command, Needs
from covey.report.success_batches import SuccessBatch
from covey.report.timeline import TimedAttempts

_INTERPRETER = re.compile(r"(python[\d.]*|(ba|z|da)?sh|perl|julia|Rscript|env|time|nice)")
_PLAIN_WORD = re.compile(rb"[\w./+-]+")
_WORDS_SEARCHED = 6  # A program's name is looked for among this many words of a command.
_MOST_EXACT_NAMES = 24


class TaskKind:
    """The summed times and resource use of one kind of task."""

    def __init__(self, name: str, needs: Needs) -> None:
        self.name = name
        self.needs = needs
        self.rank = 0  # The kind that took most core time has rank 0.
        self.tasks = 0
        self.failed_attempts = 0
        self.durations = array("d")  # Only attempts that succeeded are here.
        self.core_seconds = 0.0
        self.cores_held = 0  # This is what one attempt held.
        self.metered_seconds = 0.0  # This is the duration of the attempts whose CPU time is known.
        self.cpu_seconds = 0.0
        self.peak_memory = 0

    def add(self, attempts: TimedAttempts, cores_held: int) -> None:
        ends = attempts.ends
        self.cores_held = cores_held
        self.core_seconds += cores_held * (ends[-1] - attempts.start)
        if attempts.failure or attempts.running:
            if attempts.has_failed:
                self.failed_attempts += 1
            return
        self.durations.append(ends[0] - attempts.start)
        if len(ends) > 1:
            self.durations.extend(map(sub, ends[1:], ends))
        if attempts.usage:
            for usage, seconds in zip(attempts.usage, self.durations[-len(ends) :], strict=False):
                if usage:
                    cpu_seconds, peak_memory = usage
                    self.metered_seconds += seconds
                    self.cpu_seconds += cpu_seconds
                    self.peak_memory = max(self.peak_memory, peak_memory)

    def add_batch(self, batch: SuccessBatch, cores_held: int) -> None:
        durations = batch.durations
        seconds = sum(durations)
        self.cores_held = cores_held
        self.core_seconds += cores_held * seconds
        self.durations.fromlist(durations)
        if batch.cpu_seconds:
            self.metered_seconds += seconds
            self.cpu_seconds += sum(batch.cpu_seconds)
            self.peak_memory = max(self.peak_memory, int(max(batch.peaks)))

    @property
    def cores_used(self) -> float | None:
        """CPU time over duration, or None unless at least half of the kind's time was metered."""
        if not self.metered_seconds or self.metered_seconds < sum(self.durations) / 2:
            return None
        return self.cpu_seconds / self.metered_seconds


class TaskKinds:
    """All the kinds of task in a run."""

    def __init__(self, blocks: list[Block]) -> None:
        self._kinds: dict[tuple[str, Needs], TaskKind] = {}
        # Names such as "job-17" would make a kind of each task.
        self._ignores_numbers = len({block.template.name for block in blocks}) > _MOST_EXACT_NAMES

    def classify(self, block: Block) -> Iterator[tuple[int, int, TaskKind]]:
        """Count a block's tasks into their kinds, and yield `(first id, end id, kind)` for each span of one kind."""
        needs = block.template.needs
        if needs.resources:
            needs = replace(needs, resources=())
        first = block.first
        for name, count in _names_with_counts(block):
            if self._ignores_numbers:
                name = re.sub(r"\d+", "#", name)
            kind = self._kinds.get((name, needs))
            if kind is None:
                kind = self._kinds[name, needs] = TaskKind(name, needs)
            kind.tasks += count
            yield first, first + count, kind
            first += count

    def rank(self) -> list[TaskKind]:
        """Rank the kinds by core time, and return them in that order. Kinds of one name get their needs added to it."""
        kinds = sorted(self._kinds.values(), key=lambda kind: -kind.core_seconds)
        kinds_with_name = Counter(kind.name for kind in kinds)
        for rank, kind in enumerate(kinds):
            kind.rank = rank
            if kinds_with_name[kind.name] > 1:
                kind.name += f" ({describe_needs(kind.needs)})"
        return kinds


def _names_with_counts(block: Block) -> list[tuple[str, int]]:
    """Return the names of a block's kinds in id order, each with the number of consecutive tasks that have it."""
    template = block.template
    if template.name:
        return [(template.name, block.count)]
    if not isinstance(template.work, Command):
        return [(name_of(block, 0), block.count)]
    if template.work.argv:
        return [(_program_of(name_of(block, 0)), block.count)]
    # The lines of a list of commands share a block, whatever their programs.
    return [(program, len(list(tasks))) for program, tasks in groupby(_programs_of_lines(block))]


def _programs_of_lines(block: Block) -> Iterator[str]:
    """Yield the program of each task. Its first word or two mostly settle that, and then the answer is remembered."""
    known: dict[bytes | tuple[bytes, ...], str] = {}
    for offset in range(block.count):
        words = params_of(block, offset) or [b""]
        if (line := shell_line_in(words)) is not None:
            words = line.split(None, 2) or [b""]
        program = known.get(words[0]) or known.get(tuple(words[:2]))
        if not program:
            program = _program_of(name_of(block, offset))
            if _PLAIN_WORD.fullmatch(words[0]) and not _INTERPRETER.match(program):
                known[words[0]] = program
            elif all(map(_PLAIN_WORD.fullmatch, words[:2])):
                known[tuple(words[:2])] = program
        yield program


def _program_of(command: str) -> str:
    """Return the name of the program that a command line runs. For an interpreter, the script's name is added."""
    argv = command.split(None, _WORDS_SEARCHED)[:_WORDS_SEARCHED]
    names = [argument.rpartition("/")[2] for argument in argv if "=" not in argument] or [command]
    return " ".join(names[:2]) if _INTERPRETER.fullmatch(names[0]) else names[0]
