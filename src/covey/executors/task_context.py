"""What pickled calls refer to by name, and what a running function can learn of itself.

Journals hold these pickles, so `take_input`, `call_afresh`, `main_globals` and `reraise` keep their names and module.
"""

import threading
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

from covey.model.task_spec import Template
from covey.stored import stored_name


@stored_name
class CurrentTask:
    """The task that is running: its `id`, `attempt`, `node`, `hosts` and the run's `dir`; with ranks, its `comm`."""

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
    ) -> None:
        self.hosts = hosts
        self.id, self.attempt, self.node, self.dir, self.comm = id, attempt, node, dir, comm
        self._template, self._progress = template, progress

    def progress(self) -> None:
        """Show that the task is getting on, for its `stall` limit. Printing does the same."""
        self._progress()

    def __reduce__(self) -> tuple[Any, ...]:
        """Outside its process, only the facts are left."""
        return CurrentTask, (self.id, self.attempt, self.node, self.dir, None, Template(), int, self.hosts)

    def __repr__(self) -> str:
        return f"<task {self.id}, attempt {self.attempt}, on {self.node}>"


class Caller(Protocol):
    def current(self) -> CurrentTask | None: ...
    def input(self, position: int) -> Any: ...
    def load(self, data: bytes) -> Any: ...


class _Here(threading.local):
    caller: Caller | None = None  # on the class, it also serves the threads that a task starts

    def __init__(self) -> None:
        self.namespaces: list[dict[str, Any]] = []  # made by the latest unpickling


here = _Here()


@stored_name
def current() -> CurrentTask | None:
    """The task that called this, or None outside a task."""
    return here.caller.current() if here.caller else None


def template_of(task: CurrentTask) -> Template:
    return task._template


@stored_name
def take_input(position: int) -> Any:
    """Stands where a future stood in the arguments."""
    assert here.caller
    return here.caller.input(position)


@stored_name
def call_afresh(function: Callable[..., Any], held: bytes, /, *args: Any, **kwargs: Any) -> Any:
    """As a partial whose own arguments are unpickled for each call."""
    assert here.caller
    first, named = here.caller.load(held)
    return function(*first, *args, **named | kwargs)


@stored_name
def main_globals() -> dict[str, Any]:
    """The globals of functions from the submitter's `__main__`. The worker adds what its initializer has set."""
    namespace: dict[str, Any] = {"__name__": "__main__"}
    here.namespaces.append(namespace)
    return namespace


@stored_name
def reraise(error: BaseException) -> NoReturn:
    """Stands where something could not be pickled, so that the task fails as any other does."""
    raise error
