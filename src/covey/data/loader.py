"""From a value as it is journalled to the object that it stands for. Only workers and clients come here."""

import pickle
import threading
from functools import cached_property
from typing import TYPE_CHECKING, Any

import msgspec

from covey.data.value_files import read_stored
from covey.model.task_spec import COPIES
from covey.model.value_refs import (
    CommandValue,
    GatheredValues,
    PlainValue,
    ResultOf,
    StoredValue,
    is_pickle,
    pack_value,
    parse_value,
)
from covey.store.run_directory import RunDir
from covey.store.task_output import Outputs
from covey.stored import stored_name

if TYPE_CHECKING:
    from covey.store.run_reader import RunReader


@stored_name
class CommandResult:
    """What a command that succeeded gave: `returncode`, and `stdout` and `stderr` as text.

    Long output is read from the journal when it is first asked for.
    """

    def __init__(self, value: CommandValue, outputs: Outputs | None) -> None:
        self.returncode = 0
        self._value, self._outputs = value, outputs

    @cached_property
    def stdout(self) -> str:
        return self._stream(1).decode(errors="replace")

    @cached_property
    def stderr(self) -> str:
        return self._stream(2).decode(errors="replace")

    def _stream(self, number: int) -> bytes:
        value = self._value
        if value.streams:
            return value.streams[number - 1]
        assert self._outputs
        return b"".join(part.data for part in self._outputs.read(value.id, value.epoch) if part.stream == number)

    def __reduce__(self) -> tuple[Any, ...]:
        return CommandResult, (
            msgspec.structs.replace(self._value, streams=(self._stream(1), self._stream(2))),
            None,
        )

    def __repr__(self) -> str:
        whose = f"task {self._value.id}" if self._value.id < COPIES else f"a copy on {self._value.node}"
        return f"<CommandResult of {whose}, returncode={self.returncode}>"


class Loader:
    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._outputs = Outputs(run)
        self._archive: RunReader | None = None
        self._lock = threading.Lock()

    def load(self, data: bytes) -> Any:
        if is_pickle(data):
            return pickle.loads(data)
        match parse_value(data):
            case StoredValue() as stored:
                return self.load(read_stored(self._run, stored))
            case GatheredValues(parts):
                return [self.load(part) for part in parts]
            case CommandValue() as value:
                return self._command(value)
            case ResultOf(task_id):
                return self.load(self.journalled(task_id))
            case PlainValue():
                from covey.data import plain_encoding

                return plain_encoding.loads(data)

    def archive(self, id: int) -> "RunReader":
        """The journals, read far enough to hold the end of this task."""
        from covey.store.run_reader import RunReader

        with self._lock:
            if self._archive is None:
                self._archive = RunReader(self._run)
            elif self._archive.history.ended.at(id) is None:
                self._archive.refresh()
            return self._archive

    def streams(self, value: CommandValue) -> tuple[bytes, bytes]:
        result = self._command(value)
        return result._stream(1), result._stream(2)

    def journalled(self, id: int) -> bytes:
        """The result of a task that has succeeded, as it would have been sent."""
        archive = self.archive(id)
        if data := archive.value(id):
            return data
        last = archive.last_attempt(id)
        assert last
        return pack_value(CommandValue(id, last[0], last[1].node))

    def _command(self, value: CommandValue) -> CommandResult:
        if value.streams:
            return CommandResult(value, None)
        self._outputs.refresh(value.node)
        return CommandResult(value, self._outputs)
