"""What the journals of a run add up to. Replaying them gives the state that the live root had."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from covey.model.id_ranges import RangeMap
from covey.model.journal_records import (
    Began,
    CheckpointSaved,
    ContextDefined,
    CopyEnded,
    CopyPlaced,
    DataspaceCallApplied,
    Ended,
    Finished,
    NodeUptime,
    PilotStateChanged,
    PilotTemplateChanged,
    Record,
    ReplicaResultChosen,
    Requeued,
    RunCounts,
    RunState,
    Submitted,
    Updated,
    state_of,
)
from covey.model.pilots import PilotTemplate
from covey.model.start_conditions import changed
from covey.model.task_spec import Block, Context, Function, Submission


class ReplayedCopies:
    """How far the copies of one unended task have come."""

    def __init__(self, start: float) -> None:
        from covey.core.dataspace import DataspaceState

        self.start = start
        self.space = DataspaceState()
        self.copies: dict[int, CopyPlaced] = {}  # those that may be running
        self.retired: list[tuple[CopyPlaced, CopyEnded]] = []  # those whose outcome counts


class ReplayedState:
    """Give `add` the root's records in order, and then the launchers'. It may be spared each Clock."""

    def __init__(self, proving: bool = True) -> None:
        """Only a root needs `unproven`."""
        self._proving = proving
        self.contexts: list[Context] = []
        self.next_id = 1
        self.submitted: RangeMap[tuple[Block, Submission]] = RangeMap()
        self.budgets: list[tuple[int, int, int]] = []  # ids, and their `max_failures`
        self.requeued: RangeMap[Requeued] = RangeMap()
        self.ended: RangeMap[Ended] = RangeMap()
        self.adopted: list[Ended] = []  # successes that a launcher has journalled and the root has not
        self.unproven: RangeMap[int] = RangeMap()  # successes, by epoch, whose result a power cut has taken
        self.running: RangeMap[Began] = RangeMap()
        self.offers: dict[str, PilotTemplate] = {}  # those that were added to the live run, by spec
        self.pilots: dict[str, PilotStateChanged] = {}
        self.pasts: dict[int, ReplayedCopies] = {}  # by task
        self.originals: dict[int, CopyPlaced] = {}  # of every copy
        self._chosen: RangeMap[None] = RangeMap()  # tasks whose results are in the root's own journal
        self.attendance: dict[str, NodeUptime] = {}

    def add(self, record: Record) -> None:
        match record:
            case Ended():
                self.ended.assign(record.first, record.end, record)
                if record.failure is None and self._proving:
                    for span in self._chosen.gaps(record.first, record.end):
                        self.unproven.assign(*span, record.epoch)
                elif record.failure:
                    self.pasts.pop(record.first, None)
            case Finished():
                self._add_finished(record)
            case Began():
                if self._current(record.id, record.id + 1, record.epoch):
                    self.running.assign(record.id, record.id + 1, record)
            case Submitted():
                self.next_id = record.first
                for tasks in record.tasks:
                    block = Block(tasks.template, self.next_id, tasks.count, tasks.args, tasks.index, record.epoch)
                    self.submitted.put(block.first, block.end, (block, tasks))
                    self.next_id = block.end
                if record.max_failures:
                    self.budgets.append((record.first, self.next_id, record.max_failures))
            case Requeued():
                self.ended.take(record.first, record.end)
                self.unproven.take(record.first, record.end)
                self.requeued.assign(record.first, record.end, record)
                for id in [id for id in self.pasts if record.first <= id < record.end]:
                    del self.pasts[id]
            case Updated():
                for first, end, (block, tasks) in self.submitted.take(record.first, record.end):
                    tasks = changed(tasks, record.change)
                    self.submitted.put(first, end, (replace(block, template=tasks.template), tasks))
            case ContextDefined():
                self.contexts.append(record.context)
            case PilotStateChanged():
                self.pilots[record.name] = record
            case PilotTemplateChanged(offer):
                known = self.offers.pop(offer.spec, None)
                if known and not record.instead:
                    offer = replace(offer, min=known.min + offer.min, max=known.max + offer.max)
                if offer.max and (known or not record.instead):
                    self.offers[offer.spec] = offer
            case DataspaceCallApplied():
                self.pasts[record.id].space.apply(record)
            case CheckpointSaved():
                space = self.pasts[record.id].space
                space.save(record)
                space.logs[record.position.rank].trim(record.position.number)
            case CopyPlaced():
                past = self.pasts[record.id] = self.pasts.get(record.id) or ReplayedCopies(record.time)
                past.copies[record.copy] = self.originals[record.copy] = record
            case CopyEnded():
                past = self.pasts[self.originals[record.copy].id]
                copied = past.copies.pop(record.copy)
                if record.value is not None or record.failure:
                    past.retired.append((copied, record))
            case ReplicaResultChosen():
                self._chosen.assign(record.id, record.id + 1, None)
                self.pasts.pop(record.id, None)
            case NodeUptime():
                self.attendance[record.node] = record

    def blocks(self, first: int, end: int) -> Iterator[tuple[Block, Submission]]:
        """These tasks as they were last handed out, each block with the submission that it is from."""
        for low, high, (block, tasks) in self.submitted.get(first, end):
            for span in self.requeued.gaps(low, high):
                yield block.part(*span), tasks
            for a, b, record in self.requeued.get(low, high):
                template = replace(block.template, needs=record.needs)
                yield (
                    replace(block.part(a, b), template=template, epoch=record.epoch, attempt=record.attempt),
                    tasks,
                )

    def functions_to_run(self) -> Iterator[Block]:
        failed = [(first, end) for first, end, record in self.ended if state_of(record.failure) == "failed"]
        for span in (*self.ended.gaps(1, self.next_id), *failed):
            yield from (block for block, _ in self.blocks(*span) if isinstance(block.template.work, Function))

    def tally(self, state: RunState) -> RunCounts:
        counts: Counter[str] = Counter()
        for first, end, record in self.ended:
            counts[state_of(record.failure)] += end - first
        waiting = self.next_id - 1 - self.ended.size
        spans = [(first, end) for first, end, (block, _) in self.submitted if block.template.reused]
        reused = sum(high - low for span in spans for low, high, _ in self.ended.get(*span))
        return RunCounts(state, waiting, 0, counts["done"] - reused, counts["failed"], counts["cancelled"], reused)

    def _add_finished(self, record: Finished) -> None:
        for first, end, epoch in self.unproven.take(record.first, record.end):
            if epoch != record.epoch:
                self.unproven.put(first, end, epoch)
        for first, end in self._current(record.first, record.end, record.epoch):
            self.running.take(first, end)
            if record.failure is None:
                self.adopted.append(Ended(first, end, record.epoch))
                self.ended.put(first, end, self.adopted[-1])

    def _current(self, first: int, end: int, epoch: int) -> list[tuple[int, int]]:
        """Those of these tasks that are unended and in this epoch."""
        if self.ended.size == self.next_id - 1:
            return []
        unended = self.ended.gaps(first, end)
        return [(b.first, b.end) for span in unended for b, _ in self.blocks(*span) if b.epoch == epoch]
