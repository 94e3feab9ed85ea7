"""A client's record of tasks that it submits together, from before they have ids until they have ended."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from covey.data.loader import Loader
from covey.model.calls import Calls
from covey.model.client_messages import Request
from covey.model.task_spec import Span, Template
from covey.store.run_directory import RunDir


class SessionOfTasks(Protocol):
    """What submissions and their futures need of the `Session` that has them, which describes each member."""

    run: RunDir
    loader: Loader
    callbacks: deque[Callable[[], None]]

    @property
    def on_reader_thread(self) -> bool: ...
    def send(self, request: Request) -> None: ...
    def wait(self, condition: Callable[[], object], timeout: float | None = None) -> bool: ...


class KindOfCall(Protocol):
    """What a submission needs of the `Kind` in client/resume/call_digests.py."""

    digest: bytes
    settings: bytes
    unsent_parts: dict[str, bytes] | None


class CallFiles(NamedTuple):
    """What the journal keeps of the files of a driver's new task. `Calls` describes the fields."""

    outputs: tuple[bytes, ...] = ()
    overwrites: tuple[int, ...] = ()
    late_inputs: tuple[bytes, ...] = ()


NO_FILES = CallFiles()

Label = tuple[KindOfCall, Sequence[bytes], int, CallFiles]
"""What a driver says of new tasks: their kind, the digests of their arguments, the first id replaced, and files."""


def label_at(label: Label, position: int) -> Label:
    """Return the label of one of the tasks that have this one."""
    kind, digests, replaced, files = label
    return kind, (digests[position],), replaced and replaced + position, files


class PendingCalls:
    """The labels of a submission's tasks, until it is sent."""

    __slots__ = ("_digests", "_files", "_kind", "_replaced")

    def __init__(self, label: Label) -> None:
        self._kind, _, _, self._files = label
        self._digests: list[bytes] = []
        self._replaced: list[tuple[int, int, int]] = []

    def add(self, label: Label, count: int) -> None:
        _, digests, replaced, _ = label
        if replaced:
            self._replaced.append((len(self._digests), count, replaced))
        self._digests += digests

    def for_journal(self, serial: int) -> Calls:
        kind = self._kind
        parts, kind.unsent_parts = kind.unsent_parts, None
        digests = b"".join(self._digests)
        outputs, overwrites, late_inputs = self._files
        replaced = tuple(self._replaced)
        return Calls(kind.digest, kind.settings, serial, digests, replaced, outputs, parts, overwrites, late_inputs)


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

    __slots__ = (
        "after",
        "args",
        "calls",
        "count",
        "existing",
        "first",
        "index",
        "inputs",
        "number",
        "serial",
        "session",
        "shared_keys",
        "stored_args",
        "takes",
        "template",
        "unended",
        "weight",
    )

    def __init__(self, session: SessionOfTasks, template: Template) -> None:
        self.session = session
        # These are as in `Submission`.
        self.template = template
        self.args: list[bytes] = []
        self.index: tuple[int, int] | None = None
        self.after: tuple[tuple[int, int], ...] = ()
        self.inputs: tuple[tuple[int, bytes | None], ...] = ()
        self.count = 0  # With args, this is set only once no more tasks can join.

        self.takes: tuple[Any, ...] = ()  # The futures that each of its tasks takes, until it is sent.
        self.shared_keys: list[object] | None = None  # Those of the futures from `put`, until its tasks have ended.
        self.stored_args: dict[int, bytes] | None = None  # By offset, the large `args` of tasks that have not ended.
        self.unended = 0  # Only with `shared_keys`, it counts its tasks that have not ended.

        self.number = 0  # The number of its first task among all that the session has submitted, from 1.
        self.first = 0  # That task's id, once the root has given it.
        self.weight = 0  # The bytes of backlog that each task counts for.

        self.existing = 0  # With an id here, it adds no tasks, and stands for those from that id on.
        self.calls: PendingCalls | None = None  # This and the next are only for the new tasks of a driver.
        self.serial = 0

    @property
    def span(self) -> Span:
        return self.first, self.first + self.count

    def on_started(self, offset: int, end_offset: int) -> None:
        """Note that these tasks are running."""

    def on_progress(self, offset: int, value: bytes) -> None:
        """Note the latest value that this task has published."""

    def on_ended(self, offset: int, outcomes: list[Any], values: list[bytes] | None) -> None:
        """Take the outcomes of consecutive tasks. `values` are their results as they were journalled."""
        raise NotImplementedError

    def on_failed(self, offset: int, end_offset: int, outcome_for: Callable[[int], Failed]) -> None:
        """Take one failure of all these tasks. `outcome_for` makes the outcome for a task's id."""
        raise NotImplementedError
