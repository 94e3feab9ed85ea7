"""The tasks that are DEFERRED, because they wait for one of Slurm's kinds of dependency, a start time or a release.

- `core/dependency_evaluator.py` gives the verdicts. This module only notices when one may have changed.
  No step costs more than the tasks that it concerns.
- When all tasks of an `after` condition have started, the time at which it is met goes into the journal.
- A task whose dependencies cannot be met fails, unless it has asked to wait for `covey update` to change them.
- Deferred tasks leave only through `take_decided`, `take_startable` or `remove`.
"""

import math
from collections.abc import Callable, Iterator
from heapq import heapify, heappop, heappush
from itertools import count
from typing import NamedTuple

from msgspec.structs import replace

from covey.core.dependency_evaluator import ConditionProgress, NameIndex, StartCheck, Verdict, paired_spans
from covey.core.root.awaited_tasks import AwaitedTasks
from covey.core.task_table import TaskTable
from covey.model.id_ranges import RangeMap, RangeMultiMap
from covey.model.journal_records import Updated
from covey.model.start_conditions import show_clauses, with_due_time
from covey.model.task_spec import Block, Failure, Span, Template, When, WhenUpdate

_FEWEST_TIMERS_TO_SWEEP = 64

_EndWatcher = Callable[[int, int, bool], None]
"""Is called with a span of tasks that have ended, and whether they succeeded."""


class Decision(NamedTuple):
    """Deferred tasks that wait no longer."""

    block: Block
    failure: Failure | None  # This is None if they may start.
    needs_new_epoch: bool  # An earlier root may have handed them out in their present epoch.


class _DeferredTasks:
    """A block that waits for its start conditions."""

    __slots__ = ("block", "check", "needs_new_epoch", "watched_namesakes", "when")

    def __init__(self, block: Block, when: When, check: StartCheck) -> None:
        self.block = block
        self.when = when
        self.check = check
        self.needs_new_epoch = False
        self.watched_namesakes: set[int] = set()


class _Countdown:
    """Counts the tasks of an `after` condition that have yet to start."""

    __slots__ = ("deferred", "progress", "unstarted")

    def __init__(self, deferred: _DeferredTasks, progress: ConditionProgress, unstarted: int) -> None:
        self.deferred = deferred
        self.progress = progress
        self.unstarted = unstarted


