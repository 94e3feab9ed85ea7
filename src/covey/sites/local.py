"""Launchers on this machine: the run's own, and those of `local` pilots."""

import os
import socket
from collections.abc import Sequence

from covey.model.nodes import Capacity, Hardware, Plan
from covey.sites.cpus import by_domain, granted_cores, granted_memory, thread_rank
from covey.sites.gpus import find_gpus
from covey.sites.pilots import local_nodes

_claims: list[socket.socket] = []


def plan_launchers(max_workers: int | None, pilots: Sequence[str]) -> list[Plan]:
    """Share the machine out. What a pilot asks beyond it is pretended, and then nothing is pinned."""
    wishes = local_nodes(max_workers, pilots)
    cores, memory = granted_cores(), granted_memory()
    vendor, gpus = find_gpus(os.environ)
    counts = [wish.get("cores", max(1, cores // len(wishes))) for wish in wishes]
    # Under a CPU quota the machine is shared with others, whose CPUs are not known.
    pinned = sum(counts) <= cores == len(os.sched_getaffinity(0))
    cpus = _claim_cpus(sum(counts)) if pinned else []
    gpu_counts = [wish.get("gpus", len(gpus) // len(wishes)) for wish in wishes]
    real = sum(gpu_counts) <= len(gpus)
    plans = []
    for number, (wish, count, gpu_count) in enumerate(zip(wishes, counts, gpu_counts, strict=True), 1):
        domains, cpus = by_domain(cpus[:count]), cpus[count:]
        devices, gpus = gpus[:gpu_count] if real else tuple(map(str, range(gpu_count))), gpus[gpu_count:]
        capacity = Capacity(count, gpu_count, wish.get("memory", memory // len(wishes)), tuple(map(len, domains)))
        order = tuple(cpu for domain in domains for cpu in domain)
        plans.append(Plan(f"n{number}", Hardware(capacity, order, devices, vendor or ("" if real else "nvidia"))))
    return plans


def _claim_cpus(count: int) -> list[int]:
    """Prefer CPUs that no other run on this host has claimed. A claim is a socket's name, and ends with its process."""
    granted = sorted(os.sched_getaffinity(0), key=lambda cpu: (thread_rank(cpu), cpu))
    ours: list[int] = []
    for cpu in granted:
        if len(ours) < count:
            claim = socket.socket(socket.AF_UNIX)
            try:
                claim.bind(f"\0covey-cpu-{cpu}")
            except OSError:
                claim.close()
            else:
                _claims.append(claim)
                ours.append(cpu)
    # Cores are booked from the front. The other run starts from there too, so take what must be shared from the back.
    return ours + [cpu for cpu in reversed(granted) if cpu not in ours][: count - len(ours)]
