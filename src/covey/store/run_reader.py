"""A run as its journals tell it, with or without a live root."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from threading import Lock
from typing import NamedTuple

from msgspec import Struct

from covey.core.replay import ReplayedState
from covey.model.commands import name_of
from covey.model.errors import RunError
from covey.model.id_ranges import RangeMap, merge_spans
from covey.model.journal_records import (
    Began,
    Clock,
    CopyEnded,
    CopyPlaced,
    Ended,
    Finished,
    Record,
    ReplicaResultChosen,
    Requeued,
    RunCounts,
    Submitted,
    Usage,
    state_of,
)
from covey.model.task_spec import Block, Span
from covey.model.tree_messages import Claim
from covey.model.value_refs import CommandValue, pack_value
from covey.store.journal import JournalReader
from covey.store.run_directory import RunDir
from covey.store.task_copies import TaskCopies


class TaskRow(Struct):
    """A line of `covey tasks --json`."""

    id: int
    name: str
    state: str
    cause: str | None
    attempts: int
    node: str | None
    start: float | None
    end: float | None
    cpu: float | None = None
    memory: int | None = None


class AttemptRange(Struct, gc=False):
    """Consecutive tasks' attempts in one epoch, and where their record lies."""

    node: str
    first: int
    attempt: int
    start: float
    ends: Sequence[float]  # none while it runs
    reader: JournalReader
    offset: int
    usage: list[Usage | None] | None


class Source(NamedTuple):
    """Under what a task's output was journalled, or that of one process of a group."""

    id: int
    epoch: int | None  # None: any
    node: str | None
    rank: int | None = None


