"""`Space`, through which a process of a group calls its dataspace. It runs in the task, and calls its own node."""

import operator
import os
import pickle
import socket
import threading
from collections.abc import Callable
from functools import cached_property
from hashlib import sha256
from typing import Any, Literal, NamedTuple

import msgspec

from covey.data import plain_encoding
from covey.data.loader import Loader
from covey.data.value_files import ValueWriter
from covey.executors.task_context import task_runner
from covey.model import limits
from covey.model.dataspace_calls import CallPosition, DataspaceCall
from covey.model.errors import InputError, RunError
from covey.model.units import parse_number
from covey.store.run_directory import RunDir
from covey.stored import stored_name
from covey.system.channel import frame, receive_blocking

_DIGEST_BYTES = 16


class _Reply(NamedTuple):
    """The answer to a call."""

    position: CallPosition
    value: bytes | None


_decode_reply = msgspec.msgpack.Decoder(_Reply).decode


@stored_name
class Space:
    """What the processes of a group share: values under tags. A tag is text, a whole number, or a tuple of them.

    `rank` is this process's number, from 0 up to `size`. `restored` is the state of the checkpoint from which this
    copy goes on, or None at first. A spare waits in its first use of any of these.
    """

    def __init__(self, load: Callable[[bytes], Any] | None = None) -> None:
        try:
            copy_id, plain, address, node = os.environ["COVEY_SPACE"].split(":", 3)
        except KeyError:
            raise InputError("there is no dataspace here; only the processes of a group have one") from None
        self._copy_id = int(copy_id)
        self._only_plain = plain == "only"
        run = RunDir(os.environ["COVEY_DIR"])
        self._load = load or Loader(run).load
        self._values = ValueWriter(run, node)
        self._lock = threading.Lock()
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect("\0" + address)
        self._replies = self._socket.makefile("rb")

    def __del__(self) -> None:
        if hasattr(self, "_replies"):  # Otherwise `__init__` has raised.
            self._replies.close()
            self._socket.close()

    @property
    def rank(self) -> int:
        """This process's number in its group, from 0."""
        return self._beginning.position.rank

    @property
    def size(self) -> int:
        """The number of processes in the group."""
        return self._beginning.position.size

    @cached_property
    def restored(self) -> Any:
        """The state of the checkpoint from which this copy goes on, or None if it starts from the beginning."""
        state = self._beginning.value
        return self._load(state) if state else None

    def put(self, tag: object, value: object) -> None:
        """Store the value, in place of any that the tag has."""
        data, is_plain = self._dump(value)
        # Copies are compared by this digest. Equal values need not have equal pickles, so those get none.
        digest = sha256(data).digest()[:_DIGEST_BYTES] if is_plain else b""
        self._call(DataspaceCall("put", _tag_text(tag), self._values.shrink(data), digest))

    def get(self, tag: object, timeout: float | None = None) -> Any:
        """Wait for the tag to have a value, and take it away. Raise TimeoutError after `timeout` seconds."""
        return self._fetch("get", tag, timeout)

    def read(self, tag: object, timeout: float | None = None) -> Any:
        """Wait for the tag to have a value, and return it. Unlike `get`, this leaves the value there."""
        return self._fetch("read", tag, timeout)

    def checkpoint(self, state: object) -> None:
        """Save a state from which a new copy of this process goes on. That copy finds it in `restored`."""
        if state is None:
            raise InputError("a checkpoint's state cannot be None, which stands for no checkpoint")
        data, _ = self._dump(state)
        self._call(DataspaceCall("checkpoint", value=self._values.shrink(data)))

    def __reduce__(self) -> tuple[Any, ...]:
        raise pickle.PicklingError("a dataspace belongs to one process of its group, and cannot be sent elsewhere")

    @cached_property
    def _beginning(self) -> _Reply:
        return self._call(DataspaceCall("begin"))

    def _fetch(self, verb: Literal["get", "read"], tag: object, timeout: float | None) -> Any:
        if timeout is not None:
            timeout = max(0.0, parse_number(timeout))
        call = DataspaceCall(verb, _tag_text(tag), timeout=timeout)
        data = self._call(call).value
        if data is None:
            raise TimeoutError(f"{call} found nothing in {call.timeout:g} s")
        return self._load(data)

    def _dump(self, value: object) -> tuple[bytes, bool]:
        """Return a value's encoding, and whether that is plain data rather than a pickle."""
        try:
            return plain_encoding.dumps(value), True
        except plain_encoding.NotPlain:
            if self._only_plain:
                raise
        from covey.data.definitions.pickler import result_pickler

        return result_pickler().dumps(value), False

    def _call(self, call: DataspaceCall) -> _Reply:
        with self._lock:
            self._socket.sendall(frame((self._copy_id, call)))
            reply = receive_blocking(self._replies)
        if reply is None:
            raise RunError("this copy has been stopped")
        return _decode_reply(reply)


@stored_name
def open_space() -> Space:
    """Return the running task's dataspace. A call of this is pickled where the space stands in a group's arguments."""
    return Space(task_runner().load)


def _tag_text(tag: object) -> str:
    """Return the text by which the dataspace knows a tag."""
    text = repr(_with_builtin_types(tag))
    if len(text) > limits.TAG_LENGTH:
        raise InputError(f"a tag of {len(text):,} characters is too long; the limit is {limits.TAG_LENGTH:,}")
    return text


def _with_builtin_types(tag: Any) -> object:
    """Return an equal tag that is made of `str`, `int` and `tuple`, so that a NumPy integer prints as any other."""
    if isinstance(tag, tuple):
        return tuple(map(_with_builtin_types, tag))
    if isinstance(tag, str):
        return str(tag)
    if hasattr(tag, "__index__"):
        return operator.index(tag)
    raise InputError(f"a tag is text, a whole number, or a tuple of them; got {tag!r}")
