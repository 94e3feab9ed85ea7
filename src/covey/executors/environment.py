"""The environment that a task starts in."""

from collections.abc import Iterable, MutableMapping
from typing import TypeVar

import msgspec

from covey.core.events import ResourceLease, StartBatch
from covey.core.launcher.gang_reservations import member_of
from covey.model.nodes import MASKS, Hardware
from covey.model.pilots import Allocation
from covey.model.task_spec import Data, GangMember

Env = dict[bytes, bytes]
E = TypeVar("E", bound=MutableMapping[bytes, bytes])
ALL_MASKS = (*(name.encode() for name in MASKS.values()), b"HIP_VISIBLE_DEVICES", b"GPU_DEVICE_ORDINAL")
_NO_INTEL_GPU = b"9999"  # Level Zero reads an empty mask as all devices, and skips an index that does not exist.
_READ_AT_START = (
    b"OMP_",
    b"KMP_",
    b"MKL_",
    b"OPENBLAS_",
    b"LD_",
    b"PYTHON",
    b"CUDA_",
    b"HSA_",
    b"XLA_",
    b"MALLOC_",
)


class NodeEnvironment(Data, tag=True):
    """Where a launcher's tasks run."""

    dir: bytes
    node: str
    host: str
    hardware: Hardware
    allocation: Allocation | None = None
    changes: tuple[tuple[bytes, bytes | None], ...] = ()  # to every submitter's environment
    shared: bool = True  # false if `dir` is a scratch folder that stands in for the run directory

    def team_of(self, order: StartBatch) -> tuple[GangMember, ...]:
        block = order.blocks[0]
        if block.team:
            return block.team.members
        return (member_of(self.node, self.host, self.hardware, order.booking, block.template.needs.ranks),)


def is_read_at_start(name: bytes) -> bool:
    """Whether a warm worker would miss a change to this variable, because a library reads it as it loads."""
    return name.startswith(_READ_AT_START) or name.endswith(b"_THREADS") or name in ALL_MASKS


def gpu_mask(hardware: Hardware, gpus: tuple[int, ...]) -> Env:
    if not hardware.vendor:
        return {}
    mask = ",".join(hardware.gpus[n] for n in dict.fromkeys(gpus)).encode()
    return {MASKS[hardware.vendor].encode(): mask or (_NO_INTEL_GPU if hardware.vendor == "intel" else b"")}


def task_environment(order: StartBatch, place: NodeEnvironment, own: Env) -> Env:
    """The submitter's, then the allocation's, the booking's and covey's `own`. The task's `env` goes over it."""
    env = overlay(order.context.env.copy(), place.changes)
    booking, hardware, team = order.booking, place.hardware, order.blocks[0].team
    ranks = team.members[0].ranks if team else order.blocks[0].template.needs.ranks
    env[b"COVEY_DIR"] = place.dir
    if team:
        env[b"COVEY_HOSTS"] = ",".join(member.host for member in team.members).encode()
        if order.blocks[0].template.needs.spread:
            env[b"COVEY_TEAM"] = msgspec.json.encode(team.members)
    if hardware.vendor:
        # AMD applies its masks one after the other, so a second one would hide the devices that the first leaves.
        for name in ALL_MASKS:
            env.pop(name, None)
    env[b"OMP_NUM_THREADS"] = b"%d" % max(1, len(booking.cores) // (ranks or 1))
    return env | gpu_mask(hardware, booking.gpus) | own


def overlay(env: E, changes: Iterable[tuple[bytes, bytes | None]]) -> E:
    for name, value in changes:
        if value is None:
            env.pop(name, None)
        else:
            env[name] = value
    return env


def cpus_of(hardware: Hardware, booking: ResourceLease) -> tuple[int, ...]:
    return tuple([hardware.cpus[core] for core in booking.cores]) if hardware.cpus else ()


def share_of(items: tuple[int, ...], rank: int, ranks: int) -> tuple[int, ...]:
    """One rank's cores or GPUs. With fewer items than ranks, they are shared."""
    first = len(items) * rank // ranks
    return items[first : max(first + 1, len(items) * (rank + 1) // ranks)]
