"""A function that has files, or is cached, as its worker calls it. Journals refer to `call` by name."""

import os
import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
import msgspec
from msgspec.structs import replace

from covey.executors.task_context import current, template_of
from covey.files.catalog import key_of
from covey.files.fingerprints import fingerprint
from covey.files.outputs import OutputTracker
from covey.files.workdir import WorkDir
from covey.model.file_ops import FileContext, RunProgram
from covey.model.task_spec import Function
from covey.stored import stored_name

_decode = msgspec.msgpack.Decoder(tuple[FileContext, RunProgram]).decode


def call_key(call_with_files: str, awaited: list[Any], rank: int = 0) -> str:
    """`call_with_files` is the fingerprint of all that the submitter knew, and `awaited` the results of its futures."""
    return key_of("call", call_with_files, [fingerprint(value)[0] for value in awaited], rank)


@stored_name
def call_with_files(function: Callable[..., Any], args: Any, kwargs: Any, awaited: list[Any]) -> Any:
    task = current()
    called = task and template_of(task).work
    assert task and isinstance(called, Function)
    if not called.files:  # On a volunteer, whose files are seen to at home.
        return function(*args, **kwargs)
    (setting, chore), comm = _decode(called.files), task.comm
    if chore.cached:
        chore = replace(chore, key=call_key(chore.command, awaited, comm.rank if comm else 0))
    if comm and comm.rank:  # The first rank sees to the files.
        chore = replace(chore, inputs=[], outputs=[])
    work = OutputTracker(chore, WorkDir(setting, os.environb))
    cached = work.prepare()
    if all(comm.allgather(cached is not None)) if comm else cached is not None:
        return pickle.loads(cached or b"")
    work.make_way()
    if comm:
        comm.Barrier()
    value = function(*args, **kwargs)
    if comm:
        comm.Barrier()
    work.finish(_dumps(value) if chore.cached else b"")
    return value


def _dumps(value: object) -> bytes:
    try:
        return pickle.dumps(value, 5)
    except (pickle.PicklingError, AttributeError, TypeError):
        return bytes(cloudpickle.dumps(value, 5))
