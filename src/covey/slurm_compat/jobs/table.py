"""The run's jobs as the journals have them, in Slurm's terms."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from covey.executors.command.slurm_script import JobNode, seats_of
from covey.model.commands import values_of
from covey.model.errors import InputError
from covey.model.id_ranges import merge_spans
from covey.model.journal_records import Began
from covey.model.slurm_job import RunningJob, SlurmJob, decode_job
from covey.model.start_conditions import all_met, is_met, partner_of
from covey.model.task_spec import Block, Condition, Failure, GangMember, Needs, Span, Template, When
from covey.report.timeline import Timeline
from covey.slurm_compat.errors import SlurmError
from covey.store.run_directory import RunDir

NEVER = "DependencyNeverSatisfied"
_STATES = {"cancelled": "CANCELLED", "halted": "CANCELLED", "dependency": "CANCELLED", "lost": "NODE_FAIL"}
_REASONS = {"FAILED": "NonZeroExitCode", "TIMEOUT": "TimeLimit", "DEADLINE": "DeadLine", "NODE_FAIL": "NodeDown"}


class Entry:
    """One submission: a job, or an array."""

    def __init__(self, block: Block, job: SlurmJob) -> None:
        self.block, self.job = block, job
        self.first, self.end = block.first, block.end
        self.indices: Sequence[int] = ()
        if array := job.array:
            listed = [int(values_of(block, at)[0]) for at in range(len(block.args or ()))]
            self.indices = listed or range(array.least, array.most + 1, array.step)

    def label(self, id: int) -> str:
        return f"{self.first}_{self.indices[id - self.first]}" if self.indices else str(id)

    def spans_of(self, wanted: range) -> list[Span]:
        """The tasks that have these indices."""
        own = self.indices
        if isinstance(own, range) and own.step == wanted.step == 1:
            low, high = max(own.start, wanted.start) - own.start, min(own.stop, wanted.stop) - own.start
            return [(self.first + low, self.first + high)] if low < high else []
        ids = (id for id, index in enumerate(own, self.first) if index in wanted)
        return merge_spans((id, id + 1) for id in ids)


class Row(NamedTuple):
    """One job, or elements of an array that wait for the same reason."""

    entry: Entry
    spans: list[Span]
    template: Template
    state: str
    reason: str = "None"
    start: float | None = None
    end: float | None = None
    status: tuple[int, int] = (0, 0)  # the exit code and the signal
    attempt: int = 1
    part: int = 0
    alone: bool = False  # an element that is listed by itself

    @property
    def id(self) -> int:
        return self.spans[0][0]

    @property
    def when(self) -> When:
        return self.template.when or When()


class JobTable:
    def __init__(self, run: RunDir) -> None:
        self.chronicle = Timeline(run)
        self.history = self.chronicle.history
        self.present: dict[int, RunningJob] = {}  # jobs that have called, perhaps before the journal says that they run
        self.released: set[int] = set()  # reservations, which end as tasks that have succeeded
        self.labels: dict[int, dict[str, str]] = {}  # names and comments that `scontrol update` has given
        self._entries: dict[int, Entry | None] = {}
        self._teams: dict[int, tuple[GangMember, ...]] = {}
        self._read = 0

    def refresh(self) -> None:
        self.chronicle.refresh()
        self._teams |= {each.first: each.team for each in self.chronicle.finished[self._read :] if each.team}
        self._read = len(self.chronicle.finished)
        self.present = {id: each for id, each in self.present.items() if each.attempt == self.attempt(id)}

    def attempt(self, id: int) -> int:
        """The one that runs or is to come, or 0 if the task has ended."""
        blocks = () if self.history.ended.at(id) else self.history.blocks(id, id + 1)
        return next((block.attempt for block, _ in blocks), 0)

    def entry(self, id: int) -> Entry | None:
        """None for a task that is no job, too."""
        if not (found := self.history.submitted.at(id)):
            return None
        block, job = found[0], found[0].template.job
        if block.first not in self._entries:
            self._entries[block.first] = Entry(block, decode_job(job)) if job else None
        return self._entries[block.first]

    def select(self, word: str) -> list[Span]:
        """From `7`, `7_3`, `7_[1-4,9]` or `7+1`. An array's own id names all of it. Unknown jobs give nothing."""
        match = re.fullmatch(r"([0-9]{1,18})(?:\+[0-9]+|_\*|_([0-9]+|\[?[0-9,:%-]+\]?))?", word)
        if not match:
            raise SlurmError(f"Invalid job id {word}")
        if not (entry := self.entry(id := int(match[1]))):
            return []
        if not match[2]:
            return [(entry.first, entry.end) if id == entry.first else (id, id + 1)]
        from covey.formats.arrays import parse_array

        try:
            ranges = parse_array(match[2])[0]
        except InputError:
            raise SlurmError(f"Invalid job id {word}") from None
        return merge_spans(span for each in ranges for span in entry.spans_of(each)) if id == entry.first else []

    def unended(self, spans: list[Span] | None = None) -> list[Span]:
        every = [(1, self.history.next_id)] if spans is None else spans
        return [gap for span in every for gap in self.history.ended.gaps(*span)]

    def began(self, id: int) -> Began | None:
        """Of the attempt that runs."""
        began = self.history.running.at(id)
        return began if began and began.attempt == self.attempt(id) else None

    def rows(self, spans: list[Span] | None = None, ended: bool = False) -> Iterator[Row]:
        """Those that wait or run, and then if asked those that have ended."""
        waiting: dict[tuple[int, str, When | None], Row] = {}
        for first, end in self.unended(spans):
            for low, high, (block, _) in self.history.submitted.get(first, end):
                if entry := self.entry(low):
                    for row in self._live_rows(entry, block.template, low, high):
                        if row.state == "RUNNING":
                            yield row
                        elif (same := waiting.setdefault((entry.first, row.reason, row.when), row)) is not row:
                            same.spans.extend(row.spans)
        yield from waiting.values()
        for span in ([(1, self.history.next_id)] if spans is None else spans) if ended else ():
            for first, end, record in self.history.ended.get(*span):
                yield from filter(None, (self._ended_row(id, record.failure) for id in range(first, end)))

    def _live_rows(self, entry: Entry, template: Template, first: int, end: int) -> Iterator[Row]:
        began = {id for id, _, _ in self.history.running.get(first, end) if self.began(id)}
        called = (
            self.present.keys() & range(first, end)
            if end - first < 64
            else {id for id in self.present if first <= id < end}
        )
        for id in [*sorted(began | called), end]:
            for low, high, reason in self._reasons(entry, template, first, id) if first < id else ():
                yield Row(entry, [(low, high)], template, "PENDING", reason, attempt=self.attempt(low))
            if id < end:
                start = record.start if (record := self.began(id)) else self.chronicle.now
                yield Row(entry, [(id, id + 1)], template, "RUNNING", start=start, attempt=self.attempt(id))
            first = id + 1

    def _reasons(self, entry: Entry, template: Template, first: int, end: int) -> Iterator[tuple[int, int, str]]:
        when = template.when or When()
        cuts = {id for clause in when.clauses for each in clause for id in self._cuts(each) if first < id < end}
        for low, high in pairwise([first, *sorted(cuts), end]):
            met = all_met([[self.is_met(each, low) for each in clause] for clause in when.clauses])
            if when.held or not met:
                yield low, high, "JobHeldUser" if when.held else "Dependency" if met is None else NEVER
            elif when.begin > self.chronicle.now:
                yield low, high, "BeginTime"
            else:
                throttle = entry.job.array.throttle if entry.job.array else 0
                full = throttle and len(self.history.running.get(entry.first, entry.end)) >= throttle
                yield low, high, "JobArrayTaskLimit" if full else "Resources"

    def _cuts(self, condition: Condition) -> Iterator[int]:
        """The ids at which the verdict of an `aftercorr` may change."""
        for own, other, count in condition.pairs:
            start, partner = condition.origin + own, condition.first + other
            yield from (start, start + count)
            for low, high, _ in self.history.ended.get(partner, partner + count):
                yield from (start + low - partner, start + high - partner)

    def is_met(self, condition: Condition, id: int) -> bool | None:
        """The root's verdict, as far as the journals show it."""
        history, span = self.history, (condition.first, condition.first + condition.count)
        if condition.kind == "singleton":
            earlier = (found for gap in self.unended([(1, id)])[::-1] for found in history.submitted.get(*gap)[::-1])
            name = history.submitted.get(id, id + 1)[0][2][0].template.name
            return all(block.template.name != name for _, _, (block, _) in earlier) or None
        if condition.kind == "after":
            if any(history.running.gaps(*gap) for gap in self.unended([span])):
                return None
            last = self.chronicle.archive.last_attempt(span[1] - 1)
            return not last or last[1].start + condition.delay <= self.chronicle.now or None
        if partner := partner_of(condition, id):
            span = partner, partner + 1
        bad = any(record.failure for _, _, record in history.ended.get(*span))
        return is_met(condition.kind, len(self.unended([span])), bad)

    def _ended_row(self, id: int, failure: Failure | None) -> Row | None:
        if not (entry := self.entry(id)):
            return None
        [(_, _, (block, _))] = self.history.submitted.get(id, id + 1)
        task = next(self.chronicle.archive.rows(id, id + 1, live=False))
        state, status = ("CANCELLED", (0, 0)) if id in self.released else outcome(failure)
        if state == "CANCELLED" and task.start and entry.job.kind == "batch":
            status = 0, 15
        reason = _REASONS.get(state, "None")
        return Row(
            entry, [(id, id + 1)], block.template, state, reason, task.start, task.end, status, task.attempts or 1
        )

    def team(self, id: int) -> tuple[GangMember, ...]:
        """None yet, if the job has not started."""
        began, presence = self.began(id), self.present.get(id)
        if presence and presence.member:
            return (presence.member,)
        if team := began.team if began else self._teams.get(id) if not self.attempt(id) else None:
            return team
        last = self.chronicle.archive.last_attempt(id) if began or not self.attempt(id) else None
        if not last:
            return ()
        node, needs = self.chronicle.nodes.get(last[1].node), self.chronicle.needs(id)
        return () if needs.nodes or needs.spread else (_alone(last[1].node, node.host if node else "", needs),)

    def seats(self, row: Row) -> list[JobNode]:
        team = self.team(row.id) if row.state != "PENDING" else ()
        return seats_of(row.entry.job, team)[row.part] if team else []


def _alone(node: str, host: str, needs: Needs) -> GangMember:
    """The journal does not say which cores and GPUs a task without a team has."""
    return GangMember(node, host, 0, needs.cores)


def outcome(failure: Failure | None) -> tuple[str, tuple[int, int]]:
    """A job's last state, with its exit code and signal."""
    if failure is None:
        return "COMPLETED", (0, 0)
    if failure.cause == "timeout":
        return ("TIMEOUT", (0, 15)) if failure.node else ("DEADLINE", (0, 1))
    if failure.cause in _STATES:
        return _STATES[failure.cause], (0, 0)
    code = 1 if failure.detail.startswith("cannot ") else failure.returncode or 1
    return "FAILED", (code, 0) if code > 0 else (0, -code)
