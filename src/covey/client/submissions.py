"""Tasks that a client submits together, from before they have ids until they have ended."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from covey.model.task_spec import Span, Template

if TYPE_CHECKING:
    from covey.client.session import Session


class Failed:
    """Stands among results for a task that gave none. With no error, the task was cancelled."""

    __slots__ = ("error",)

    def __init__(self, error: BaseException | None) -> None:
        self.error = error


class PendingSubmission:
    """Consecutive tasks with one template and the same dependencies. It can grow until it is sent."""

    __slots__ = ("after", "args", "count", "first", "index", "inputs", "number", "session", "template", "weight")

    def __init__(self, session: "Session", template: Template) -> None:
        self.session, self.template = session, template
        self.args: list[bytes] = []
        self.index: tuple[int, int] | None = None
        self.after: tuple[tuple[int, int], ...] = ()
        self.inputs: tuple[tuple[int, bytes | None], ...] = ()
        self.count = 0  # set when it is sent, or from the start with an index
        self.number = 0  # of its first task, among all that the session has submitted
        self.first = 0  # that task's id, once the root has said
        self.weight = 0  # bytes of backlog for each task

    @property
    def span(self) -> Span:
        return self.first, self.first + self.count

    def started(self, first: int, end: int) -> None:
        """These tasks, counted from the bundle's first, are running."""

    def ended(self, offset: int, outcomes: list[Any], values: list[bytes] | None) -> None:
        """Called by the session's reader, without the lock. `values` are the results as they were journalled."""
        raise NotImplementedError

    def fail(self, first: int, end: int, outcome: Callable[[int], Failed]) -> None:
        """`outcome` is given a task's id."""
        raise NotImplementedError
