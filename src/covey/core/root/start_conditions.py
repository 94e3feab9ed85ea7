"""Tasks that wait for more than the success of others: for a kind of dependency, a start time or a release.

- Such a task is blocked in the graph behind a `_Wait`, once the gate of its `after` and inputs has opened.
- A verdict is made of counts that the graph keeps up, so that no step costs more than the tasks that it concerns.
- To change a task, or to end it at its deadline, the root marks it as a client would to cancel it. Its `intent`
  says what is to happen once it is back. A changed task is admitted anew, in a new epoch.
- A `patient` task whose dependencies cannot be met stays blocked, since they may yet be changed. It fails when the
  run is to close and nothing else could happen.
"""

import math
from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from heapq import heappop, heappush
from itertools import pairwise
from typing import Protocol

from msgspec.structs import replace

from covey.core.dependency_graph import BlockedTasks, Graph
from covey.model.id_ranges import RangeMap
from covey.model.journal_records import Began
from covey.model.start_conditions import (
    EARLIEST_ABSOLUTE_TIME,
    all_met,
    changed,
    is_met,
    merged,
    partner_of,
    show_clauses,
)
from covey.model.task_spec import (
    Block,
    Clauses,
    Condition,
    Failure,
    Outcome,
    Span,
    Submission,
    Template,
    When,
    WhenUpdate,
)
from covey.model.tree_messages import KILLING, WITHDRAWAL, Cancellation

_LATE = Failure("timeout", "could not end before its deadline")


class Owner(Protocol):
    """The lifecycle."""

    graph: Graph
    running: RangeMap[None]

    def recall(self, spans: list[Span], mark: Cancellation) -> None: ...
    def readmit(self, block: Block, tasks: Submission) -> None: ...
    def release(self, block: Block, stale: bool) -> None: ...
    def give_up(self, block: Block, failure: Failure) -> None: ...


class _Count:
    """How far the tasks of one condition have come."""

    __slots__ = ("bad", "condition", "due", "missing")

    def __init__(self, condition: Condition) -> None:
        self.condition = condition
        self.missing = 0
        self.bad = False
        self.due = math.inf  # of an `after`


class _Wait(BlockedTasks):
    __slots__ = ("blockers", "counts", "stale", "when")

    def __init__(self, block: Block, when: When) -> None:
        super().__init__(block, [], None)
        self.when = when
        self.counts = [list(map(_Count, clause)) for clause in when.clauses]
        self.blockers: set[int] = set()  # the namesakes that it listens for
        self.stale = False  # an earlier root may have handed it out


