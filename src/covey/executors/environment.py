"""The environment that a task starts in."""

from collections.abc import Iterable, MutableMapping
from typing import TypeVar

from covey.core.events import Booking
from covey.model.nodes import MASKS, Hardware
from covey.model.tasks import Context, Template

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


def is_read_at_start(name: bytes) -> bool:
    """Whether a warm worker would miss a change to this variable, because a library reads it as it loads."""
    return name.startswith(_READ_AT_START) or name.endswith(b"_THREADS") or name in ALL_MASKS


def gpu_mask(hardware: Hardware, gpus: tuple[int, ...]) -> Env:
    if not hardware.vendor:
        return {}
    mask = ",".join(hardware.gpus[n] for n in dict.fromkeys(gpus)).encode()
    return {MASKS[hardware.vendor].encode(): mask or (_NO_INTEL_GPU if hardware.vendor == "intel" else b"")}


def task_environment(context: Context, template: Template, booking: Booking, hardware: Hardware, own: Env) -> Env:
    """The submitter's, then what the booking implies, then covey's `own`. The task's `env` goes over it."""
    env = context.env.copy()
    if hardware.vendor:
        # AMD applies its masks one after the other, so a second one would hide the devices that the first leaves.
        for name in ALL_MASKS:
            env.pop(name, None)
    env[b"OMP_NUM_THREADS"] = b"%d" % max(1, len(booking.cores) // (template.needs.ranks or 1))
    return env | gpu_mask(hardware, booking.gpus) | own


def overlay(env: E, changes: Iterable[tuple[bytes, bytes | None]]) -> E:
    for name, value in changes:
        if value is None:
            env.pop(name, None)
        else:
            env[name] = value
    return env


def cpus_of(hardware: Hardware, booking: Booking) -> tuple[int, ...]:
    return tuple([hardware.cpus[core] for core in booking.cores]) if hardware.cpus else ()


def share_of(items: tuple[int, ...], rank: int, ranks: int) -> tuple[int, ...]:
    """One rank's cores or GPUs. With fewer items than ranks, they are shared."""
    first = len(items) * rank // ranks
    return items[first : max(first + 1, len(items) * (rank + 1) // ranks)]
