"""Saves and restores the state of a driver, with a note of which calls it had made by then.

The file `driver/checkpoint` is replaced whole, so a killed driver leaves the last one or the one before. A power cut
may spoil it, or take the tasks that it names from the journal. So every few seconds a checkpoint is also kept as
`driver/checkpoint.synced`, once it and the journal are on the disk.
"""

import io
import os
import pickle
import sys
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from time import monotonic
from typing import Any

import cloudpickle
import msgspec
from xxhash import xxh3_128_digest

from covey.client.futures import TaskFuture
from covey.client.resume.history import History
from covey.client.session import Session
from covey.client.shared_futures import SharedResult, SharedValue
from covey.files.fingerprints import DIGEST_BYTES
from covey.model.base_struct import Data
from covey.model.client_messages import Claim
from covey.model.errors import InputError, RunError
from covey.model.id_ranges import merge_spans
from covey.model.nodes import ROOT
from covey.model.task_spec import Span
from covey.model.value_refs import extent_of
from covey.store.atomic_write import write_atomically
from covey.store.run_directory import RunDir

_LATEST = "driver/checkpoint"
_SYNCED = "driver/checkpoint.synced"
_SYNC_INTERVAL = 5.0


class SavedFuture(Data):
    """A future in a checkpoint's state."""

    id: int  # This is 0 for a value that was given to `put`,
    value: bytes | None = None  # which this then refers to.
    is_shared: bool = False
    role: str = ""  # This is "actor" or "service" for the task of one.
    is_awaited: bool = False


class Checkpoint(Data):
    """What a checkpoint's file holds after its digest. Keep the order of fields, and add new ones at the end."""

    next_id: int  # The run had the tasks below this.
    made: list[Span]  # The driver had made the calls of these.
    futures: list[SavedFuture]  # The state's pickle names them by position.
    state: bytes


def read_checkpoint(run: RunDir, next_id: int) -> Checkpoint | None:
    """Return the newest checkpoint that is whole and names only tasks below `next_id`. Remove any newer one."""
    for name in (_LATEST, _SYNCED):
        with suppress(FileNotFoundError):
            data = memoryview(run.read_all(name))
            digest, body = data[:DIGEST_BYTES], data[DIGEST_BYTES:]
            if digest == xxh3_128_digest(body):
                checkpoint = msgspec.msgpack.decode(body, type=Checkpoint)
                if checkpoint.next_id <= next_id:
                    return checkpoint
            print(f"covey: {run / name} was not written whole, so the driver goes on from before it", file=sys.stderr)
            os.unlink(run / name)  # Its ids are going to mean other tasks.
    return None


class CheckpointWriter:
    """Writes one driver's checkpoints."""

    def __init__(self, session: Session, history: History) -> None:
        self._session = session
        self._history = history
        self._next_sync = 0.0

    def save(self, state: object) -> None:
        """Return once the state, and every task submitted so far, would outlive this process."""
        run = self._session.run
        pickler = _StatePickler(run)
        pickled = pickler.dumps(state)
        next_id = self._session.ask(lambda serial: Claim([], serial)).next_id
        made = merge_spans([*self._history.used_spans(), (self._history.next_id, next_id)])
        futures = list(map(_save, pickler.futures))
        body = msgspec.msgpack.encode(Checkpoint(next_id, made, futures, pickled))
        data = xxh3_128_digest(body) + body
        try:
            os.makedirs(run / "driver", exist_ok=True)
            write_atomically(run / _LATEST, data, mode=0o600)
            if monotonic() >= self._next_sync:
                incarnation, _ = run.latest(ROOT)
                extents = filter(None, (extent_of(each.value) for each in futures if each.value))
                run.sync(*{f"values/{extent.file}" for extent in extents}, f"journal/{ROOT}.{incarnation}")
                write_atomically(run / _SYNCED, data, mode=0o600, sync=True)
                self._next_sync = monotonic() + _SYNC_INTERVAL
        except OSError as error:
            raise RunError(f"cannot write {run / _LATEST}: {error.strerror}") from None


def _save(future: TaskFuture[Any]) -> SavedFuture:
    if future._has_task:
        return SavedFuture(future.id, is_shared=bool(future._shared))
    if isinstance(future, SharedValue):
        return SavedFuture(0, future._value, is_shared=True)
    from covey.client.actors.services import ServiceFuture

    role = "service" if isinstance(future, ServiceFuture) else "actor"
    return SavedFuture(future.id, role=role, is_awaited=future._is_awaited)


def load_state(
    checkpoint: Checkpoint, executor: Executor, session: Session, future_of: Callable[[int], TaskFuture[Any]]
) -> Any:
    """Return a checkpoint's state, with futures and with `executor` in the places of those that it had."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, position: int | None) -> object:
            return executor if position == -1 else futures[position]  # type: ignore[index]

    def restore(saved: SavedFuture) -> TaskFuture[Any]:
        if saved.value:
            return SharedValue(saved.value, session)
        task = future_of(saved.id)
        if saved.role:
            from covey.client.actors.lifetimes import rejoin_actor
            from covey.client.actors.services import ServiceFuture

            is_service = saved.role == "service"
            return ServiceFuture(task, executor) if is_service else rejoin_actor(session, task, saved.is_awaited)
        return SharedResult(task, session) if saved.is_shared else task

    futures = list(map(restore, checkpoint.futures))
    try:
        return Unpickler(io.BytesIO(checkpoint.state)).load()
    except Exception as error:
        error.add_note("This happened while the run's checkpoint was being unpickled.")
        raise


class _StatePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles the script's own classes and functions by name, so that the next driver's definitions apply."""

    def __init__(self, run: RunDir) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, 5)
        self._run = run
        self.futures: list[TaskFuture[Any]] = []
        self._positions: dict[int, int] = {}  # By the identity of the future.

    def dumps(self, state: object) -> bytes:
        self.dump(state)
        return self._file.getvalue()

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, Executor):
            return -1 if getattr(value, "dir", None) == self._run.path else None
        if not isinstance(value, TaskFuture):
            return None
        if not value._is_known_to_root:
            raise InputError("the future of a method call cannot be in a checkpoint; save its result")
        if value._submission.session.run.path != self._run.path:
            raise InputError("a future of another run cannot be in a checkpoint; save its result")
        if id(value) not in self._positions:
            self._positions[id(value)] = len(self.futures)
            self.futures.append(value)
        return self._positions[id(value)]

    def reducer_override(self, value: Any) -> Any:
        is_in_script = callable(value) and getattr(value, "__module__", None) == "__main__"
        if is_in_script and vars(sys.modules["__main__"]).get(getattr(value, "__qualname__", "")) is value:
            return NotImplemented
        return super().reducer_override(value)
