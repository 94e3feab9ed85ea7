"""The files under `usage/`, in which each live launcher says what its running tasks use.

A launcher overwrites its file in place, so the journals do not grow with the time for which tasks run.
"""

import time
from contextlib import suppress

import msgspec

from covey.core.events import ResourceLease
from covey.model.base_struct import Data
from covey.model.journal_records import Usage
from covey.store.frames import pack_frame, unpack_frame
from covey.store.node_folders import place_of
from covey.store.run_directory import RunDir

SAMPLE_SECONDS = 5.0
"""A launcher that has running tasks writes its file this often."""

_READS = 3  # A read may meet a write halfway.


class TaskSample(Data):
    """One running attempt, with what it holds of its node and what it has used so far."""

    id: int
    epoch: int
    lease: ResourceLease
    usage: Usage | None


def write_samples(run: RunDir, node: str, samples: list[TaskSample]) -> None:
    run.write(f"usage/{place_of(node)}", 0, [pack_frame(msgspec.msgpack.encode(samples))])


def read_samples(run: RunDir, node: str) -> dict[tuple[int, int], TaskSample]:
    """Return a node's latest samples, by id and epoch. An attempt among them may have ended since."""
    with suppress(OSError):
        for _ in range(_READS):
            if payload := unpack_frame(run.read_all(f"usage/{place_of(node)}")):
                samples = msgspec.msgpack.decode(payload, type=list[TaskSample])
                return {(sample.id, sample.epoch): sample for sample in samples}
            time.sleep(0.001)
    return {}
