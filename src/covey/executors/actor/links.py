"""The links between callers and actors, and the messages that they carry.

On one host a link is a Unix socket, and the kernel vouches for the user at each end. Between hosts it is ZeroMQ with
CURVE, under keys that are derived from the run's and are different for each attempt of each actor. A caller sends lists
of `Call`, and an actor sends `Answers`.
"""

import os
import socket
from collections.abc import Callable
from typing import Protocol

import msgspec

from covey.model.base_struct import Data
from covey.model.task_spec import Failure
from covey.system.peers import peer_of

Call = tuple[int, str, bytes, list[bytes] | None]
"""A serial number, a method's name, the pickled arguments, and the values of the futures that were among those."""

Answer = tuple[int, bytes | Failure]
"""The serial number of a call, and its pickled result or its failure."""


class Answers(Data):
    """The outcomes of some calls of one caller, with what that needs in order to choose among several instances."""

    answers: list[Answer]
    others_waiting: int  # The calls of other callers that the actor has yet to answer.
    seconds_each: float  # How long its calls have lately taken.


decode_calls = msgspec.msgpack.Decoder(list[Call]).decode
decode_answers = msgspec.msgpack.Decoder(Answers).decode


class Link(Protocol):
    """One end of a link. A `Channel` is one."""

    def send(self, message: object) -> None: ...
    def close(self) -> None: ...


OnMessage = Callable[[bytes], object]


def connect_on_this_host(name: str) -> socket.socket | None:
    """Return a connection to the Unix socket of this name, or None unless this user has one on this host."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect("\0" + name)
        _, user = peer_of(connection)
        if user == os.geteuid():
            return connection
    except OSError:
        pass
    connection.close()
    return None
