"""The file in which a root lists its unended tasks now and then, so that a reader can pass over all the others."""

from covey.core.task_table import TaskTable
from covey.model.base_struct import Data
from covey.model.errors import RunError
from covey.model.nodes import ROOT
from covey.model.task_spec import COPIES, Span
from covey.store.journal_index import cover
from covey.store.run_directory import RunDir

_FILE = "unended.json"
_MOST_SPANS = 1000


class _Unended(Data):
    incarnation: int
    spans: list[Span]
    next_id: int


def publish_unended(run: RunDir, incarnation: int, tasks: TaskTable) -> None:
    run.save(_FILE, _Unended(incarnation, cover(tasks.unended(1, tasks.next_id), _MOST_SPANS), tasks.next_id))


def read_unended(run: RunDir) -> list[Span] | None:
    """Return spans that hold every unended task, and maybe others. Return None if the newest root has not said."""
    try:
        unended = run.load(_FILE, _Unended)
    except RunError:  # The file is not synced, so a power cut may empty it.
        return None
    if unended is None or unended.incarnation != run.latest(ROOT)[0]:
        return None
    return [*unended.spans, (unended.next_id, COPIES)]
