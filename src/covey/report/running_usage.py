"""Tells where running tasks are and what they have used so far, from the samples that their launchers publish."""

from covey.model.journal_records import Usage
from covey.report.timeline import Timeline
from covey.store.run_reader import TaskRow
from covey.store.usage_samples import TaskSample, read_samples


class RunningUsage:
    """Reads each node's samples once, when a task on it is first asked about."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._samples: dict[str, dict[tuple[int, int], TaskSample]] = {}

    def of_attempt(self, node: str, id: int, epoch: int) -> Usage | None:
        if node not in self._samples:
            self._samples[node] = read_samples(self._timeline.run, node)
        sample = self._samples[node].get((id, epoch))
        return sample.usage if sample else None

    def complete(self, row: TaskRow) -> None:
        """Fill in the host, the CPU time and the memory of a running task. A group has those of all its processes."""
        node = self._timeline.nodes.get(row.node or "")
        row.host = node.host if node else None
        sources = self._timeline.reader.sources(row.id)
        usages = [usage for each in sources if (usage := self.of_attempt(each.node or "", each.id, each.epoch or 0))]
        if usages:
            row.cpu = round(sum(cpu_seconds for cpu_seconds, _ in usages), 2)
            row.memory = max(peak_memory for _, peak_memory in usages) or None
