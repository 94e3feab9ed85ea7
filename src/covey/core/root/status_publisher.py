"""Has the files that `covey status` reads written, as far as they have changed."""

from msgspec.structs import replace

from covey.core.events import Action, WriteStatus
from covey.core.manager.held_reports import HeldReports
from covey.core.root.node_table import NodeTable
from covey.core.root.pilots import PilotManager
from covey.core.task_table import TaskTable
from covey.model.journal_records import RunCounts, RunState


class StatusPublisher:
    """Compares the run's counts, nodes and pilots with those that it last published."""

    def __init__(self, tasks: TaskTable, held: HeldReports, nodes: NodeTable, pilots: PilotManager) -> None:
        self._tasks = tasks
        self._held = held
        self._nodes = nodes
        self._pilots = pilots
        self._counts: RunCounts | None = None
        self._nodes_version = -1
        self._pilots_version = 0

    def publish(self, state: RunState, actions: list[Action]) -> None:
        counts = self._tasks.run_counts(state, with_running=state == "running")
        if self._held.pages:  # The task table has these as waiting.
            running = self._held.running_count if state == "running" else 0
            done = self._held.done_count
            waiting = counts.waiting - running - done
            counts = replace(counts, waiting=waiting, running=counts.running + running, done=counts.done + done)
        nodes = self._nodes.all() if self._nodes.version != self._nodes_version else None
        pilots = self._pilots.records() if self._pilots.version != self._pilots_version else None
        if counts != self._counts or nodes is not None or pilots is not None:
            actions.append(WriteStatus(counts, nodes, pilots))
            self._counts = counts
            self._nodes_version = self._nodes.version
            self._pilots_version = self._pilots.version