class RunReader:
    """A run of long tasks has several records for each, so what is done for every record is kept small."""

    def __init__(
        self, run: RunDir, observe: Callable[[str, str, list[Record]], None] | None = None, *, proving: bool = True
    ) -> None:
        """`observe` is shown every frame but output, after its node and the path of its journal."""
        self.history = ReplayedState(proving)
        self.lineups: dict[int, TaskCopies] = defaultdict(TaskCopies)  # of the tasks that have had copies
        self._observe = observe
        self._run = run
        self._readers: dict[str, JournalReader] = {}
        self._attempts: dict[int, RangeMap[AttemptRange]] = {}  # by epoch
        self._unindexed: dict[tuple[int, int], AttemptRange] = {}  # by epoch and first id, in the order read
        self._lock = Lock()  # of those
        self.refresh()

    def refresh(self) -> None:
        """The root's journals are read first, so that every accepted outcome finds its attempt."""
        for node, path in self._run.journals():
            reader = self._readers[path] = self._readers.get(path) or JournalReader(path)
            successes: dict[int, list[Span]] = defaultdict(list)  # by epoch
            try:
                with self._lock:
                    self._read(node, reader, successes)
            finally:
                self._accept(successes)

    def _read(self, node: str, reader: JournalReader, successes: dict[int, list[Span]]) -> None:
        add, observe, unindexed = self.history.add, self._observe, self._unindexed
        for offset, records in reader.advance():
            for record in records:
                if type(record) is Clock:
                    continue
                if type(record) is Finished:
                    ends, first, usage = array("d", record.ends), record.first, record.usage
                    unindexed.pop(key := (record.epoch, first), None)
                    unindexed[key] = AttemptRange(
                        node, first, record.attempt, record.start, ends, reader, offset, usage
                    )
                elif type(record) is Began:
                    found = AttemptRange(node, record.id, record.attempt, record.start, (), reader, offset, None)
                    unindexed[record.epoch, record.id] = found
                elif type(record) is ReplicaResultChosen:
                    where, ends = record.copies[0][1] if record.copies else "", array("d", [record.end])
                    found = AttemptRange(where, record.id, record.attempt, record.start, ends, reader, offset, None)
                    unindexed[record.epoch, record.id] = found
                    self.lineups[record.id].add(record)
                elif self._skips_tasks(record):
                    raise RunError(
                        f"{reader.path}: the frame at offset {offset} follows tasks that the journals have lost"
                    )
                elif type(record) is Ended and not record.failure:
                    successes[record.epoch].append((record.first, record.end))
                    continue
                elif type(record) is Requeued:
                    self._accept(successes)
                elif type(record) is CopyPlaced:
                    self.lineups[record.id].add(record)
                elif type(record) is CopyEnded:
                    self.lineups[self.history.originals[record.copy].id].add(record)
                add(record)
            if observe:
                observe(node, reader.path, records)

    def _accept(self, successes: dict[int, list[Span]]) -> None:
        """Tasks end in any order. Their successes are added together, as a few long spans."""
        for epoch, spans in successes.items():
            for first, end in merge_spans(spans):
                self.history.add(Ended(first, end, epoch))
        successes.clear()

    def _index(self) -> None:
        """It is put off until an attempt is looked up, which a report or a resume never does."""
        for (epoch, first), found in self._unindexed.items():
            if epoch not in self._attempts:
                self._attempts[epoch] = RangeMap()
            self._attempts[epoch].assign(first, first + (len(found.ends) or 1), found)
        self._unindexed.clear()

    def _skips_tasks(self, record: Record) -> bool:
        """What looked like the torn tail of an earlier journal may have been read, and built on, when it was whole."""
        if isinstance(record, (Ended, Requeued)):
            return record.end > self.history.next_id
        return isinstance(record, Submitted) and record.first != self.history.next_id

    def last_attempt(self, id: int) -> tuple[int, AttemptRange] | None:
        """The epoch and record of the attempt whose outcome was accepted, or else of the latest."""
        if self._unindexed:
            with self._lock:
                self._index()
        for epoch in sorted(self._attempts, reverse=True):
            if (found := self._attempts[epoch].at(id)) and self._may_count(id, epoch):
                return epoch, found
        return None

    def speakers(self, id: int) -> list[tuple[CopyPlaced, AttemptRange]]:
        """Of a task that runs as copies, the one that stands for each process that has started."""
        if not (lineup := self.lineups.get(id)):
            return []
        with self._lock:
            self._index()
        known = (copy for copy in lineup.copies.values() if copy.epoch in self._attempts)
        started = {copy: found for copy in known if (found := self._attempts[copy.epoch].at(copy.copy))}
        return [(copy, started[copy]) for copy in lineup.speakers(started)]

    def size(self, id: int) -> int:
        """Of its group, or 0 if it is none."""
        copies = (submitted := self.history.submitted.at(id)) and submitted[0].template.copies
        return copies.size if copies else 0

    def sources(self, id: int) -> list[Source]:
        """Those of the last attempt."""
        if id in self.lineups:
            ranked = self.size(id)
            return [Source(c.copy, c.epoch, c.node, c.rank if ranked else None) for c, _ in self.speakers(id)]
        last = self.last_attempt(id)
        return [Source(id, last[0], last[1].node) if last else Source(id, None, None)]

    def _may_count(self, id: int, epoch: int) -> bool:
        """Not an attempt that came after the accepted one, nor one of a lost submission that had the same id."""
        submitted, ended = self.history.submitted.at(id), self.history.ended.at(id)
        return submitted is not None and submitted[0].epoch <= epoch and (ended is None or epoch <= ended.epoch)

    def value(self, id: int) -> bytes | None:
        """The result of a task that has succeeded. A command that no client collected has none."""
        if (submitted := self.history.submitted.at(id)) and (block := submitted[0]).template.reused:
            silent = pack_value(CommandValue(id, block.epoch, "", (b"", b"")))
            return block.args[id - block.first] if block.args and block.template.collect else silent
        ended, last = self.history.ended.at(id), self.last_attempt(id)
        if ended and not ended.failure and last and last[0] == ended.epoch:
            for record in last[1].reader.records(last[1].offset):
                if isinstance(record, Finished) and record.epoch == ended.epoch and record.first <= id < record.end:
                    return record.values[id - record.first] if record.values else None
                if isinstance(record, ReplicaResultChosen) and (record.id, record.epoch) == (id, ended.epoch):
                    return record.value
        raise RunError(f"the journals in {self._run.path} do not hold the result of task {id}")

    def rows(self, first: int, end: int, live: bool) -> Iterator[TaskRow]:
        blocks = sorted((block for block, _ in self.history.blocks(first, end)), key=lambda block: block.first)
        for block in blocks:
            for id in range(block.first, block.end):
                yield self._row(block, id, live)

    def _row(self, block: Block, id: int, live: bool) -> TaskRow:
        row = TaskRow(id, name_of(block, id - block.first), "waiting", None, 0, None, None, None)
        if last := self.last_attempt(id):
            found = last[1]
            at = id - found.first
            row.attempts, row.node = found.attempt, found.node or None
            row.start = found.ends[at - 1] if at else found.start
            row.end = found.ends[at] if found.ends else None
            if usage := found.usage and found.usage[at]:
                row.cpu, row.memory = round(usage[0], 6), usage[1] or None
        if ended := self.history.ended.at(id):
            row.state = "reused" if block.template.reused else state_of(ended.failure)
            row.cause = ended.failure.cause if ended.failure and row.state == "failed" else None
        elif live and self.history.running.at(id):
            row.state = "running"
        if speakers := self.speakers(id):
            self._add_copies(row, [found for _, found in speakers])
            if live and not ended and (past := self.history.pasts.get(id)):
                row.state, row.start, row.end = "running", past.start, None
        return row

    def _add_copies(self, row: TaskRow, attempts: list[AttemptRange]) -> None:
        row.attempts, row.node = attempts[0].attempt, row.node or attempts[0].node
        if row.start is None:  # It has come to no result.
            row.start = min(each.start for each in attempts)
            row.end = max(each.ends[0] for each in attempts) if all(each.ends for each in attempts) else None
        if usages := [usage for each in attempts if (usage := each.usage and each.usage[0])]:
            row.cpu, row.memory = round(sum(cpu for cpu, _ in usages), 6), max(peak for _, peak in usages) or None


def read_tally(run: RunDir) -> RunCounts:
    """The published counts if they can be trusted. A root that died may have missed its launchers' last results."""
    incarnation, root = run.live_root()
    tally = run.tally(incarnation)
    if tally and (root or tally.state in ("done", "failed")):
        return tally
    return RunReader(run, proving=False).history.tally("running" if root or run.is_chained else "stopped")


def recall(run: RunDir, node: str, claims: list[Claim]) -> list[Finished]:
    """What this node's journals hold of the claimed tasks."""
    wanted: RangeMap[int] = RangeMap()
    for claim in claims:
        wanted.put(*claim)
    found = []
    for _, path in run.journals(node):
        reader = JournalReader(path)
        for offset, _ in reader.scan(output=False):
            for record in reader.records(offset):
                if isinstance(record, Finished):
                    spans = wanted.get(record.first, record.end)
                    found += [record.part(first, end) for first, end, epoch in spans if epoch == record.epoch]
    return found