class StartConditions:
    """Holds blocks back until their start conditions are met, or can no longer be."""

    def __init__(self, tasks: TaskTable, awaited: AwaitedTasks, write: Callable[[Updated], None]) -> None:
        self._tasks = tasks
        self._awaited = awaited
        self._write = write
        self._names = NameIndex(tasks)
        self._deferred: RangeMap[_DeferredTasks] = RangeMap()
        self._end_watchers: RangeMultiMap[_EndWatcher] = RangeMultiMap()
        self._countdowns: RangeMultiMap[_Countdown] = RangeMultiMap()
        self._finished_countdowns: list[_Countdown] = []
        self._to_judge: dict[tuple[_DeferredTasks, int, int], None] = {}  # This is a set that keeps its order.
        self._timers: list[tuple[float, int, _DeferredTasks]] = []  # This is a heap, whose serial numbers break ties.
        self._serials = count()
        self._timers_until_sweep = _FEWEST_TIMERS_TO_SWEEP

    def __len__(self) -> int:
        return self._deferred.size

    @property
    def alarm(self) -> float:
        return self._timers[0][0] if self._timers else math.inf

    def has_work(self, now: float) -> bool:
        """Return whether `take_decided` has anything to look at."""
        return bool(self._to_judge or self._finished_countdowns or (self._timers and self._timers[0][0] <= now))

    def note_name(self, name: str, first: int, end: int) -> None:
        """Remember the name of tasks that are admitted, whether or not they wait here: a singleton may follow them."""
        self._names.add(name, first, end)

    def add(self, block: Block) -> None:
        """Hold back a block that has start conditions. They are first judged in `take_decided`."""
        when = block.template.when
        assert when
        deferred = _DeferredTasks(block, when, StartCheck(when, block.template.name, self._tasks, self._names))
        self._deferred.put(block.first, block.end, deferred)
        for progress in deferred.check.conditions:
            if progress.condition.kind == "after":
                self._watch_starts(deferred, progress)
            else:
                self._watch_outcomes(deferred, progress)
                self._watch_partners(deferred, progress)
        self._judge_again(deferred)

    def find(self, first: int, end: int) -> list[Block]:
        """Return those of these tasks that are deferred."""
        return [each.block.part(low, high) for low, high, each in self._deferred.get(first, end)]

    def remove(self, first: int, end: int) -> list[Block]:
        """Remove and return those of these tasks that are deferred."""
        return [each.block.part(low, high) for low, high, each in self._deferred.take(first, end)]

    # Noticing changes.

    def on_started(self, first: int, end: int) -> None:
        for low, high, countdown in self._countdowns.take(first, end):
            countdown.unstarted -= high - low
            if not countdown.unstarted:
                self._finished_countdowns.append(countdown)

    def on_ended(self, first: int, end: int, succeeded: bool) -> None:
        self.on_started(first, end)  # As in Slurm, a task that ends without starting also satisfies `after`.
        for low, high, watcher in self._end_watchers.take(first, end):
            watcher(low, high, succeeded)

    def _watch_starts(self, deferred: _DeferredTasks, progress: ConditionProgress) -> None:
        condition = progress.condition
        if condition.due:
            self._judge_at(condition.due, deferred)
            return
        unstarted = self._tasks.waiting(condition.first, condition.first + condition.count)
        countdown = _Countdown(deferred, progress, sum(end - first for first, end in unstarted))
        for first, end in unstarted:
            self._countdowns.add(first, end, countdown)
            self._awaited.add(first, end, each=True)
        if not unstarted:
            self._finished_countdowns.append(countdown)

    def _watch_outcomes(self, deferred: _DeferredTasks, progress: ConditionProgress) -> None:
        def on_ended(first: int, end: int, succeeded: bool) -> None:
            if progress.count_ended(end - first, succeeded):
                self._judge_again(deferred)

        condition = progress.condition
        self._watch(condition.first, condition.first + condition.count, on_ended)

    def _watch_partners(self, deferred: _DeferredTasks, progress: ConditionProgress) -> None:
        """Judge each task of an `aftercorr` again when its own partner ends."""
        for low, high, shift in paired_spans(progress.condition, deferred.block.first, deferred.block.end):

            def on_ended(first: int, end: int, succeeded: bool, shift: int = shift) -> None:
                self._to_judge[deferred, first - shift, end - shift] = None

            self._watch(low + shift, high + shift, on_ended, each=True)

    def _watch_namesake(self, deferred: _DeferredTasks, id: int) -> None:
        """Judge a singleton again when the nearest earlier task of its name ends. So in a chain, each watches one."""
        if not any(each.condition.kind == "singleton" for each in deferred.check.conditions):
            return
        namesake = self._names.previous_unended(deferred.block.template.name or "", id)
        if namesake is not None and namesake not in deferred.watched_namesakes:
            deferred.watched_namesakes.add(namesake)
            self._watch(namesake, namesake + 1, lambda *_: self._judge_again(deferred))

    def _watch(self, first: int, end: int, watcher: _EndWatcher, each: bool = False) -> None:
        self._awaited.add(first, end, each)
        for span in self._tasks.unended(first, end):
            self._end_watchers.add(*span, watcher)

    def _judge_again(self, deferred: _DeferredTasks) -> None:
        self._to_judge[deferred, deferred.block.first, deferred.block.end] = None

    def _judge_at(self, time: float, deferred: _DeferredTasks) -> None:
        if len(self._timers) >= self._timers_until_sweep:  # Those of cancelled tasks might otherwise stay for days.
            self._timers = [
                timer for timer in self._timers if self._deferred.get(timer[2].block.first, timer[2].block.end)
            ]
            heapify(self._timers)
            self._timers_until_sweep = _FEWEST_TIMERS_TO_SWEEP + 2 * len(self._timers)
        heappush(self._timers, (time, next(self._serials), deferred))

    # Deciding.

    def take_decided(self, now: float) -> Iterator[Decision]:
        """Yield the tasks that may start now, or never will. The caller may end tasks while it takes them."""
        while self.has_work(now):
            self._start_delays(now)
            while self._timers and self._timers[0][0] <= now:
                self._judge_again(heappop(self._timers)[2])
            to_judge, self._to_judge = self._to_judge, {}
            for deferred, first, end in to_judge:
                yield from self._decide(deferred, first, end, now)

    def _start_delays(self, now: float) -> None:
        """Fix the time at which each `after` is met whose tasks have now all started, and journal it."""
        for countdown in self._finished_countdowns:
            deferred, progress = countdown.deferred, countdown.progress
            due = now + progress.condition.delay
            timed = replace(progress.condition, due=due)
            progress.set_due(due)
            deferred.block = replace(deferred.block, template=with_due_time(deferred.block.template, timed))
            for first, end in self._remaining(deferred, deferred.block.first, deferred.block.end):
                self._write(Updated(first, end, WhenUpdate(), timed))
            self._judge_at(due, deferred)
        self._finished_countdowns.clear()

    def _decide(self, deferred: _DeferredTasks, first: int, end: int, now: float) -> Iterator[Decision]:
        for low, high, verdict in self._verdicts(deferred, first, end, now):
            if verdict is Verdict.MAY_START:
                self._deferred.take(low, high)
                yield Decision(deferred.block.part(low, high), None, deferred.needs_new_epoch)
            elif verdict is Verdict.NEVER and not deferred.when.wait_if_unsatisfiable:
                self._deferred.take(low, high)
                yield Decision(deferred.block.part(low, high), never_starts(deferred.block.template), False)
            elif verdict is Verdict.TOO_EARLY:
                self._judge_at(deferred.when.begin, deferred)
            else:
                self._watch_namesake(deferred, low)

    def _verdicts(
        self, deferred: _DeferredTasks, first: int, end: int, now: float
    ) -> Iterator[tuple[int, int, Verdict]]:
        for span in self._remaining(deferred, first, end):
            yield from deferred.check.verdicts(*span, now)

    def _remaining(self, deferred: _DeferredTasks, first: int, end: int) -> list[Span]:
        """Return those of these tasks that still wait as part of this block. Others have left, or been changed."""
        return [(low, high) for low, high, holder in self._deferred.get(first, end) if holder is deferred]

    def take_startable(self, now: float) -> list[Block]:
        """Remove and return the tasks that may start now, just after a resume has added them.

        The last root may have handed those out. It may have handed out the others too, and lost the records that led
        it to, so they get a new epoch when their turn comes.
        """
        self._start_delays(now)
        startable = []
        for deferred, first, end in self._to_judge:
            deferred.needs_new_epoch = True
            for low, high, verdict in self._verdicts(deferred, first, end, now):
                if verdict is Verdict.MAY_START:
                    startable += self.remove(low, high)
        return startable

    def may_start_unaided(self) -> bool:
        """Return whether a deferred task could yet start with no other task's help: by the clock, or by a release."""
        for _, _, deferred in self._timers:
            if self._remaining(deferred, deferred.block.first, deferred.block.end):
                return True
        return any(each.when.held and not each.when.wait_if_unsatisfiable for _, _, each in self._deferred)


def never_starts(template: Template) -> Failure:
    """Return the failure of a task whose start conditions will not be met."""
    when = template.when or When()
    reason = "it is held" if when.held else f"{show_clauses(when.clauses) or 'a dependency'} cannot be met"
    return Failure("dependency", f"can never start: {reason}")
