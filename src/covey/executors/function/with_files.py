"""Calls a function that has `inputs`, `outputs` or `cache`, between the checks of its files. This runs in a worker."""

import os
import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
from msgspec.structs import replace

from covey.executors.task_context import awaited as run_if_coroutine
from covey.executors.task_context import current, task_runner, template_of
from covey.files.catalog import key_of
from covey.files.fingerprints import fingerprint
from covey.files.outputs import OutputTracker, check_on_unshared_host
from covey.files.workdir import WorkDir
from covey.model.task_spec import FunctionWithFiles
from covey.stored import stored_name


def call_key(command: str, awaited: list[Any], rank: int = 0) -> str:
    """Return the key of a cached call in the catalog.

    `command` is the digest of all that the submitter knew, and `awaited` are the results of the futures in the call.
    """
    digests = [digest for digest, _ in map(fingerprint, awaited)]
    return key_of("call", command, digests, rank)


@stored_name
def call_with_files(function: Callable[..., Any], args: Any, kwargs: Any, awaited: list[Any]) -> Any:
    """Return the cached result if it will do. Otherwise call the function, and check and record its outputs."""
    task = current()
    assert task
    work = template_of(task).work
    if not isinstance(work, FunctionWithFiles):  # This is a volunteer, and the root sees to the files.
        return function(*args, **kwargs)
    op = work.file_op
    if not task_runner().shares_files:
        check_on_unshared_host(op, work.file_context)
    comm = task.comm
    rank = comm.rank if comm else 0
    if op.cached:
        op = replace(op, key=call_key(op.command, awaited, rank))
    if rank:  # The first rank sees to the files.
        op = replace(op, inputs=[], outputs=[])

    tracker = OutputTracker(op, WorkDir(work.file_context, os.environb))
    cached = tracker.prepare()
    is_cached_everywhere = all(comm.allgather(cached is not None)) if comm else True
    if cached is not None and is_cached_everywhere:
        return pickle.loads(cached)
    tracker.clear_outputs()
    if comm:
        comm.Barrier()
    result = run_if_coroutine(function(*args, **kwargs))
    if comm:
        comm.Barrier()
    tracker.finish(_dumps(result) if op.cached else b"")
    return result


def _dumps(value: object) -> bytes:
    try:
        return pickle.dumps(value, 5)
    except (pickle.PicklingError, AttributeError, TypeError):
        return bytes(cloudpickle.dumps(value, 5))
