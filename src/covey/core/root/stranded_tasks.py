"""Notices tasks that cannot run on the nodes and pilots that are left, and says why.

- While the run has other nodes, or may get some, such tasks fail and the others go on.
- Once it has none, or is out of time, it stops instead. So does a run whose next batch job brings new nodes.

Either way, `covey resume` runs those tasks on the nodes that the run was given.
"""

import math
from collections.abc import Iterator

from covey.core.manager.root_dispatcher import RootDispatcher
from covey.core.root.feasibility import Feasibility
from covey.core.root.node_table import NodeTable
from covey.core.root.pilots import WIND_UP_SECONDS, PilotManager
from covey.core.root.scheduler import Scheduler
from covey.core.task_table import TaskTable
from covey.model.task_spec import Failure, Needs, Span
from covey.model.tree_messages import KILLING, WITHDRAWAL, Cancellation

_THE_TASK = "{task}"
_NO_TIME = "its allocation has no time for the tasks that are left"


class StrandedTaskDetector:
    """Asks the other parts of the root whether any task is left that nothing could run."""

    def __init__(
        self,
        tasks: TaskTable,
        nodes: NodeTable,
        dispatcher: RootDispatcher,
        scheduler: Scheduler,
        pilots: PilotManager,
        feasibility: Feasibility,
        has_next_job: bool,
    ) -> None:
        """With `has_next_job`, the root runs in a batch job, and another is queued to go on with the run."""
        self._tasks = tasks
        self._nodes = nodes
        self._dispatcher = dispatcher
        self._scheduler = scheduler
        self._pilots = pilots
        self._feasibility = feasibility
        self._has_next_job = has_next_job
        self._nodes_version = -1

    def why_stop(self, is_closing: bool, now: float) -> str | None:
        """Return the reason to stop the run now, if there is one. A run that `is_closing` gets no more tasks."""
        if self._is_out_of_time(is_closing, now):
            return _NO_TIME
        if self._fails_tasks():
            is_due = is_closing and not self._dispatcher.has_placed_tasks and self._cause(is_closing) is _NO_TIME
            return _NO_TIME if is_due and self._stranded() else None
        if self._has_next_job and self._feasibility.has_nodes_left() and self._dispatcher.has_placed_tasks:
            return None
        for id in self._stranded().values():
            cause = self._cause(is_closing)
            if cause and not (cause is _NO_TIME and self._dispatcher.has_placed_tasks):
                return cause.replace(_THE_TASK, f"task {id}", 1)
        return None

    def tasks_to_fail(self, is_closing: bool) -> Iterator[tuple[list[Span], Failure, Cancellation]]:
        """Yield the stranded tasks of a run that can go on without them, their failure, and how to get them."""
        stranded = self._stranded() if self._fails_tasks() else None
        cause = self._cause(is_closing) if stranded else None
        if not stranded or not cause or cause is _NO_TIME:
            return
        failure = Failure("lost", cause.replace(_THE_TASK, "it", 1))
        for needs, id in stranded.items():
            if needs is None:  # Its copies may be waiting for others that cannot come.
                yield [(id, id + 1)], failure, KILLING
            else:
                spans = self._dispatcher.spans_of_shape(needs)
                yield [waiting for span in spans for waiting in self._tasks.waiting(*span)], failure, WITHDRAWAL

    def _fails_tasks(self) -> bool:
        return not self._has_next_job and self._feasibility.has_nodes_left()

    def _is_out_of_time(self, is_closing: bool, now: float) -> bool:
        """Return whether the root's own allocation is all that the run has, and can do no more for its tasks."""
        if not self._tasks.unended_count or self._pilots.usable_pools():
            return False
        dispatcher = self._dispatcher
        ends = dispatcher.earliest_end()
        if now >= ends + (WIND_UP_SECONDS if dispatcher.has_placed_tasks else 0):
            return True
        is_limited = self._has_next_job or ends < math.inf
        if not (is_limited and is_closing and self._scheduler.is_idle()):
            return False
        return not any(dispatcher.could_start(needs) for needs in dispatcher.waiting_shapes())

    def _stranded(self) -> dict[Needs | None, int]:
        """Return the shapes whose nodes have all been lost, given up or cancelled, each with the id of one task.

        None stands for a replicated task.
        """
        shapes = self._dispatcher.waiting_shapes()
        if self._nodes_version != self._nodes.version:
            # A manager's queue may hold such tasks too, and nobody would ask for them back.
            self._nodes_version = self._nodes.version
            shapes |= self._dispatcher.placed_shapes()
        stranded: dict[Needs | None, int] = {
            needs: id
            for needs, id in shapes.items()
            if self._feasibility.is_stranded(needs) and not self._dispatcher.is_unwanted(needs)
        }
        if id := self._scheduler.stranded_replicated_task():
            stranded[None] = id
        return stranded

    def _cause(self, is_closing: bool) -> str | None:
        """Say what has become of the nodes for `_THE_TASK`, or return None if it is to wait all the same."""
        exhausted = [pool.why_exhausted for pool in self._pilots.pools() if pool.why_exhausted]
        if exhausted:
            return f"nothing is left that could run {_THE_TASK}: {exhausted[-1]}"
        states = {node.state for node in self._nodes.all()}
        if "lost" in states:
            return f"every node that could run {_THE_TASK} has been lost"
        if "sick" in states:
            return f"every node that could run {_THE_TASK} has been set aside"
        if not is_closing:  # A user who has cancelled pilots may be about to add others.
            return None
        if not self._dispatcher.own_allocation_ends():
            return f"every pilot that could run {_THE_TASK} has been cancelled"
        return _NO_TIME
