"""What a running function can learn about its own task, and the functions that a pickled call names.

The client pickles a call of `take_input`, `call_afresh`, `main_globals` or `reraise` where it cannot send the thing
itself, and they run as the worker unpickles it. Journals hold such pickles, so they are listed in stored.py.
"""

import threading
from collections.abc import Callable
from types import CoroutineType
from typing import Any, NoReturn, Protocol

from covey.model.task_spec import Template
from covey.stored import stored_name


@stored_name
class CurrentTask:
    """The task that is running. It has an `id`, an `attempt`, a `node`, its `hosts` and the run's `dir`.

    A task with ranks also has `comm`, its own mpi4py communicator.
    """

    def __init__(
        self,
        id: int,
        attempt: int,
        node: str,
        dir: str,
        comm: Any,
        template: Template,
        progress: Callable[[], object],
        hosts: tuple[str, ...],
        publish: Callable[[object], object] = id,
    ) -> None:
        self.id = id
        self.attempt = attempt
        self.node = node
        self.dir = dir
        self.comm = comm
        self.hosts = hosts
        self._template = template
        self._progress = progress
        self._publish = publish

    def progress(self, value: object = None) -> None:
        """Show that the task is getting on, for its `stall` limit. Printing does the same.

        A `value` other than None is published: the task's future has the latest as its `progress`.
        """
        self._progress()
        if value is not None:
            self._publish(value)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the facts. The copy has no communicator, and its `progress` does nothing."""
        do_nothing = int  # Any process can unpickle this, and call it with no arguments.
        return CurrentTask, (self.id, self.attempt, self.node, self.dir, None, Template(), do_nothing, self.hosts)

    def __repr__(self) -> str:
        return f"<task {self.id}, attempt {self.attempt}, on {self.node}>"


class TaskRunner(Protocol):
    """The part of a worker that is running a task, as that task sees it."""

    @property
    def shares_files(self) -> bool:
        """Whether this host sees the submitter's files."""

    def current(self) -> CurrentTask | None:
        """Return the task that is running, or None between tasks."""

    def input(self, position: int, read_only: bool = False) -> Any:
        """Return the result of one of the tasks that the running task depends on."""

    def load(self, data: bytes) -> Any:
        """Return the value that travels as these bytes."""

    def before_end(self, callback: Callable[[], object]) -> None:
        """Have this called once as the running task ends, before its outcome is reported."""


class _ThreadState(threading.local):
    """What each thread of a worker keeps for itself."""

    runner: TaskRunner | None = None

    def __init__(self) -> None:
        self.disturbances: set[str] = set()  # The calls that may spoil the next task; see function/task_state.py.
        self.new_namespaces: list[dict[str, Any]] = []  # `main_globals` has made these during the latest unpickling.


thread_state = _ThreadState()


def set_process_runner(runner: TaskRunner) -> None:
    """Make this the runner of every thread, so that those which a task starts can see that task too."""
    _ThreadState.runner = runner


def task_runner() -> TaskRunner:
    """Return the runner of the calling task. Only code that runs in a worker may ask."""
    assert thread_state.runner
    return thread_state.runner


@stored_name
def current() -> CurrentTask | None:
    """Return the task that has called this, or None outside a task."""
    runner = thread_state.runner
    return runner.current() if runner else None


def awaited(result: Any) -> Any:
    """Return what a function has returned, or if that is a coroutine, run it in a new event loop and return its own."""
    if type(result) is not CoroutineType:
        return result
    import asyncio

    return asyncio.run(result)


def template_of(task: CurrentTask) -> Template:
    """Return a task's template, which is no part of what users see."""
    return task._template


@stored_name
def take_input(position: int, shared_key: bytes | None = None) -> Any:
    """Return the result of the future that stood here in the arguments. With a key from `put`, load it once."""
    if shared_key is None:
        return task_runner().input(position)
    from covey.data import shared_values

    return shared_values.get(shared_key, lambda: task_runner().input(position, read_only=True))


@stored_name
def call_afresh(function: Callable[..., Any], held: bytes, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function as a partial would, but unpickle the partial's own arguments, `held`, anew for each call."""
    held_args, held_kwargs = task_runner().load(held)
    return function(*held_args, *args, **(held_kwargs | kwargs))


@stored_name
def main_globals() -> dict[str, Any]:
    """Return new globals for a script's functions in a pickle of release 0.1.0. The worker adds the initializer's."""
    namespace: dict[str, Any] = {"__name__": "__main__"}
    thread_state.new_namespaces.append(namespace)
    return namespace


@stored_name
def reraise(error: BaseException) -> NoReturn:
    """Raise the error with which a call could not be pickled, so that its task fails as any other does."""
    raise error
