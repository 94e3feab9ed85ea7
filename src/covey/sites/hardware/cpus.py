"""Finds the CPUs and memory that this process has been granted, whatever the machine has, and the CPUs' layout.

`root` is put before every path in /proc and /sys, so that tests can describe other machines.
"""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from glob import glob
from itertools import zip_longest


def read_kernel_file(path: str) -> str:
    """Return the text of a file in /proc or /sys, or "" if this kernel or this container does not have it."""
    try:
        with open(path) as file:
            return file.read().strip()
    except OSError:
        return ""


def granted_memory(root: str = "") -> int:
    """Return the machine's memory in bytes, or the lowest limit of a control group if that is less."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for group in _control_groups("memory", root):
        for name in ("memory.max", "memory.limit_in_bytes"):
            limit = read_kernel_file(f"{group}/{name}")
            if limit.isdecimal():
                memory = min(memory, int(limit))
    return memory


def granted_cores(root: str = "") -> int:
    """Return the number of CPUs that this process may run on, or fewer if a control group has a quota."""
    cores = len(os.sched_getaffinity(0))
    for group in _control_groups("cpu", root):
        quota, _, period = read_kernel_file(f"{group}/cpu.max").partition(" ")
        if not quota:  # Version 1 of control groups has a file for each.
            quota = read_kernel_file(f"{group}/cpu.cfs_quota_us")
            period = read_kernel_file(f"{group}/cpu.cfs_period_us")
        if quota.isdecimal() and period.isdecimal():
            cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def physical_cores(cpus: Iterable[int], root: str = "") -> list[list[int]]:
    """Return these CPUs in order, grouped by the physical core whose threads they are."""
    first_of: dict[int, int] = {}
    cores: dict[int, list[int]] = {}
    for cpu in sorted(cpus):
        if cpu not in first_of:
            siblings = _read_cpu_list(f"{root}/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
            first_of |= dict.fromkeys([cpu, *siblings], cpu)
        cores.setdefault(first_of[cpu], []).append(cpu)
    return list(cores.values())


def thread_by_thread(cores: Iterable[Sequence[int]]) -> list[int]:
    """Return the first threads of these physical cores, then their second threads, and so on."""
    return [cpu for threads in zip_longest(*cores) for cpu in threads if cpu is not None]


def numa_nodes(root: str = "") -> dict[int, int]:
    """Return the kernel's number for the NUMA domain of each CPU."""
    paths = glob(f"{root}/sys/devices/system/node/node*/cpulist")
    return {cpu: int(path.split("/")[-2].removeprefix("node")) for path in paths for cpu in _read_cpu_list(path)}


def _read_cpu_list(path: str) -> list[int]:
    """Read a file that lists CPUs as the kernel does: `0-3,8`."""
    cpus: list[int] = []
    for span in read_kernel_file(path).split(","):
        if span:
            first, _, last = span.partition("-")
            cpus += range(int(first), int(last or first) + 1)
    return cpus


def _control_groups(controller: str, root: str) -> Iterator[str]:
    """Yield the folders of this process's control group and its ancestors, any of which may set a limit."""
    for line in read_kernel_file(f"{root}/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        is_version_2 = not controllers
        if is_version_2 or controller in controllers.split(","):
            parts = path.rstrip("/").split("/")
            for depth in range(len(parts), 0, -1):
                yield f"{root}/sys/fs/cgroup/{controllers}" + "/".join(parts[:depth])
