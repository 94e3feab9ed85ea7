"""Gives a new root's parts the tasks that the journals have left unfinished."""

from collections.abc import Callable

from covey.core.dependency_evaluator import required_spans
from covey.core.replay import ReplayedState
from covey.core.root.lifecycle import Lifecycle
from covey.core.root.named_resources import NamedResources
from covey.core.root.scheduler import Scheduler
from covey.core.task_table import DONE, FAILED, PENDING, READY, TaskTable
from covey.model.id_ranges import merge_spans
from covey.model.journal_records import Ended, Record
from covey.model.task_spec import Block, Span, Submission


class Resumption:
    """Is used once, before the root's first turn."""

    def __init__(
        self,
        tasks: TaskTable,
        lifecycle: Lifecycle,
        resources: NamedResources,
        scheduler: Scheduler,
        write: Callable[[Record], None],
    ) -> None:
        self._tasks = tasks
        self._lifecycle = lifecycle
        self._resources = resources
        self._scheduler = scheduler
        self._write = write

    def resume(
        self,
        replayed: ReplayedState,
        retry_failed: bool,
        now: float,
        awaits_driver: bool = False,
        sets_aside: bool = False,
    ) -> None:
        """Go on with a run whose task table is the replayed one.

        A task that the last root may have handed out keeps its epoch, since it may still be running somewhere.
        With `awaits_driver`, none is, and the tasks whose results a program was to collect are left dormant.
        With `sets_aside`, all tasks are.
        """
        self._accept(replayed.adopted)
        to_run = replayed.spans_to_run(retry_failed)
        for span in to_run:
            self._tasks.move(*span, PENDING)
        for ended in [done for span in replayed.long_lived for done in self._tasks.in_state(*span, DONE)]:
            for block, submission in replayed.blocks(*ended):
                self._lifecycle.long_lived.keep_for_revival(block, submission)
        for span, max_failures in replayed.failure_limits:
            if self._tasks.unended(*span):
                failures = sum(end - first for first, end in self._tasks.in_state(*span, FAILED))
                self._lifecycle.limit_failures(span, max_failures - failures)

        handed_out = []
        for span in to_run:
            for block, submission in replayed.blocks(*span):
                template = block.template
                is_drivers = awaits_driver and template.collect and not template.replication
                if (sets_aside or is_drivers) and not template.needs.role:
                    self._leave_dormant(block, submission, replayed)
                else:
                    handed_out += self._readmit_on_resume(block, submission, replayed)
        for first, end, _ in replayed.running:
            handed_out += self._lifecycle.conditions.remove(first, end)
        self._restore(handed_out, replayed)
        # Some may have waited only for the start of those above.
        startable = self._lifecycle.conditions.take_startable(now)
        self._restore(startable, replayed)
        self._scheduler.recover(handed_out + startable, replayed.replicated_tasks)

    def _accept(self, adopted: list[Ended]) -> None:
        """Journal the successes that only launchers have, in as few records as their ids allow."""
        by_epoch: dict[int, list[Span]] = {}
        for record in adopted:
            by_epoch.setdefault(record.epoch, []).append((record.first, record.end))
        for epoch, spans in by_epoch.items():
            for first, end in merge_spans(spans):
                self._write(Ended(first, end, epoch))

    def _leave_dormant(self, block: Block, submission: Submission, replayed: ReplayedState) -> None:
        spans = [(first, end, True) for first, end, _ in replayed.running.get(block.first, block.end)]
        for span in replayed.running.gaps(block.first, block.end):
            spans += [(first, end, False) for first, end in replayed.ended.gaps(*span)]
            spans += [(first, end, True) for first, end, _ in replayed.ended.get(*span)]
        for first, end, ran in spans:
            self._lifecycle.dormant.add(self._lifecycle.requeue(block.part(first, end), ran), submission)

    def _readmit_on_resume(self, block: Block, submission: Submission, replayed: ReplayedState) -> list[Block]:
        """Admit a block of a resumed run, and return those parts of it that the last root may have handed out."""
        for first, end, outcome in replayed.ended.get(block.first, block.end):
            ran = outcome.failure is None or bool(outcome.failure.node)
            self._lifecycle.admit(self._lifecycle.requeue(block.part(first, end), ran), submission)
        handed_out = []
        for span in replayed.ended.gaps(block.first, block.end):
            part = block.part(*span)
            if any(self._tasks.unended(*required) for required in required_spans(submission)):
                # It may have been started on a result that a power cut has taken, so that attempt must not count.
                self._lifecycle.admit(self._lifecycle.requeue(part, ran=False), submission)
            elif free := self._lifecycle.end_or_hold_back(part, submission):
                handed_out.append(free)
        return handed_out

    def _restore(self, blocks: list[Block], replayed: ReplayedState) -> None:
        """Give tasks that may have been handed out the state and the resources that they had then."""
        for block in blocks:
            self._tasks.move(block.first, block.end, READY)
            self._resources.acquire(block.template.needs, block.count)
            for first, end, _ in replayed.running.get(block.first, block.end):
                self._lifecycle.start(first, end)
