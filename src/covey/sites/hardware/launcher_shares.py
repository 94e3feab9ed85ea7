"""Divides this machine's CPUs, memory and GPUs between the launchers that run on it."""

import os
import socket
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from covey.model.nodes import Capacity, Hardware
from covey.sites.hardware.cpus import by_domain, granted_cores, granted_memory, thread_rank
from covey.sites.hardware.gpus import find_gpus

_claims: list[socket.socket] = []  # These stay open for the life of the process.


class ShareRequest(NamedTuple):
    """What is asked for one launcher. None stands for an equal part of what the machine has."""

    site: str
    cores: int | None
    gpus: int | None
    memory: int | None


def divide_machine(requests: Sequence[ShareRequest], reserve: int = 0) -> list[Hardware]:
    """Return each launcher's hardware, leaving up to `reserve` cores to the operating system.

    If more cores are asked for than there are, they are pretended, and nothing is pinned. So it is with GPUs.
    """
    cores = granted_cores()
    vendor, gpus = find_gpus(os.environ)
    core_counts = _or_equal_parts([request.cores for request in requests], cores, least=1)
    gpu_counts = _or_equal_parts([request.gpus for request in requests], len(gpus))
    memories = _or_equal_parts([request.memory for request in requests], granted_memory())
    gpus_are_real = sum(gpu_counts) <= len(gpus)
    if not gpus_are_real:
        vendor = vendor or "nvidia"

    free_cpus = iter(_cpus_to_pin(sum(core_counts), cores, reserve))
    free_gpus = iter(gpus)
    shares = []
    for request, core_count, gpu_count, memory in zip(requests, core_counts, gpu_counts, memories, strict=True):
        domains = by_domain(list(islice(free_cpus, core_count)))
        devices = islice(free_gpus, gpu_count) if gpus_are_real else map(str, range(gpu_count))
        capacity = Capacity(core_count, gpu_count, memory, tuple(map(len, domains)), request.site)
        cpus = tuple(cpu for domain in domains for cpu in domain)
        shares.append(Hardware(capacity, cpus, tuple(devices), vendor))
    return shares


def _or_equal_parts(amounts: list[int | None], total: int, least: int = 0) -> list[int]:
    """Return these amounts, with an equal part of the total in place of each None."""
    equal_part = max(least, total // len(amounts))
    return [equal_part if amount is None else amount for amount in amounts]


def _cpus_to_pin(count: int, granted: int, reserve: int) -> list[int]:
    """Return so many CPUs for tasks to be pinned to, or none if tasks should not be pinned."""
    # Under a CPU quota the machine is shared with others, whose CPUs are not known.
    has_quota = granted != len(os.sched_getaffinity(0))
    if has_quota or count > granted:
        return []
    in_order = sorted(os.sched_getaffinity(0), key=lambda cpu: (thread_rank(cpu), cpu))
    reserved = min(reserve, granted - count)  # These are the lowest, where interrupts and daemons mostly run.
    return _choose_cpus(in_order[reserved:], count)


def _choose_cpus(candidates: list[int], count: int) -> list[int]:
    """Choose so many CPUs, and prefer those that no other run on this host has claimed."""
    claimed: list[int] = []
    for cpu in candidates:
        if len(claimed) < count and _claim(cpu):
            claimed.append(cpu)
    # Cores are booked from the front. The other run starts from there too, so take what must be shared from the back.
    shared = [cpu for cpu in reversed(candidates) if cpu not in claimed]
    return claimed + shared[: count - len(claimed)]


def _claim(cpu: int) -> bool:
    """Claim a CPU, unless another process has. A claim is an abstract socket's name, so it ends with its process."""
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(f"\0covey-cpu-{cpu}")
    except OSError:
        claim.close()
        return False
    _claims.append(claim)
    return True
