"""Divides this machine's CPUs, memory and GPUs between the launchers that run on it."""

import os
import socket
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from covey.model.nodes import Capacity, Hardware
from covey.sites.hardware.cpus import granted_cores, granted_memory, numa_nodes, physical_cores, thread_by_thread
from covey.sites.hardware.gpus import Gpus

_claims: list[socket.socket] = []  # These stay open for the life of the process.


class ShareRequest(NamedTuple):
    """What is asked for one launcher. None stands for an equal part of what the machine has."""

    site: str
    cores: int | None
    gpus: int | None
    memory: int | None


def divide_machine(requests: Sequence[ShareRequest], gpus: Gpus, reserve: int = 0, root: str = "") -> list[Hardware]:
    """Return each launcher's hardware, leaving up to `reserve` cores to the operating system.

    If more cores are asked for than there are, they are pretended, and nothing is pinned. So it is with GPUs.
    """
    cores = granted_cores(root)
    core_counts = _or_equal_parts([request.cores for request in requests], cores, least=1)
    gpu_counts = _or_equal_parts([request.gpus for request in requests], len(gpus.names))
    memories = _or_equal_parts([request.memory for request in requests], granted_memory(root))
    gpus_are_real = sum(gpu_counts) <= len(gpus.names)
    vendor = gpus.vendor if gpus_are_real else gpus.vendor or "nvidia"

    free_cpus = iter(_cpus_to_pin(sum(core_counts), cores, reserve, root))
    free_gpus = zip(gpus.names, gpus.numa_nodes, strict=True)
    shares = []
    for request, core_count, gpu_count, memory in zip(requests, core_counts, gpu_counts, memories, strict=True):
        devices = dict(islice(free_gpus, gpu_count)) if gpus_are_real else dict.fromkeys(map(str, range(gpu_count)))
        capacity = Capacity(core_count, gpu_count, memory, site=request.site)
        capacity, cpus = _lay_out(capacity, list(islice(free_cpus, core_count)), list(devices.values()), root)
        shares.append(Hardware(capacity, cpus, tuple(devices), vendor, gpus.numbering))
    return shares


def _lay_out(
    capacity: Capacity, cpus: list[int], gpu_nodes: list[int | None], root: str
) -> tuple[Capacity, tuple[int, ...]]:
    """Return the capacity with the layout of these CPUs, and of GPUs in these NUMA nodes, and the CPU of each core."""
    node_of = numa_nodes(root)
    preference = {cpu: position for position, cpu in enumerate(cpus)}
    domains: dict[int | None, list[list[int]]] = {}
    # The cores that have fewer threads come last in their domain, as the numbering of `Capacity` requires.
    for core in sorted(physical_cores(cpus, root), key=lambda core: (-len(core), preference[core[0]])):
        domains.setdefault(node_of.get(core[0], 0), []).append(core)
    sizes = tuple(sum(map(len, cores)) for cores in domains.values())
    physical = tuple(map(len, domains.values()))
    near = tuple(list(domains).index(node) if node in domains else None for node in gpu_nodes)
    capacity = replace(
        capacity,
        domains=sizes,
        physical_cores=() if physical == sizes else physical,
        gpu_domains=near if any(domain is not None for domain in near) else (),
    )
    return capacity, tuple(cpu for cores in domains.values() for cpu in thread_by_thread(cores))


def _or_equal_parts(amounts: list[int | None], total: int, least: int = 0) -> list[int]:
    """Return these amounts, with an equal part of the total in place of each None."""
    equal_part = max(least, total // len(amounts))
    return [equal_part if amount is None else amount for amount in amounts]


def _cpus_to_pin(count: int, granted: int, reserve: int, root: str) -> list[int]:
    """Return so many CPUs for tasks to be pinned to, or none if tasks should not be pinned."""
    # Under a CPU quota the machine is shared with others, whose CPUs are not known.
    has_quota = granted != len(os.sched_getaffinity(0))
    if has_quota or count > granted:
        return []
    in_order = thread_by_thread(physical_cores(os.sched_getaffinity(0), root))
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
