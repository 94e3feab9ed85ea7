"""Checks the arguments of an Ensemble that it shares with `ProcessPoolExecutor`, in the words of that class."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from covey.model.errors import InputError

_MOST_TASKS = 1 << 62


class WorkerOptions(NamedTuple):
    """What a program asks of its workers."""

    initializer: bytes | None = None  # The pickled function with its arguments.
    max_tasks: int = 0  # With 0, a worker is never replaced.
    preloads: bool = True  # Whether a warm parent may import libraries for them.


def check_max_workers(max_workers: object) -> None:
    if isinstance(max_workers, int | float) and max_workers <= 0:
        error = InputError("max_workers must be greater than 0")  # These are the process pool's words.
        error.add_note(f"max_workers: expected a whole number, or None for all cores, got {max_workers}")
        raise error


def make_worker_options(
    mp_context: Any, initializer: Callable[..., object] | None, initargs: Iterable[Any], max_tasks_per_child: int | None
) -> WorkerOptions:
    if mp_context is not None and not hasattr(mp_context, "get_start_method"):
        raise TypeError(f"mp_context must be a result of multiprocessing.get_context(), and is {mp_context!r}")
    if initializer is not None and not callable(initializer):
        raise TypeError("initializer must be a callable")
    if max_tasks_per_child is not None:
        if not isinstance(max_tasks_per_child, int):
            raise TypeError("max_tasks_per_child must be an integer")
        if max_tasks_per_child <= 0:
            raise InputError("max_tasks_per_child must be >= 1")
    pickled = None
    if initializer is not None:
        from covey.client.pickling import pickle_value

        pickled = pickle_value((initializer, tuple(initargs)))
    preloads = mp_context is None or mp_context.get_start_method(allow_none=True) != "spawn"
    return WorkerOptions(pickled, min(max_tasks_per_child or 0, _MOST_TASKS), preloads)
