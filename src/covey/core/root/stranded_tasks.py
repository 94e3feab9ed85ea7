"""Notices that a run cannot go on with the nodes and pilots that are left, and says why.

Such a run stops, and can be resumed. Its tasks do not fail, since they would run on the nodes that it was given.
"""

import math

from covey.core.manager.root_dispatcher import RootDispatcher
from covey.core.root.feasibility import Feasibility
from covey.core.root.node_table import NodeTable
from covey.core.root.pilots import WIND_UP_SECONDS, PilotManager
from covey.core.root.scheduler import Scheduler
from covey.core.task_table import TaskTable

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
        id = self._stranded_task()
        return None if id is None else self._why_stranded(id, is_closing)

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

    def _stranded_task(self) -> int | None:
        """Return a task for which all that could have run it has been lost, given up or cancelled."""
        shapes = self._dispatcher.waiting_shapes()
        if self._nodes_version != self._nodes.version:
            # A manager's queue may hold such tasks too, and nobody would ask for them back.
            self._nodes_version = self._nodes.version
            shapes |= self._dispatcher.placed_shapes()
        for needs, id in shapes.items():
            if self._feasibility.is_stranded(needs) and not self._dispatcher.is_unwanted(needs):
                return id
        return self._scheduler.stranded_replicated_task()

    def _why_stranded(self, id: int, is_closing: bool) -> str | None:
        """Say what has become of the nodes for a task, or return None if the run is to wait all the same."""
        exhausted = [pool.why_exhausted for pool in self._pilots.pools() if pool.why_exhausted]
        if exhausted:
            return f"nothing is left that could run task {id}: {exhausted[-1]}"
        states = {node.state for node in self._nodes.all()}
        if "lost" in states:
            return f"every node that could run task {id} has been lost"
        if "sick" in states:
            return f"every node that could run task {id} has been set aside"
        if not is_closing:  # A user who has cancelled pilots may be about to add others.
            return None
        if not self._dispatcher.own_allocation_ends():
            return f"every pilot that could run task {id} has been cancelled"
        return None if self._dispatcher.has_placed_tasks else _NO_TIME
