"""What a submission waits for before it is ready."""

from covey.core.history import History
from covey.model.ranges import merge_spans
from covey.model.tasks import Span, Tasks


def dependencies(tasks: Tasks) -> list[Span]:
    if not tasks.after and not tasks.inputs:
        return []
    return merge_spans([*((id, id + count) for id, count in tasks.after), *((id, id + 1) for id, _ in tasks.inputs)])


def unmet(tasks: Tasks, history: History) -> list[Span]:
    return [gap for span in dependencies(tasks) for gap in history.ended.gaps(*span)]
