"""This module defines what a process of a group asks of its dataspace.

Journals store these structures, so add fields at the end, with defaults.
"""

from typing import Literal

import msgspec

from covey.model.base_struct import Data


class DataspaceCall(Data):
    """One call of a process. Every copy opens with `begin`. Only `put`, `get` and `read` are numbered."""

    verb: Literal["begin", "checkpoint", "put", "get", "read"]
    tag: str = ""  # as Python would write it, so that 1 and "1" differ
    value: bytes = b""
    digest: bytes = b""  # of a put's value, but only if that is plain data: equal objects may have unequal pickles
    timeout: float | None = None

    def __str__(self) -> str:
        return f"{self.verb}({self.tag})"


class CallPosition(Data):
    """How far a copy has come. The root gives one with each answer, and gets it back with the next call."""

    rank: int
    size: int
    number: int = 0  # of calls made
    incarnation: int = 0  # the incarnation of the root that logged the last of them
    checkpoints: int = 0  # checkpoints made, by it and by the copies that it descends from


def pack_final_result(position: CallPosition | None, result: bytes) -> bytes:
    """Return the result of a group's copy, together with the position at which the copy ended."""
    return msgspec.msgpack.encode((position, result))


def unpack_final_result(data: bytes) -> tuple[CallPosition | None, bytes]:
    return msgspec.msgpack.decode(data, type=tuple[CallPosition | None, bytes])
