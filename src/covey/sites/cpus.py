"""The CPUs and memory that this process has been granted, whatever the machine has."""

import math
import os
from collections.abc import Iterator, Sequence
from glob import glob


def read_text(path: str) -> str:
    try:
        with open(path) as file:
            return file.read().strip()
    except OSError:  # not on this kernel, or not in this container
        return ""


def _parse_list(text: str) -> list[int]:
    """From the kernel's `0-3,8`."""
    spans = (part.partition("-") for part in text.split(",") if part)
    return [cpu for low, _, high in spans for cpu in range(int(low), int(high or low) + 1)]


def _cgroups(controller: str, root: str) -> Iterator[str]:
    """This process's control group and its ancestors, any of which may set a limit."""
    for line in read_text(f"{root}/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            parts = path.rstrip("/").split("/")
            for depth in range(len(parts), 0, -1):
                yield f"{root}/sys/fs/cgroup/{controllers}" + "/".join(parts[:depth])


def granted_memory(root: str = "") -> int:
    limits = [
        read_text(f"{g}/{name}") for g in _cgroups("memory", root) for name in ("memory.max", "memory.limit_in_bytes")
    ]
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([total, *(int(limit) for limit in limits if limit.isdecimal())])


def granted_cores(root: str = "") -> int:
    cores = len(os.sched_getaffinity(0))
    for group in _cgroups("cpu", root):
        text = (
            read_text(f"{group}/cpu.max")
            or f"{read_text(f'{group}/cpu.cfs_quota_us')} {read_text(f'{group}/cpu.cfs_period_us')}"
        )
        quota, _, period = text.partition(" ")
        if quota.isdecimal() and period.isdecimal():
            cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def by_domain(cpus: Sequence[int], root: str = "") -> list[list[int]]:
    """These CPUs by NUMA domain. In each, the second threads of cores come after all the first."""
    domains = [
        set(_parse_list(read_text(path))) for path in sorted(glob(f"{root}/sys/devices/system/node/node*/cpulist"))
    ]
    groups: dict[int, list[int]] = {}
    for cpu in sorted(cpus, key=lambda cpu: thread_rank(cpu, root)):
        groups.setdefault(next((n for n, members in enumerate(domains) if cpu in members), 0), []).append(cpu)
    return list(groups.values())


def thread_rank(cpu: int, root: str = "") -> int:
    siblings = _parse_list(read_text(f"{root}/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))
    return siblings.index(cpu) if cpu in siblings else 0