class StartConditions:
    def __init__(self, owner: Owner, now: float) -> None:
        self.now = now
        self.intents: RangeMap[Failure | tuple[WhenUpdate, Submission | None]] = RangeMap()
        self._owner, self._graph = owner, owner.graph
        self._dirty: dict[tuple[_Wait, int, int], None] = {}
        self._back: list[BlockedTasks] = []  # changed tasks, to be admitted anew
        self._timers: list[tuple[float, int, Callable[[], object], _Wait | None]] = []
        self._serial = 0
        self._deadlines: RangeMap[When] = RangeMap()
        self._named: dict[str, list[Span]] = {}  # for `singleton`. Tasks that have ended are dropped now and then.
        self._room = 1024  # for more of them, until then
        self._series: dict[tuple[int, int], int] = {}  # tasks so far, by client and `origin`

    @property
    def alarm(self) -> float:
        return self._timers[0][0] if self._timers else math.inf

    # What clients ask.

    def why_not(self, template: Template) -> str | None:
        """Why tasks with this template cannot be submitted."""
        when = template.when or When()
        for condition in _each(when.clauses):
            if condition.kind == "singleton":
                if not template.name:
                    return "a singleton waits for the earlier tasks of its name, so it needs a name"
            elif condition.first >= 0 and not 0 < condition.first <= self._graph.next_id - condition.count:
                return f"there is no task {condition.first + condition.count - 1} to wait for"
        return None

    def resolve(self, tasks: Submission, first: int, client: int, ids: Callable[[int, int], list[Span]]) -> Submission:
        """With absolute ids and times. `ids` is for the client's own numbers."""
        when = tasks.template.when
        assert when

        def absolute(condition: Condition) -> Condition:
            if condition.first < 0:
                condition = replace(condition, first=ids(condition.first, condition.count)[0][0])
            if condition.origin < 0:
                before = self._series.get((client, condition.origin), 0)
                self._series[client, condition.origin] = before + tasks.count
                condition = replace(condition, origin=first - before)
            return condition

        clauses = tuple(tuple(map(absolute, clause)) for clause in when.clauses)
        when = replace(when, clauses=clauses, begin=self._time(when.begin), deadline=self._time(when.deadline))
        return replace(tasks, template=replace(tasks.template, when=when))

    def _time(self, time: float) -> float:
        return time + self.now if 0 < time < EARLIEST_ABSOLUTE_TIME else time

    def prepare(self, spans: list[Span], change: WhenUpdate) -> tuple[list[Span], WhenUpdate] | str:
        """Those of these tasks that can be changed, and the change as it is to be journalled. Or else why not."""
        graph = self._graph
        if not spans or spans[0][0] < 1 or spans[-1][1] > graph.next_id:
            return f"there is no task {spans[-1][1] - 1 if spans else 0}"
        if reason := self.why_not(Template(name="any", when=When(change.clauses or ()))):
            return reason
        waiting = [
            gap for span in spans for unended in graph.ended.gaps(*span) for gap in self._owner.running.gaps(*unended)
        ]
        if not waiting:
            return f"task {spans[0][0]} has {'ended' if graph.ended.at(spans[0][0]) else 'started'} already"
        if change.clauses and self._leads_to(change.clauses, waiting):
            return "that would make a cycle, in which each task waits for the next"
        clauses = change.clauses and tuple(
            tuple(replace(each, origin=spans[0][0]) if each.origin else each for each in clause)
            for clause in change.clauses
        )
        begin, deadline = (time and self._time(time) for time in (change.begin, change.deadline))
        return waiting, WhenUpdate(clauses, begin, deadline, change.held)

    def _leads_to(self, clauses: Clauses, goal: list[Span]) -> bool:
        todo, seen = [(each.first, each.count) for each in _each(clauses)], set()
        for first, count in todo:
            if any(low < first + count and first < high for low, high in goal):
                return True
            for _, _, gate in self._graph.blocked.get(first, first + count):
                if gate not in seen:
                    seen.add(gate)
                    todo += [(each.first, each.count) for each in _each((gate.block.template.when or When()).clauses)]
                    if gate.tasks:
                        todo += [*gate.tasks.after, *((id, 1) for id, _ in gate.tasks.inputs)]
        return False

    def update(self, spans: list[Span], change: WhenUpdate) -> None:
        for span in spans:
            earlier = self.intents.take(*span)
            self.intents.put(*span, (change, None))
            for first, end, gate in self._graph.blocked.get(*span):
                self.intents.assign(first, end, (change, gate.tasks))
            for first, end, intent in earlier:  # They are on their way back.
                self.intents.assign(
                    first, end, intent if isinstance(intent, Failure) else (merged(intent[0], change), None)
                )
        self._owner.recall(spans, WITHDRAWAL)

    # What the lifecycle tells.

    def note(self, block: Block) -> None:
        """Every block that has a name or a `when` is noted as it is admitted."""
        template, span = block.template, (block.first, block.end)
        if template.name:
            insort(self._named.setdefault(template.name, []), span)
            self._room -= 1
            if not self._room:
                left = ((name, [s for s in spans if self._graph.ended.gaps(*s)]) for name, spans in self._named.items())
                self._named = {name: spans for name, spans in left if spans}
                self._room = 1024 + sum(map(len, self._named.values()))
        if (when := template.when) and when.deadline:
            self._deadlines.assign(*span, when)
            self._later(when.deadline - (template.estimate or 0), lambda: self._expire(span, when, WITHDRAWAL))
            self._later(when.deadline, lambda: self._expire(span, when, KILLING))

    def hold(self, block: Block) -> None:
        assert block.template.when
        wait = _Wait(block, block.template.when)
        self._graph.blocked.put(block.first, block.end, wait)
        for counts in wait.counts:
            for count in counts:
                self._follow(wait, count)
        self._touch(wait)

    def returned(self, block: Block, first: int, end: int) -> list[Span]:
        """Marked tasks are back. Give those that a client has cancelled."""
        cancelled = self.intents.gaps(first, end)
        for low, high, intent in self.intents.take(first, end):
            part = block.part(low, high)
            if isinstance(intent, Failure):
                self._owner.give_up(part, intent)
            else:
                tasks = changed(replace(intent[1] or Submission(part.template, 0), template=part.template), intent[0])
                self._deadlines.take(low, high)
                # Not yet, or the mark that is being set would find them in the queue.
                self._back.append(BlockedTasks(replace(part, template=tasks.template), [], tasks))
                self._graph.blocked.put(low, high, self._back[-1])
        return cancelled

    def resume(self, running: RangeMap[Began]) -> list[Block]:
        """The tasks that the last root may have handed out: those that run, and those that could."""
        free = []
        for first, end, _ in running:
            self._graph.start(first, end)
            for low, high, wait in self._graph.blocked.get(first, end):
                if isinstance(wait, _Wait):
                    self._graph.blocked.take(low, high)
                    free.append(wait.block.part(low, high))
        for wait, first, end in list(self._dirty):
            wait.stale = True
            for low, high, met in self._verdicts(wait, first, end):
                if met:
                    self._graph.blocked.take(low, high)
                    free.append(wait.block.part(low, high))
        return free

    def advance(self) -> bool:
        """Tell whether there was anything to do."""
        if not self._back and not self._dirty and self.alarm > self.now:
            return False
        back, self._back = self._back, []
        for gate in back:
            assert gate.tasks
            for block in self._graph.unblock(gate):
                self._owner.readmit(block, gate.tasks)
        while self._timers and self._timers[0][0] <= self.now:
            heappop(self._timers)[2]()
        while self._dirty:
            dirty, self._dirty = self._dirty, {}
            for wait, first, end in dirty:
                for low, high, met in self._verdicts(wait, first, end):
                    if met or (met is False and not wait.when.patient):
                        self._graph.blocked.take(low, high)
                        if met:
                            self._owner.release(wait.block.part(low, high), wait.stale)
                        else:
                            self._owner.give_up(wait.block.part(low, high), _unmet(wait.when))
        return True

    def give_up_if_stuck(self) -> None:
        """For a run that is to close. All fail together, since the end of one must not start another."""
        graph = self._graph
        if graph.blocked.size < graph.live or any(wait and self._left(wait) for *_, wait in self._timers):
            return
        blocked = list(graph.blocked)
        if not any(isinstance(wait, _Wait) and wait.when.held and not wait.when.patient for _, _, wait in blocked):
            graph.blocked.take(1, graph.next_id)
            for first, end, gate in blocked:
                self._owner.give_up(gate.block.part(first, end), _unmet(gate.block.template.when or When()))

    # Following other tasks.

    def _follow(self, wait: _Wait, count: _Count) -> None:
        graph, condition = self._graph, count.condition
        span = condition.first, condition.first + condition.count

        def progress(first: int, end: int, state: Outcome | None) -> None:
            before = is_met(condition.kind, count.missing, count.bad)
            count.missing -= end - first
            count.bad |= state not in ("done", None)
            if not count.missing and condition.kind == "after":
                count.due = self.now + condition.delay
                if condition.delay:
                    self._later(count.due, lambda: self._touch(wait), wait)
            if before != is_met(condition.kind, count.missing, count.bad):
                self._touch(wait)

        count.bad = any(state != "done" for _, _, state in graph.ended.get(*span))
        for gap in graph.ended.gaps(*span):
            for first, end in self._owner.running.gaps(*gap) if condition.kind == "after" else [gap]:
                count.missing += end - first
                graph.follow(first, end, progress, starts=condition.kind == "after")
        progress(0, 0, None)
        for own, other, size in condition.pairs:
            self._follow_partners(wait, condition.origin + own, condition.first + other, size)

    def _follow_partners(self, wait: _Wait, own: int, other: int, count: int) -> None:
        low, high, shift = max(own, wait.block.first), min(own + count, wait.block.end), other - own

        def progress(first: int, end: int, _: Outcome | None) -> None:
            self._dirty[wait, first - shift, end - shift] = None

        for gap in self._graph.ended.gaps(low + shift, high + shift) if low < high else ():
            self._graph.follow(*gap, progress)

    def _is_first_of_its_name(self, wait: _Wait, id: int) -> bool:
        """If not, listen for just one namesake: in a chain of them, each then has one listener."""
        spans = self._named.get(wait.block.template.name or "", [])
        while at := bisect_left(spans, (id,)):
            first, end = spans[at - 1]
            if gaps := self._graph.ended.gaps(first, min(end, id)):
                if (blocker := gaps[-1][1] - 1) not in wait.blockers:
                    wait.blockers.add(blocker)
                    self._graph.follow(blocker, blocker + 1, lambda *_: self._touch(wait))
                return False
            del spans[at - 1]
            if end > id:
                insort(spans, (id, end))
        return True

    def _touch(self, wait: _Wait) -> None:
        self._dirty[wait, wait.block.first, wait.block.end] = None

    def _left(self, wait: _Wait) -> bool:
        return any(gate is wait for _, _, gate in self._graph.blocked.get(wait.block.first, wait.block.end))

    # Judging.

    def _verdicts(self, wait: _Wait, first: int, end: int) -> Iterator[tuple[int, int, bool | None]]:
        """Whether these tasks may start now, or never will, in spans that are alike."""
        when = wait.when
        for low, high, gate in self._graph.blocked.get(first, end):
            if gate is wait:
                for start, stop in pairwise(sorted(self._cuts(when, low, high))):
                    met = all_met([[self._is_met(wait, count, start) for count in clause] for clause in wait.counts])
                    if met and not when.held and when.begin > self.now:
                        self._later(when.begin, lambda: self._touch(wait), wait)
                    yield start, stop, None if met and (when.held or when.begin > self.now) else met

    def _cuts(self, when: When, low: int, high: int) -> set[int]:
        cuts = {low, high}
        for condition in _each(when.clauses):
            if condition.kind == "singleton":
                cuts.add(low + 1)
            for own, other, count in condition.pairs:
                first, shift = condition.origin + own, condition.first + other - condition.origin - own
                if (start := max(low, first)) < (stop := min(high, first + count)):
                    ended = self._graph.ended.get(start + shift, stop + shift)
                    cuts.update((start, stop), (id - shift for span in ended for id in span[:2]))
        return cuts

    def _is_met(self, wait: _Wait, count: _Count, id: int) -> bool | None:
        condition = count.condition
        if condition.kind == "singleton":
            return self._is_first_of_its_name(wait, id) or None
        if condition.kind == "after":
            return count.due <= self.now or None
        if condition.pairs and (partner := partner_of(condition, id)):
            state = self._graph.ended.at(partner)
            return state and state == "done"
        return is_met(condition.kind, count.missing, count.bad)

    # The clock.

    def _later(self, time: float, then: Callable[[], object], wait: _Wait | None = None) -> None:
        """With `wait`, its tasks may start at that time."""
        self._serial += 1
        heappush(self._timers, (time, self._serial, then, wait))

    def _expire(self, span: Span, when: When, mark: Cancellation) -> None:
        due = self._deadlines.take(*span) if mark == KILLING else self._deadlines.get(*span)
        spans = []
        for first, end, current in due:
            if current is when:
                spans += self._graph.ended.gaps(first, end)
            elif mark == KILLING:
                self._deadlines.put(first, end, current)
        if mark == WITHDRAWAL:
            spans = [gap for each in spans for gap in self._owner.running.gaps(*each)]
        for each in spans:
            self.intents.assign(*each, _LATE)
        self._owner.recall(spans, mark)


def _each(clauses: Clauses) -> Iterator[Condition]:
    return (condition for clause in clauses for condition in clause)


def _unmet(when: When) -> Failure:
    what = "it is held" if when.held else f"{show_clauses(when.clauses) or 'a dependency'} cannot be met"
    return Failure("dependency", f"can never start: {what}")
