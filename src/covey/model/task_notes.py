"""What a running task makes known about itself, and the root's listing of an actor or a service.

Journals store the notes, so add their fields at the end, with defaults.
"""

import math
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from covey.model.base_struct import Data
from covey.model.nodes import NOTHING, Amounts, Capacity, add_amounts
from covey.model.task_spec import GPU, Failure, Needs

NO_RESULT = b"\x80\x05N."
"""The result of an actor or a service that has ended, which is a pickled None."""

LOAD_INTERVAL = 1.0
"""Seconds between two looks at the load of an actor or a service. It is reported only if it has changed."""


class Progress(Data, tag="progress"):
    """A function has called `progress(value)`."""

    value: bytes  # As in model/value_refs.py.
    text: str  # The value in a few words, for those that must not unpickle it.


class Holding(Data, tag="holding"):
    """An actor or a service has been started, and holds this much of each of these nodes."""

    amounts: tuple[tuple[str, Amounts], ...]


class Serving(Data, tag="serving"):
    """An actor or a service has begun to accept connections."""

    address: str  # A service's `host:port`. An actor has several, with commas between them, or none on one machine.
    socket: str = ""  # The Unix socket where an actor takes calls from its own host.


class Load(Data, tag="load"):
    """How much an actor or a service is being used. A service has only `callers`."""

    callers: int  # Its open connections.
    calls: int = 0  # Those that this attempt has answered.
    waiting: int = 0  # Those that it has read and not answered.
    busy: float = 0  # The seconds for which it has had some.


Note = Progress | Holding | Serving | Load


class Listing(Data):
    """How one actor or service stands. The root sends every change to every node, and to the clients that ask."""

    id: int
    epoch: int
    held: tuple[tuple[str, Amounts], ...] = ()  # As in `Holding`. It is empty while the task waits.
    serving: Serving | None = None
    has_ended: bool = False
    failure: Failure | None = None  # Why it has failed for good, or else why its last attempt has ended.

    @property
    def node(self) -> str:
        return self.held[0][0] if self.held else ""


class LongLivedStatus(Struct):
    """An actor or a service, as `covey status` shows it."""

    id: int
    kind: str
    name: str
    state: Literal["waiting", "starting", "serving"]
    node: str
    address: str
    restarts: int
    callers: int
    calls: int
    waiting: int
    calls_per_s: float
    busy: float  # The share of the last second or so in which it had calls.


class LiveNotes(Struct):
    """What the file `notes.json` holds, which the live root keeps for `covey status`."""

    long_lived: list[LongLivedStatus]
    progress: dict[int, str]  # By id, for running tasks.
    warnings: dict[str, str]  # By the needs, in words, of the tasks that find no room.


def held_on_nodes(listings: Iterable[Listing]) -> dict[str, Amounts]:
    """Return what these actors and services hold of each node."""
    held: dict[str, Amounts] = {}
    for listing in listings:
        for node, amounts in listing.held:
            held[node] = add_amounts((held.get(node, NOTHING), amounts))
    return held


def left_for(needs: Needs, capacity: Capacity, held: Amounts) -> Capacity | None:
    """Return what such a task could have of a node of which this much is held for good."""
    if held == NOTHING:
        return capacity
    if needs.nodes and not needs.spread:
        return None
    cores, gpus, memory = (max(0, total - taken) for total, taken in zip(capacity.amounts, held, strict=True))
    can_share_a_gpu = 0 < needs.gpus <= gpus % GPU
    return replace(capacity, cores=cores, gpus=math.ceil(gpus / GPU) if can_share_a_gpu else gpus // GPU, memory=memory)
