"""A process's view of its group's dataspace. Journals hold pickles that name `open_space`, so it keeps its module."""

import operator
import os
import pickle
import socket
import threading
from collections.abc import Callable
from functools import cached_property
from hashlib import sha256
from typing import Any, Literal

import msgspec

from covey.data import plain_encoding as plain
from covey.data.loader import Loader
from covey.data.value_files import ValueWriter
from covey.executors.task_context import here
from covey.model import limits
from covey.model.dataspace_calls import CallPosition, DataspaceCall
from covey.model.errors import InputError, RunError
from covey.model.units import parse_number
from covey.store.run_directory import RunDir
from covey.stored import stored_name
from covey.system.channel import frame, receive_blocking

_decode = msgspec.msgpack.Decoder(tuple[CallPosition, bytes | None]).decode


@stored_name
class Space:
    """What the processes of a group share: values under tags. A tag is text, a whole number, or a tuple of them.

    `rank` is this process's number, from 0 up to `size`. `restored` is the state of the checkpoint from which this
    copy goes on, or None at first. A spare waits in its first use of any of these.
    """

    def __init__(self, load: Callable[[bytes], Any] | None = None) -> None:
        try:
            copy, only_plain, self._address, self._node = os.environ["COVEY_SPACE"].split(":", 3)
        except KeyError:
            raise InputError("there is no dataspace here; only the processes of a group have one") from None
        self._copy, self._only_plain = int(copy), only_plain == "only"
        run = RunDir(os.environ["COVEY_DIR"])
        self._load, self._values = load or Loader(run).load, ValueWriter(run, self._node)
        self._lock = threading.Lock()
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect("\0" + self._address)
        self._replies = self._socket.makefile("rb")

    def __del__(self) -> None:
        if hasattr(self, "_replies"):
            self._replies.close()
            self._socket.close()

    @property
    def rank(self) -> int:
        return self._beginning[0].rank

    @property
    def size(self) -> int:
        return self._beginning[0].size

    @cached_property
    def restored(self) -> Any:
        state = self._beginning[1]
        return state and self._load(state)

    def put(self, tag: object, value: object) -> None:
        """Store the value, in place of any that the tag has."""
        data, is_plain = self._dump(value)
        self._call(
            DataspaceCall("put", _name(tag), self._values.shrink(data), sha256(data).digest()[:16] if is_plain else b"")
        )

    def get(self, tag: object, timeout: float | None = None) -> Any:
        """Wait for the tag to have a value, and take it away. Raise TimeoutError after `timeout` seconds."""
        return self._fetch("get", tag, timeout)

    def read(self, tag: object, timeout: float | None = None) -> Any:
        """As `get`, but the value stays."""
        return self._fetch("read", tag, timeout)

    def checkpoint(self, state: object) -> None:
        """A new copy of this process is to go on from here, and finds the state in `restored`."""
        if state is None:
            raise InputError("a checkpoint's state cannot be None, which stands for no checkpoint")
        self._call(DataspaceCall("checkpoint", value=self._values.shrink(self._dump(state)[0])))

    def __reduce__(self) -> tuple[Any, ...]:
        raise pickle.PicklingError("a dataspace belongs to one process of its group, and cannot be sent elsewhere")

    @cached_property
    def _beginning(self) -> tuple[CallPosition, bytes | None]:
        return self._call(DataspaceCall("begin"))

    def _fetch(self, verb: Literal["get", "read"], tag: object, timeout: float | None) -> Any:
        call = DataspaceCall(verb, _name(tag), timeout=None if timeout is None else max(0.0, parse_number(timeout)))
        if (data := self._call(call)[1]) is None:
            raise TimeoutError(f"{call} found nothing in {call.timeout:g} s")
        return self._load(data)

    def _dump(self, value: object) -> tuple[bytes, bool]:
        try:
            return plain.dumps(value), True
        except plain.NotPlain:
            if self._only_plain:
                raise
        import cloudpickle

        return cloudpickle.dumps(value, 5), False

    def _call(self, call: DataspaceCall) -> tuple[CallPosition, bytes | None]:
        with self._lock:
            self._socket.sendall(frame((self._copy, call)))
            if (reply := receive_blocking(self._replies)) is None:
                raise RunError("this copy has been stopped")
        return _decode(reply)


@stored_name
def open_space() -> Space:
    """Stands where the space stands in a group's arguments."""
    assert here.caller
    return Space(here.caller.load)


def _name(tag: object) -> str:
    name = repr(_normal(tag))
    if len(name) > limits.TAG_LENGTH:
        raise InputError(f"a tag of {len(name):,} characters is too long; the limit is {limits.TAG_LENGTH:,}")
    return name


def _normal(tag: Any) -> object:
    if isinstance(tag, tuple):
        return tuple(map(_normal, tag))
    if isinstance(tag, str):
        return str(tag)
    if hasattr(tag, "__index__"):
        return operator.index(tag)
    raise InputError(f"a tag is text, a whole number, or a tuple of them; got {tag!r}")
