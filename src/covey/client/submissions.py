"""A client's record of tasks that it submits together, from before they have ids until they have ended."""

from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from covey.model.client_messages import Request
from covey.model.task_spec import Span, Template
from covey.store.run_directory import RunDir


class SessionOfTasks(Protocol):
    """What submissions and their futures need of the `Session` that has them, which describes each member."""

    run: RunDir
    callbacks: deque[Callable[[], None]]

    @property
    def on_reader_thread(self) -> bool: ...
    def send(self, request: Request) -> None: ...
    def wait(self, condition: Callable[[], object], timeout: float | None = None) -> bool: ...


class Failed:
    """Takes the place of a result in a list of outcomes. With no error, the task was cancelled."""

    __slots__ = ("error",)

    def __init__(self, error: BaseException | None) -> None:
        self.error = error


class PendingSubmission:
    """Consecutive tasks with one template and the same dependencies. More can join it until it is sent.

    A subclass hands their outcomes to the user. The session's reader thread calls its methods, without the lock.
    An offset counts from the submission's first task.
    """

    __slots__ = ("after", "args", "count", "first", "index", "inputs", "number", "session", "template", "weight")

    def __init__(self, session: SessionOfTasks, template: Template) -> None:
        self.session = session
        # These are as in `Submission`.
        self.template = template
        self.args: list[bytes] = []
        self.index: tuple[int, int] | None = None
        self.after: tuple[tuple[int, int], ...] = ()
        self.inputs: tuple[tuple[int, bytes | None], ...] = ()
        self.count = 0  # With args, this is set only once no more tasks can join.

        self.number = 0  # The number of its first task among all that the session has submitted, from 1.
        self.first = 0  # That task's id, once the root has given it.
        self.weight = 0  # The bytes of backlog that each task counts for.

    @property
    def span(self) -> Span:
        return self.first, self.first + self.count

    def on_started(self, offset: int, end_offset: int) -> None:
        """Note that these tasks are running."""

    def on_ended(self, offset: int, outcomes: list[Any], values: list[bytes] | None) -> None:
        """Take the outcomes of consecutive tasks. `values` are their results as they were journalled."""
        raise NotImplementedError

    def on_failed(self, offset: int, end_offset: int, outcome_for: Callable[[int], Failed]) -> None:
        """Take one failure of all these tasks. `outcome_for` makes the outcome for a task's id."""
        raise NotImplementedError
