"""How many tasks go to a worker at once: as many as it will get through in 40 ms."""

from covey.core.task_queue import TaskQueue
from covey.model.task_spec import Block, Function, Needs, Template

BATCH_SECONDS = 0.04  # A batch costs about a millisecond, and its results wait for its end.
BATCH_TASKS = 8192
_GROWTH = 8  # a batch is at most this many times as long as the last one of its kind got
_WINDOW = 0.25


class Batcher:
    def __init__(self) -> None:
        self._costs: dict[object, float] = {}  # seconds a task, by kind
        self._window = 0.0
        self._counts = [0, 0]  # tasks ended in the last window, and in this one

    @property
    def appetite(self) -> int:
        """About as many tasks as the node gets through in a quarter of a second."""
        return max(self._counts)

    def draw(self, queue: TaskQueue, needs: Needs, most: int) -> list[Block]:
        """Take the next batch from the queue. A kind of task that has not been timed goes alone."""
        if most == 1:
            return [queue.pop(needs, 1)]
        head = queue.head(needs)
        if head.attempt > 1 and head.count == 1:  # The first task of a batch answers for the death of its spawner.
            return [queue.pop(needs, 1)]
        blocks: list[Block] = []
        lead = template = head.template
        most, seconds = min(most, BATCH_TASKS), BATCH_SECONDS
        while True:
            cost = self._costs.get(_kind(template)) or BATCH_SECONDS
            alone = template.cautious or needs.ranks or template.origin
            count = 0 if alone else min(most, int(seconds / cost))
            if not count:
                return blocks or [queue.pop(needs, 1)]
            blocks.append(queue.pop(needs, count))
            most, seconds = most - blocks[-1].count, seconds - blocks[-1].count * cost
            if not queue.count(needs):
                return blocks
            template = queue.head(needs).template
            if template is not lead and _worker_of(template) != _worker_of(lead):
                return blocks

    def learn(self, blocks: list[Block], count: int, seconds: float, now: float) -> None:
        """The first `count` tasks of a batch took `seconds`."""
        if now - self._window > _WINDOW:
            self._counts = [self._counts[1] if now - self._window < 2 * _WINDOW else 0, 0]
            self._window = now
        self._counts[1] += count
        if len(self._costs) > 10_000:
            self._costs.clear()
        cost = max(seconds / count, BATCH_SECONDS / (_GROWTH * count))
        for block in blocks:
            self._costs[_kind(block.template)] = cost
            count -= block.count
            if count <= 0:
                return


def _kind(template: Template) -> object:
    return template.work.name if isinstance(template.work, Function) else template.work.words


def _worker_of(template: Template) -> object:
    """Tasks can share a batch only if one process can run them all."""
    return type(template.work), template.context, template.executor, template.env, template.cwd
